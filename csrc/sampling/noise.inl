// The random numbers of atom_fast/reference/noise.py, a runner to a lane.

struct Product {
  Uints high, low;
};

inline Product multiply(Uints lanes, std::uint32_t factor) {
#if ATOM_FAST_VECTOR_BYTES == 32
  const __m256i wide = _mm256_set1_epi32(factor), bits = __m256i(lanes);
  const __m256 front = __m256(_mm256_mul_epu32(_mm256_unpacklo_epi32(bits, bits), wide));
  const __m256 back = __m256(_mm256_mul_epu32(_mm256_unpackhi_epi32(bits, bits), wide));
  return {Uints(_mm256_shuffle_ps(front, back, 0xDD)), Uints(_mm256_shuffle_ps(front, back, 0x88))};
#elif defined(ATOM_FAST_X86)
  const __m128i wide = _mm_set1_epi32(factor), bits = __m128i(lanes);
  const __m128 front = __m128(_mm_mul_epu32(_mm_unpacklo_epi32(bits, bits), wide));
  const __m128 back = __m128(_mm_mul_epu32(_mm_unpackhi_epi32(bits, bits), wide));
  return {Uints(_mm_shuffle_ps(front, back, 0xDD)), Uints(_mm_shuffle_ps(front, back, 0x88))};
#else
  const Uints front = Uints(vmull_n_u32(vget_low_u32(lanes), factor));
  const Uints back = Uints(vmull_high_n_u32(lanes, factor));
  return {vuzp2q_u32(front, back), vuzp1q_u32(front, back)};
#endif
}

inline Floats uniform_from_bits(Uints coarse, Uints fine) {
  const Floats high = __builtin_convertvector(Ints(coarse >> 1), Floats);
  const Floats low = __builtin_convertvector(Ints(fine >> 1), Floats);
  const Floats uniform = high * 0x1p-31f + (low + 0.5f) * 0x1p-62f;
  const Floats below_one = splat(1 - 0x1p-24f);
  return choose(uniform < below_one, uniform, below_one);
}

inline double wait_from(float uniform) { return -std::log1p(-double(uniform)); }

enum class Level : std::uint32_t { kWords = 0, kTokens = 1 };

// Writes a uniform for each id, by Philox4x32-10. A round is one long chain of dependent steps,
// so two vectors go through it side by side.
inline void fill_uniforms(const Header& header, Level level, const std::int32_t* ids,
                          std::size_t count, float* uniforms) {
  const std::uint64_t step = header.step, seed = header.seed;
  const std::uint32_t stream = header.stream;
  for (std::size_t first = 0; first < count; first += 2 * kLanes) {
    Uints a[2], b[2], c[2], d[2];
    for (int side = 0; side < 2; ++side) {
      a[side] = 2 * load_lanes<Uints>(ids + first + side * kLanes) + std::uint32_t(level);
      b[side] = Uints{} + std::uint32_t(step);
      c[side] = Uints{} + std::uint32_t(step >> 32);
      d[side] = Uints{} + stream;
    }
#pragma GCC unroll 10
    for (std::uint32_t round = 0; round < 10; ++round) {
      const std::uint32_t key_low = std::uint32_t(seed) + round * 0x9E3779B9;
      const std::uint32_t key_high = std::uint32_t(seed >> 32) + round * 0xBB67AE85;
      for (int side = 0; side < 2; ++side) {
        const Product left = multiply(a[side], 0xD2511F53), right = multiply(c[side], 0xCD9E8D57);
        a[side] = right.high ^ (b[side] ^ key_low);
        c[side] = left.high ^ (d[side] ^ key_high);
        b[side] = right.low;
        d[side] = left.low;
      }
    }
    for (int side = 0; side < 2; ++side) {
      store_lanes(uniforms + first + side * kLanes, uniform_from_bits(a[side], b[side]));
    }
  }
}
