// A block of text as bitmaps, for linguistic mode.

// One bit a byte of a block.
struct Bitmap {
  std::uint8_t bits[kBlockBytes / 8 + 8];

  static constexpr std::size_t kWindow = 57;

  void set(std::size_t at, LaneBits lanes) { store(bits + at / 8, lanes); }

  // The bits from `at` on: at least kWindow of them, and then zeros.
  std::uint64_t window(std::size_t at) const {
    return load<std::uint64_t>(bits + at / 8) >> at % 8;
  }

  // The first set bit in [from, to), or `to`.
  std::size_t first(std::size_t from, std::size_t to) const {
    for (; from < to; from += kWindow) {
      if (const std::uint64_t found = window(from)) return std::min(from + lowest_bit(found), to);
    }
    return to;
  }

  // The last set bit in [from, to), or `to`.
  std::size_t last(std::size_t from, std::size_t to) const {
    for (std::size_t end = to; end > from;) {
      const std::size_t width = std::min(kWindow, end - from);
      end -= width;
      if (const std::uint64_t found = window(end) & low_bits(width))
        return end + highest_bit(found);
    }
    return to;
  }
};

// The bytes that leave a character unfinished.
inline Bytes unfinished(const std::uint8_t* from) {
  const Bytes bytes = load<Bytes>(from), previous = load<Bytes>(from - 1);
  const Bytes third_of_four = continuations(previous) & in_range<0xF0, 0xF4>(load<Bytes>(from - 2));
  return in_range<0xC2, 0xF4>(bytes) |
         (continuations(bytes) & (in_range<0xE0, 0xF4>(previous) | third_of_four));
}

// Offsets in a block count from its first byte, where a span starts.
struct Block {
  Bitmap newline;
  Bitmap reason;    // Newlines, blanks, punctuation, and the second of a letter-digit pair.
  Bitmap complete;  // The bytes that leave no character unfinished. Filled only on request.
  const std::uint8_t* bytes;
  std::size_t size;  // A multiple of kVectorBytes.

  [[gnu::noinline]] void classify(const std::uint8_t* from, std::size_t count) {
    bytes = from;
    size = count;
#ifdef ATOM_FAST_WIDE_ATOMS
    WideClasses before(__m512i{});
    for (std::size_t at = 0; at < count; at += 64) {
      __builtin_prefetch(from + at + 2048);
      const WideClasses classes(load_word(from + at, count - at));
      store(newline.bits + at / 8, classes.bits(WideClasses::kIsNewline));
      store(reason.bits + at / 8, classes.reasons(before));
      before = classes;
    }
#else
    Bytes signs_before{};
#pragma GCC unroll 2
    for (std::size_t at = 0; at < count; at += kVectorBytes) {
      __builtin_prefetch(from + at + 2048);
      const Bytes vector = load<Bytes>(from + at);
      const Bytes signs = alphanumeric_signs(vector);
      const Bytes pairs = opposite_signs(one_lane_back(signs_before, signs), signs);
      newline.set(at, lane_bits(newlines(vector)));
      reason.set(at, lane_bits(breaks(vector) | pairs));
      signs_before = signs;
    }
#endif
  }

  [[gnu::noinline]] void find_character_ends() {
    const std::uint8_t* from = bytes;
#ifdef ATOM_FAST_WIDE_ATOMS
    for (std::size_t at = 0, count = size; at < count; at += 64) {
      store(complete.bits + at / 8, ~unfinished_bits(from + at, count - at));
    }
#else
    for (std::size_t at = 0, count = size; at < count; at += kVectorBytes) {
      complete.set(at, ~lane_bits(unfinished(from + at)));
    }
#endif
  }

  // Judged from a sample. It only picks the quicker of two walks that give the same spans.
  bool is_mostly_ascii() const {
    std::size_t sampled = 0, high = 0;
    for (std::size_t at = 0; at < size; at += 512, sampled += kVectorBytes) {
      high += count_bits(lane_bits(Bytes(load<Bytes>(bytes + at) < 0)));
    }
    return high * 4 < sampled;
  }
};
