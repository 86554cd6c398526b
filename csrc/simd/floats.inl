// Vectors of floats, ATOM_FAST_VECTOR_BYTES wide. A comparison gives -1 or 0 in each lane.
// Needs simd/float_types.h and simd/isa.h.
//
// On numbers, every function here gives the same value on every target.

constexpr int kLanes = ATOM_FAST_VECTOR_BYTES / 4;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Uints = std::uint32_t __attribute__((vector_size(4 * kLanes)));

template <typename Vector = Floats>
inline Vector load_lanes(const void* from) {
  Vector lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

template <typename Vector>
inline void store_lanes(void* to, Vector lanes) {
  std::memcpy(to, &lanes, sizeof lanes);
}

inline Floats splat(float value) { return value - Floats{}; }

inline Floats choose(Ints condition, Floats yes, Floats no) {
  return Floats((condition & Ints(yes)) | (~condition & Ints(no)));
}

// Each target defines:
//   kLaneNumbers          0, 1, 2, ...
//   lane_bits(c)          one bit a lane of a comparison's result, lane 0 lowest
//   larger(a, b)          the maximum; b where a is NaN
//   either_nan(a, b)      a comparison
//   where_bits(bits, first, yes, no)    yes in lane i if bit first + i is set
//   load_float16(p), load_bfloat16(p)
//   fold_each(vectors, join)            lane i is vectors[i] folded in halves
#if ATOM_FAST_VECTOR_BYTES == 64

constexpr Ints kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

inline unsigned lane_bits(Ints condition) { return _mm512_movepi32_mask(__m512i(condition)); }
inline Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }

inline Ints either_nan(Floats a, Floats b) {
  return Ints(_mm512_movm_epi32(_mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q)));
}

inline Floats where_bits(std::uint32_t bits, int first, Floats yes, Floats no) {
  return _mm512_mask_blend_ps(bits >> first, no, yes);
}

inline Floats load_float16(const char* from) { return _mm512_cvtph_ps(load_lanes<__m256i>(from)); }

inline Floats load_bfloat16(const char* from) {
  return Floats(Uints(_mm512_cvtepu16_epi32(load_lanes<__m256i>(from))) << 16);
}

template <typename Join>
inline Floats fold_each(const Floats* vectors, Join join) {
  Floats eights[8], fours[4], twos[2];
  for (int i = 0; i < 8; ++i) {
    const Floats a = vectors[i / 2 + i % 2 * 8], b = vectors[i / 2 + i % 2 * 8 + 4];
    eights[i] = join(_mm512_shuffle_f32x4(a, b, 0x44), _mm512_shuffle_f32x4(a, b, 0xEE));
  }
  for (int i = 0; i < 4; ++i) {
    const Floats a = eights[2 * i], b = eights[2 * i + 1];
    fours[i] = join(_mm512_shuffle_f32x4(a, b, 0x88), _mm512_shuffle_f32x4(a, b, 0xDD));
  }
  for (int i = 0; i < 2; ++i) {
    const Floats a = fours[2 * i], b = fours[2 * i + 1];
    twos[i] = join(_mm512_shuffle_ps(a, b, 0x44), _mm512_shuffle_ps(a, b, 0xEE));
  }
  return join(_mm512_shuffle_ps(twos[0], twos[1], 0x88), _mm512_shuffle_ps(twos[0], twos[1], 0xDD));
}

#elif ATOM_FAST_VECTOR_BYTES == 32

constexpr Ints kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7};

inline unsigned lane_bits(Ints condition) { return _mm256_movemask_ps(__m256(condition)); }
inline Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Ints either_nan(Floats a, Floats b) { return Ints(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)); }

inline Floats where_bits(std::uint32_t bits, int first, Floats yes, Floats no) {
  return _mm256_blendv_ps(no, yes, __m256((Uints{} + bits) << Uints(31 - first - kLaneNumbers)));
}

inline Floats load_float16(const char* from) { return _mm256_cvtph_ps(load_lanes<__m128i>(from)); }

inline Floats load_bfloat16(const char* from) {
  return Floats(Uints(_mm256_cvtepu16_epi32(load_lanes<__m128i>(from))) << 16);
}

template <typename Join>
inline Floats fold_each(const Floats* vectors, Join join) {
  Floats fours[4], twos[2];
  for (int i = 0; i < 4; ++i) {
    const Floats a = vectors[i], b = vectors[i + 4];
    fours[i] = join(_mm256_blend_ps(a, b, 0xF0), _mm256_permute2f128_ps(a, b, 0x21));
  }
  for (int i = 0; i < 2; ++i) {
    const Floats a = fours[2 * i], b = fours[2 * i + 1];
    twos[i] = join(_mm256_shuffle_ps(a, b, 0x44), _mm256_shuffle_ps(a, b, 0xEE));
  }
  return join(_mm256_shuffle_ps(twos[0], twos[1], 0x88), _mm256_shuffle_ps(twos[0], twos[1], 0xDD));
}

#else

constexpr Ints kLaneNumbers = {0, 1, 2, 3};

inline Floats where_bits(std::uint32_t bits, int first, Floats yes, Floats no) {
  return choose(((Uints{1, 2, 4, 8} << first) & bits) == 0, no, yes);
}

