// Stores floats in a type of logits, rounded to nearest even. Needs simd/floats.inl.
//
// Numbers get the same bits on every target, and NaN stays NaN.

inline void store_low_halves(char* to, Uints lanes) {
  using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
  store_lanes(to, __builtin_convertvector(lanes, Halves));
}

inline void store_bfloat16(char* to, Floats lanes) {
  const Uints bits = Uints(lanes), rounded = bits + 0x7FFF + ((bits >> 16) & 1);
  store_low_halves(to, (rounded | Uints(either_nan(lanes, lanes))) >> 16);
}

inline void store_float16(char* to, Floats lanes) {
#if ATOM_FAST_VECTOR_BYTES == 64
  store_lanes(to, _mm512_cvtps_ph(lanes, _MM_FROUND_TO_NEAREST_INT));
#elif ATOM_FAST_VECTOR_BYTES == 32
  store_lanes(to, _mm256_cvtps_ph(lanes, _MM_FROUND_TO_NEAREST_INT));
#elif defined(ATOM_FAST_X86)
  const Uints bits = Uints(lanes) & 0x7FFFFFFF;
  const Floats size = Floats(bits);
  const Uints normal = (bits - ((127 - 15) << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13;
  // The last bit of 0.5 is worth 2 ** -24, as a subnormal's is, so the addition rounds.
  const Uints subnormal = Uints(size + 0.5f) - Uints(splat(0.5f));
  const Floats finite = choose(size < 0x1p-14f, Floats(subnormal), Floats(normal));
  const Ints beyond = 0x7C00 | (either_nan(size, size) & 0x200);
  const Uints magnitude = Uints(choose(size < 0x1p16f, finite, Floats(beyond)));
  store_low_halves(to, magnitude | ((Uints(lanes) >> 16) & 0x8000));
#else
  store_lanes(to, vcvt_f16_f32(lanes));
#endif
}

template <simd::FloatType kType>
inline void store_narrowed(char* to, Floats lanes) {
  if constexpr (kType == simd::FloatType::kFloat16) store_float16(to, lanes);
  if constexpr (kType == simd::FloatType::kBfloat16) store_bfloat16(to, lanes);
  if constexpr (kType == simd::FloatType::kFloat32) store_lanes(to, lanes);
}
