// One byte: the sampler's filters, weights, noise and races, and so the sampler's token.
//
// The sampler's own walk skips most of a long row, and on a row of eight words its branches cost
// more than they save. Here a race is run in vectors, on rough weights and waits with known bounds.
// Only when that leaves several contenders are the sampler's exact figures worked out.

namespace {

// clang-format off: each part needs those above it.
#include "simd/floats.inl"
#include "simd/compress.inl"
#include "simd/total.inl"
#include "sampling/scores.inl"
#include "sampling/weights.inl"
#include "sampling/select.inl"
#include "sampling/sigma.inl"
#include "sampling/filters.inl"
#include "sampling/noise.inl"
#include "sampling/draw.inl"
// clang-format on

constexpr int kWords = kBytes / kWord;

struct Ids {
  std::int32_t values[kBytes];

  constexpr Ids() : values() {
    for (int id = 0; id < kBytes; ++id) values[id] = id;
  }
};

constexpr Ids kIds;

// Writes the scores and the best of each word. False if one is NaN.
template <simd::FloatType kType>
inline bool score(const char* logits, const float* biases, Word* scores, Floats* maxima) {
  Ints any_nan{};
  Floats lanes[kWords];
  for (int word = 0; word < kWords; ++word) {
    Word loaded = Scores::load_logits<kType>(logits + word * kWord * simd::size_of(kType));
#pragma GCC unroll 8
    for (int part = 0; part < kParts; ++part) {
      const Floats bias = load_lanes(biases + word * kWord + part * kLanes);
      loaded.parts[part] = choose(bias == -kInfinity, bias, loaded.parts[part] + bias);
      scores[word].parts[part] = loaded.parts[part];
    }
    lanes[word] = Scores::lane_maxima(loaded, any_nan);
  }
  for (int first = 0; first < kWords; first += kLanes) {
    maxima[first / kLanes] = fold_each(lanes + first, Largest{});
  }
  return !lane_bits(any_nan);
}

// A power of two whose fraction is read as a float's mantissa: 1 to 1.062 times the true weight.
// It stops at 2^-150 of the best, clear of subnormals. No wait lets so light a runner come close.
inline Word rough_weights(const Weigher& weigher, Word word) {
#pragma GCC unroll 8
  for (Floats& part : word.parts) {
    const Floats exponent = larger(weigher.power(part), splat(-150)) + (127.0f + Weigher::kShift);
    part = Floats(__builtin_convertvector(exponent * 0x1p23f, Ints));
  }
  return word;
}

// The runner with the largest mass(runner) / wait.
//
// 1 / wait = 1/u - 1/2 - u/12 - rest, where rest is a series in u^2, u^3, ... whose coefficients
// are positive and add up to 5/12. That brackets each result. The margins are room for rounding.
template <int kRunners, typename Mass>
inline int winner_of(const Floats* rough, const float* uniforms, const Mass& mass) {
  constexpr int kVectors = kRunners / kLanes;
  Floats most[kVectors], least[kVectors];
  for (int part = 0; part < kVectors; ++part) {
    const Floats u = load_lanes(uniforms + part * kLanes), inverse = 1.0f / u;
    const Floats start = 0.5f + u * (1.0f / 12);
    most[part] = rough[part] * (inverse * 1.001f - start);
    least[part] = rough[part] * (1 / 1.062f) * (inverse * 0.999f - (start + u * u * (5.0f / 12)));
  }
  const float floor = fold_lanes(fold_vectors<kVectors>(least, Largest{}), Largest{});
  std::uint32_t contenders = 0;
  for (int part = 0; part < kVectors; ++part) {
    contenders |= lane_bits(most[part] >= floor) << part * kLanes;
  }
  if (!(contenders & (contenders - 1))) return __builtin_ctz(contenders);
  Winner winner;
  for (; contenders; contenders &= contenders - 1) {
    const int runner = __builtin_ctz(contenders);
    winner.challenge(runner, mass(runner), uniforms[runner]);
  }
  return winner.id;
}

inline int draw_from(const Header& header, const Word* scores, const Weigher weigher) {
  float uniforms[kWord];
  fill_uniforms(header, Level::kWords, kIds.values, kWords, uniforms);
  Floats sums[kWords], masses[kWords / kLanes];
  for (int word = 0; word < kWords; ++word) {
    sums[word] = fold_vectors<kParts>(rough_weights(weigher, scores[word]).parts, Sum{});
  }
  for (int first = 0; first < kWords; first += kLanes) {
    masses[first / kLanes] = fold_each(sums + first, Sum{});
  }
  const int word = winner_of<kWords>(masses, uniforms, [&](int runner) {
    return fold_lanes(fold_vectors<kParts>(weigher.weigh(scores[runner]).parts, Sum{}), Sum{});
  });

  const Word& finalists = scores[word];
  std::uint32_t kept = 0;
  for (int part = 0; part < kParts; ++part) {
    kept |= lane_bits(finalists.parts[part] > -kInfinity) << part * kLanes;
  }
  if (!(kept & (kept - 1))) return word * kWord + __builtin_ctz(kept);
  fill_uniforms(header, Level::kTokens, kIds.values + word * kWord, kWord, uniforms);
  const auto weight = [&](int runner) { return weigher.weigh_one(finalists.at(runner)); };
  return word * kWord + winner_of<kWord>(rough_weights(weigher, finalists).parts, uniforms, weight);
}

}  // namespace

Drawn draw_byte(const Header& header, const char* logits, simd::FloatType type, const float* biases,
                Workspace& workspace) {
  using Type = simd::FloatType;
  Word row[kWords];
  Floats maxima[kWords / kLanes];
  const auto score_row = type == Type::kFloat32   ? score<Type::kFloat32>
                         : type == Type::kFloat16 ? score<Type::kFloat16>
                                                  : score<Type::kBfloat16>;
  if (!score_row(logits, biases, row, maxima)) return {Status::kNotFinite};
  const float best = fold_lanes(fold_vectors<kWords / kLanes>(maxima, Largest{}), Largest{});
  if (best == kInfinity) return {Status::kNotFinite};
  if (best == -kInfinity) return {Status::kNoAllowedToken};

  if (header.top_k > 0 || header.nucleus < 1 || header.min_gap > -kInfinity) {
    const Logits biased(reinterpret_cast<const char*>(row), Type::kFloat32, 1, kBytes, workspace);
    const Scores scores(biased, workspace);
    Words words = scores.all_words(kBytes);
    std::copy_n(kIds.values, kWords, words.ids);
    std::memcpy(words.maxima, maxima, sizeof maxima);
    pad(words.maxima, kWords);
    const Cut cut = apply_filters(header, scores, best, words, workspace);
    if (header.top_k == 1) return {Status::kOk, cut.token};
    for (int word = 0; word < kWords; ++word) row[word] = scores.kept(word, cut);
  }
  return {Status::kOk, draw_from(header, row, Weigher(best, header.scale))};
}
