// Vectors of bytes, ATOM_FAST_VECTOR_BYTES wide. A comparison gives -1 or 0 in each lane.

constexpr std::size_t kVectorBytes = ATOM_FAST_VECTOR_BYTES;

// Signed, because SSE2 and AVX2 compare only signed bytes.
using Bytes = signed char __attribute__((vector_size(kVectorBytes)));
using UnsignedBytes = unsigned char __attribute__((vector_size(kVectorBytes)));

template <typename Value>
inline Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename Value>
inline void store(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

// Slides the range down to start at -128, where one signed comparison tests both of its ends.
template <int kLow, int kHigh>
inline Bytes in_range(Bytes bytes) {
  const Bytes slid = Bytes(UnsignedBytes(bytes) + static_cast<unsigned char>(128 - kLow));
  return Bytes(slid < static_cast<signed char>(kHigh - kLow + 1 - 128));
}

// For ASCII values with different low nibbles, which lets AVX2 look each byte's only possible
// match up by its nibble.
template <char... kValues>
inline Bytes any_of(Bytes bytes) {
#if ATOM_FAST_VECTOR_BYTES == 32
  Bytes matches = Bytes{} - 1;
  ((matches[kValues % 16] = matches[kValues % 16 + 16] = kValues), ...);
  return Bytes(bytes == Bytes(_mm256_shuffle_epi8(__m256i(matches), __m256i(bytes))));
#else
  return Bytes(((bytes == static_cast<signed char>(kValues)) | ...));
#endif
}

// For lanes of -1, 0 or 1.
inline Bytes opposite_signs(Bytes left, Bytes right) { return Bytes((left ^ right) == -2); }

// The last lane of `before`, and then all but the last of `bytes`.
inline Bytes one_lane_back(Bytes before, Bytes bytes) {
#if ATOM_FAST_VECTOR_BYTES == 32
  const __m256i halves_back = _mm256_permute2x128_si256(__m256i(before), __m256i(bytes), 0x21);
  return Bytes(_mm256_alignr_epi8(__m256i(bytes), halves_back, 15));
#elif defined(ATOM_FAST_X86)
  return Bytes(_mm_slli_si128(__m128i(bytes), 1) | _mm_srli_si128(__m128i(before), 15));
#else
  return Bytes(vextq_s8(int8x16_t(before), int8x16_t(bytes), 15));
#endif
}

// One bit a lane of a comparison's result, lane 0 lowest.
#if ATOM_FAST_VECTOR_BYTES == 32
using LaneBits = std::uint32_t;
inline LaneBits lane_bits(Bytes lanes) { return _mm256_movemask_epi8(__m256i(lanes)); }
#elif defined(ATOM_FAST_X86)
using LaneBits = std::uint16_t;
inline LaneBits lane_bits(Bytes lanes) { return _mm_movemask_epi8(__m128i(lanes)); }
#else
using LaneBits = std::uint16_t;
inline LaneBits lane_bits(Bytes lanes) {
  const uint8x16_t weights = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
  uint8x16_t sums = vandq_u8(uint8x16_t(lanes), weights);
  for (int round = 0; round < 3; ++round) sums = vpaddq_u8(sums, sums);
  return vgetq_lane_u16(vreinterpretq_u16_u8(sums), 0);
}
#endif

inline unsigned count_bits(LaneBits bits) {
#if ATOM_FAST_VECTOR_BYTES == 16 && defined(ATOM_FAST_X86)
  // SSE2 has no POPCNT, and the builtin would call a library.
  unsigned sums = bits - ((bits >> 1) & 0x5555);
  sums = (sums & 0x3333) + ((sums >> 2) & 0x3333);
  sums = (sums + (sums >> 4)) & 0x0F0F;
  return (sums + (sums >> 8)) & 31;
#else
  return __builtin_popcount(bits);
#endif
}

// In a word of zero, lowest_bit gives 64 and highest_bit anything.
#if ATOM_FAST_VECTOR_BYTES == 32
inline std::size_t lowest_bit(std::uint64_t word) { return _tzcnt_u64(word); }
inline std::size_t highest_bit(std::uint64_t word) { return 63 ^ _lzcnt_u64(word); }
#else
inline std::size_t lowest_bit(std::uint64_t word) { return word ? __builtin_ctzll(word) : 64; }
inline std::size_t highest_bit(std::uint64_t word) { return 63 ^ __builtin_clzll(word | 1); }
#endif

[[gnu::always_inline]] inline bool unlikely(bool condition) {
  return __builtin_expect(condition, 0);
}

// For a count below 64.
inline std::uint64_t low_bits(std::size_t count) { return (std::uint64_t{1} << count) - 1; }

// left < right ? then : otherwise, without the branch that x86 compilers make of it.
inline std::uint64_t if_less(std::uint64_t left, std::uint64_t right, std::uint64_t then,
                             std::uint64_t otherwise) {
#ifdef ATOM_FAST_X86
  asm("cmp %2, %1; cmovb %3, %0" : "+r"(otherwise) : "r"(left), "r"(right), "r"(then) : "cc");
  return otherwise;
#else
  return left < right ? then : otherwise;
#endif
}
