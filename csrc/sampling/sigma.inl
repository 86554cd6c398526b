// Top-n-sigma: the second pass over the scores, for their standard deviation.
//
// A float's square is exact in double, so the sums need no centre, and fusing changes no bit. There
// are eight of each, chosen by position, whatever the width of a vector.

inline double sigma_floor(double sigmas, const Scores& scores, const Words words, float best) {
  using Doubles = double __attribute__((vector_size(4 * kLanes)));
  constexpr int kSums = 16 / kLanes;
  Doubles sums[kSums] = {}, squares[kSums] = {};
  Ints counts{};
  for (std::size_t word = 0; word < words.count; ++word) {
    if (words.maxima[word] == -kInfinity) continue;
    Word all = scores.load(word);
    counts += kParts;
    const auto lower = [](Floats a, Floats b) { return a < b ? a : b; };
    if (lane_bits(fold_vectors<kParts>(all.parts, lower) == -kInfinity)) {
      for (Floats& part : all.parts) {
        counts += part == -kInfinity;
        part = choose(part == -kInfinity, Floats{}, part);
      }
    }
#pragma GCC unroll 8
    for (int part = 0; part < kParts; ++part) {
      const Floats lanes = all.parts[part];
#if ATOM_FAST_VECTOR_BYTES == 32
      const Doubles halves[] = {_mm256_cvtps_pd(_mm256_castps256_ps128(lanes)),
                                _mm256_cvtps_pd(_mm256_extractf128_ps(lanes, 1))};
#else
      const Doubles halves[] = {{lanes[0], lanes[1]}, {lanes[2], lanes[3]}};
#endif
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const int at = (2 * part + half) % kSums;
        sums[at] += halves[half];
#if ATOM_FAST_VECTOR_BYTES == 32
        squares[at] = _mm256_fmadd_pd(halves[half], halves[half], squares[at]);
#else
        squares[at] += halves[half] * halves[half];
#endif
      }
    }
  }
  double count = 0, sum = 0, square = 0;
  for (int lane = 0; lane < kLanes; ++lane) count += counts[lane];
  for (int at = 0; at < 8; ++at) {
    sum += sums[at / (kLanes / 2)][at % (kLanes / 2)];
    square += squares[at / (kLanes / 2)][at % (kLanes / 2)];
  }
  const double mean = sum / count;
  return best - sigmas * std::sqrt(std::max(square / count - mean * mean, 0.0));
}
