// The byte classes of format.h for 64 bytes at once, from one table lookup. AVX-512 only.

// Zero for bytes that are not ASCII, or not `inside`.
inline __m512i look_up_ascii(const std::uint8_t* table, __m512i bytes, std::uint64_t inside = -1) {
  return _mm512_maskz_permutex2var_epi8(inside & ~_mm512_movepi8_mask(bytes), load<__m512i>(table),
                                        bytes, load<__m512i>(table + 64));
}

class WideClasses {
 public:
  enum Flag : std::uint8_t {
    kIsNewline = 1,
    kIsBlank = 2,
    kIsMark = 4,
    kIsDigit = 8,
    kIsLetter = 16,
    // What would make a letter-digit pair if it came next.
    kWantsDigit = kIsDigit << 2,
    kWantsLetter = kIsLetter << 2,
    kIsSpace = kIsNewline | kIsBlank,
    kIsBreak = kIsSpace | kIsMark,
  };

  explicit WideClasses(__m512i bytes) : flags_(look_up_ascii(kFlags.data(), bytes)) {}

  // A bit for each byte that has any of the flags.
  std::uint64_t bits(std::uint8_t flags) const {
    return _mm512_test_epi8_mask(flags_, _mm512_set1_epi8(flags));
  }

  // A bit for each break, and for the second byte of each letter-digit pair.
  std::uint64_t reasons(const WideClasses& before) const {
    alignas(64) static constexpr auto kOneBack =
        byte_table([](std::uint8_t at) constexpr -> std::uint8_t { return at + 63; });
    const __m512i previous =
        _mm512_permutex2var_epi8(before.flags_, load<__m512i>(&kOneBack), flags_);
    const __m512i wanted = _mm512_srli_epi32(previous, 2) & _mm512_set1_epi8(kIsDigit | kIsLetter);
    return _mm512_test_epi8_mask(flags_, wanted | _mm512_set1_epi8(kIsBreak));
  }

 private:
  alignas(64) static constexpr auto kFlags =
      byte_table([](std::uint8_t byte) constexpr -> std::uint8_t {
        const ByteClass kind = kClassOf[byte];
        return is_newline(byte) | is_blank(byte) << 1 | (kind == ByteClass::kPunctuation) << 2 |
               (kind == ByteClass::kDigit) * (kIsDigit | kWantsLetter) |
               (kind == ByteClass::kAlpha) * (kIsLetter | kWantsDigit);
      });

  __m512i flags_;
};

// Finds the second byte of each letter-digit pair, in one word of text after another.
class PairFinder {
 public:
  std::uint64_t next(const WideClasses& classes) {
    const std::uint64_t digits = classes.bits(WideClasses::kIsDigit);
    const std::uint64_t letters = classes.bits(WideClasses::kIsLetter);
    const std::uint64_t pairs =
        (digits & (letters << 1 | letters_ >> 63)) | (letters & (digits << 1 | digits_ >> 63));
    digits_ = digits;
    letters_ = letters;
    return pairs;
  }

 private:
  std::uint64_t digits_ = 0, letters_ = 0;
};

// 64 bytes, or the 32 that are left and zeros.
inline __m512i load_word(const std::uint8_t* from, std::size_t left) {
  return unlikely(left < 64) ? _mm512_zextsi256_si512(load<__m256i>(from)) : load<__m512i>(from);
}

// The lead bytes of UTF-8 from `lowest` up.
inline std::uint64_t lead_bits(__m512i bytes, int lowest) {
  return _mm512_cmple_epu8_mask(_mm512_sub_epi8(bytes, _mm512_set1_epi8(lowest)),
                                _mm512_set1_epi8(0xF4 - lowest));
}

inline std::uint64_t continuation_bits(__m512i bytes) {
  return _mm512_cmplt_epi8_mask(bytes, _mm512_set1_epi8(-64));
}

// The bytes that leave a character unfinished.
inline std::uint64_t unfinished_bits(const std::uint8_t* from, std::size_t left) {
  const __m512i bytes = load_word(from, left), previous = load_word(from - 1, left);
  const std::uint64_t third_of_four =
      continuation_bits(previous) & lead_bits(load_word(from - 2, left), 0xF0);
  return lead_bits(bytes, 0xC2) |
         (continuation_bits(bytes) & (lead_bits(previous, 0xE0) | third_of_four));
}
