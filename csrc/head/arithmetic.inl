// What each target defines:
//   fused(a, b, c)        a * b + c, rounded once
//   add_byte_products(sums, table, plane)
//                         adds the products of table's unsigned bytes and plane's signed ones to
//                         some lanes; where kCentres is set, it first takes 128 off the table
//   kByteQueries, kFloatQueries     how many queries a tile has registers for

#if ATOM_FAST_VECTOR_BYTES == 64

constexpr int kByteQueries = 4, kFloatQueries = 4, kCentres = 0;

inline Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Ints add_byte_products(Ints sums, Ints table, Ints plane) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(table), __m512i(plane)));
}

#elif ATOM_FAST_VECTOR_BYTES == 32

constexpr int kByteQueries = 2, kFloatQueries = 3, kCentres = 1;

inline Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Pairs of products saturate at 2^15, so the unsigned side must stay below 128: it is the plane's
// magnitudes, and their signs move to the table's side.
inline Ints add_byte_products(Ints sums, Ints table, Ints plane) {
  const __m256i centred = _mm256_xor_si256(__m256i(table), _mm256_set1_epi8(-128));
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(plane)),
                                             _mm256_sign_epi8(centred, __m256i(plane)));
  return sums + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

#elif defined(ATOM_FAST_X86)

constexpr int kByteQueries = 2, kFloatQueries = 2, kCentres = 0;

// The product is exact in double. The sum is rounded to odd there, which makes the second rounding,
// to float, the same as a single one.
inline __m128 fused_low_half(__m128 a, __m128 b, __m128 c) {
  const __m128d product = _mm_cvtps_pd(a) * _mm_cvtps_pd(b), addend = _mm_cvtps_pd(c);
  const __m128d sum = product + addend, part = sum - product;
  const __m128d lost = (product - (sum - part)) + (addend - part);
  const __m128d direction = lost * sum, zero = _mm_setzero_pd();
  const __m128i too_far = __m128i(_mm_cmplt_pd(direction, zero));
  const __m128i inexact = too_far | __m128i(_mm_cmpgt_pd(direction, zero));
  return _mm_cvtpd_ps(__m128d((__m128i(sum) + too_far) | _mm_srli_epi64(inexact, 63)));
}

inline Floats fused(Floats a, Floats b, Floats c) {
  const __m128 high = fused_low_half(_mm_movehl_ps(a, a), _mm_movehl_ps(b, b), _mm_movehl_ps(c, c));
  return _mm_movelh_ps(fused_low_half(a, b, c), high);
}

inline Ints add_byte_products(Ints sums, Ints table, Ints plane) {
  const __m128i weights = __m128i(table), bytes = __m128i(plane);
  const __m128i even =
      _mm_madd_epi16(weights & _mm_set1_epi16(0xFF), _mm_srai_epi16(_mm_slli_epi16(bytes, 8), 8));
  const __m128i odd = _mm_madd_epi16(_mm_srli_epi16(weights, 8), _mm_srai_epi16(bytes, 8));
  return sums + Ints(even) + Ints(odd);
}

#else

constexpr int kByteQueries = 4, kFloatQueries = 4, kCentres = 1;

inline Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline Ints add_byte_products(Ints sums, Ints table, Ints plane) {
  const int8x16_t centred = veorq_s8(int8x16_t(table), vdupq_n_s8(-128)), bytes = int8x16_t(plane);
  const int16x8_t low = vmull_s8(vget_low_s8(centred), vget_low_s8(bytes));
  return vpadalq_s16(sums, vmlal_high_s8(low, centred, bytes));
}

#endif

// Sixteen running sums by column, folded in halves, whatever the width of a vector.
template <simd::FloatType kType>
struct FloatArithmetic {
  using Vector = Floats;
  using Join = Sum;
  static constexpr int kColumns = 16, kParts = kColumns / kLanes, kMostQueries = kFloatQueries;
  static constexpr int kTokenBytes = simd::size_of(kType), kQueryBytes = 4;

  static Floats load(const char* from) { return load_widened<kType>(from); }
  static Floats add(Floats sums, Floats token, Floats query) { return fused(token, query, sums); }
};

// Within 2^-20 of tanh: a Pade fit at a sixteenth of x, and then four doublings of the angle.
inline Floats tanh_lanes(Floats x) {
  const Floats y = choose(x > 10, splat(10), choose(x < -10, splat(-10), x)) * 0.0625f, yy = y * y;
  Floats t = y * ((yy + 105) * yy + 945) / ((15 * yy + 420) * yy + 945);
  for (int doubling = 0; doubling < 4; ++doubling) t = (t + t) / (t * t + 1);
  return t;
}