#ifdef ATOM_FAST_X86

inline unsigned lane_bits(Ints condition) { return _mm_movemask_ps(__m128(condition)); }
inline Floats larger(Floats a, Floats b) { return _mm_max_ps(a, b); }
inline Ints either_nan(Floats a, Floats b) { return Ints(_mm_cmpunord_ps(a, b)); }

inline Floats load_bfloat16(const char* from) {
  const __m128i halves = _mm_cvtsi64_si128(load_lanes<std::int64_t>(from));
  return Floats(_mm_unpacklo_epi16(_mm_setzero_si128(), halves));
}

// Subnormals go through an integer conversion, which works where denormals are flushed too.
inline Floats load_float16(const char* from) {
  const Ints high = Ints(load_bfloat16(from)), magnitude = (high & 0x7FFFFFFF) >> 3;
  constexpr int kRebias = (127 - 15) << 23;
  const Ints normal = magnitude + kRebias + ((magnitude >= 31 << 23) & kRebias);
  const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-37f;
  return Floats(Ints(choose(magnitude < 1 << 23, subnormal, Floats(normal))) | (high & INT32_MIN));
}

template <typename Join>
inline Floats fold_each(const Floats* vectors, Join join) {
  Floats twos[2];
  for (int i = 0; i < 2; ++i) {
    const Floats a = vectors[2 * i], b = vectors[2 * i + 1];
    twos[i] = join(_mm_movelh_ps(a, b), _mm_movehl_ps(b, a));
  }
  return join(_mm_shuffle_ps(twos[0], twos[1], 0x88), _mm_shuffle_ps(twos[0], twos[1], 0xDD));
}

#else

inline unsigned lane_bits(Ints condition) { return vaddvq_s32(condition & Ints{1, 2, 4, 8}); }
inline Floats larger(Floats a, Floats b) { return vmaxnmq_f32(a, b); }
inline Ints either_nan(Floats a, Floats b) { return (a != a) | (b != b); }

inline Floats load_float16(const char* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(load_lanes<uint16x4_t>(from)));
}

inline Floats load_bfloat16(const char* from) {
  return Floats(vshll_n_u16(load_lanes<uint16x4_t>(from), 16));
}

template <typename Join>
inline Floats fold_each(const Floats* vectors, Join join) {
  Floats twos[2];
  for (int i = 0; i < 2; ++i) {
    const Floats a = vectors[2 * i], b = vectors[2 * i + 1];
    twos[i] = join(vcombine_f32(vget_low_f32(a), vget_low_f32(b)),
                   vcombine_f32(vget_high_f32(a), vget_high_f32(b)));
  }
  return join(vuzp1q_f32(twos[0], twos[1]), vuzp2q_f32(twos[0], twos[1]));
}

#endif
#endif

template <simd::FloatType kType>
inline Floats load_widened(const char* from) {
  if constexpr (kType == simd::FloatType::kFloat16) return load_float16(from);
  if constexpr (kType == simd::FloatType::kBfloat16) return load_bfloat16(from);
  return load_lanes(from);
}

struct Sum {
  Floats operator()(Floats a, Floats b) const { return a + b; }
};

struct Largest {
  Floats operator()(Floats a, Floats b) const { return larger(a, b); }
};

// Joins the upper half of the vectors to the lower until one is left. Folding values in halves all
// the way down adds them in the same order whatever the width of a vector.
template <int kCount, typename Join>
inline Floats fold_vectors(const Floats* vectors, Join join, int stride = 1) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    return join(fold_vectors<kCount / 2>(vectors, join, 2 * stride),
                fold_vectors<kCount / 2>(vectors + stride, join, 2 * stride));
  }
}

template <typename Join>
inline float fold_lanes(Floats lanes, Join join) {
  Floats copies[kLanes];
  for (Floats& copy : copies) copy = lanes;
  return fold_each(copies, join)[0];
}

// A minimax fit of 2 ** rest on [-1/2, 1/2], within a relative 1.1e-7 as it is rounded here. No
// fused multiply-add, which the baseline lacks.
inline Floats exp2_series(Floats rest) {
  Floats series = 0.00015353362f * rest + 0.0013398875f;
  series = series * rest + 0.00961843692f;
  series = series * rest + 0.0555033237f;
  series = series * rest + 0.240226477f;
  series = series * rest + 0.693147182f;
  return series * rest + 1.0f;
}

// As exp2_lanes, for a power of at least -127 - kShift.
template <int kShift = 0, Floats kSeries(Floats) = exp2_series>
inline Floats exp2_of_bounded(Floats power) {
  // Adding this rounds to a whole number, and leaves the result's biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127 + kShift;
  const Floats rounded = power + kRounder, rest = power - (rounded - kRounder);
  return kSeries(rest) * Floats(Uints(rounded) << 23);
}

// 2 ** (power + kShift), as close as the series is, for results up to 2 ** 127. It is 0 for NaN and
// where it would be subnormal.
template <int kShift = 0, Floats kSeries(Floats) = exp2_series>
inline Floats exp2_lanes(Floats power) {
  return exp2_of_bounded<kShift, kSeries>(larger(power, splat(-127 - kShift)));
}
