// Eager mode, a word of 64 bytes at a time.

struct EagerWord {
  alignas(kVectorBytes) Boundary
      labels[64 + 1];  // Of a span that ends at a candidate. The last is for reading past them.
  // A bit for each byte that gives a reason, leaving out blanks after a break, which never do.
  std::uint64_t candidates;
  // Blanks, and the second of a letter-digit pair: no reason if they come first in their span.
  std::uint64_t need_earlier_byte;
};

#ifdef ATOM_FAST_WIDE_ATOMS

class EagerClassifier {
 public:
  // For the next `count` words. The first call's must start a span.
  [[gnu::noinline]] void classify(const std::uint8_t* from, std::size_t count, EagerWord* words) {
    PairFinder finder = finder_;
    std::uint64_t breaks_before = breaks_;
    const Boundary* label_of = kLabelOf[true].data();
    for (std::size_t index = 0; index < count; ++index, from += 64) {
      __builtin_prefetch(from + 2048);
      const __m512i bytes = load<__m512i>(from);
      const WideClasses classes(bytes);
      const std::uint64_t pairs = finder.next(classes), marks = classes.bits(WideClasses::kIsBreak);
      const std::uint64_t blanks = classes.bits(WideClasses::kIsBlank);
      const std::uint64_t idle_blanks = blanks & (marks << 1 | breaks_before >> 63);
      // Every candidate is ASCII.
      store(words[index].labels,
            _mm512_permutex2var_epi8(load<__m512i>(label_of), bytes, load<__m512i>(label_of + 64)));
      words[index].labels[64] = kNoBoundary;
      words[index].candidates = (marks ^ idle_blanks) | pairs;
      words[index].need_earlier_byte = blanks | pairs;
      breaks_before = marks;
    }
    finder_ = finder;
    breaks_ = breaks_before;
  }

 private:
  PairFinder finder_;
  std::uint64_t breaks_ = 0;
};

#else

class EagerClassifier {
 public:
  // For the next `count` words. The first call's must start a span.
  [[gnu::noinline]] void classify(const std::uint8_t* from, std::size_t count, EagerWord* words) {
    Bytes signs_before = signs_, breaks_before = breaks_;
    for (std::size_t index = 0; index < count; ++index, from += 64) {
      __builtin_prefetch(from + 2048);
      std::uint64_t candidates = 0, need_earlier_byte = 0;
      for (std::size_t lane = 0; lane < 64; lane += kVectorBytes) {
        const Bytes bytes = load<Bytes>(from + lane);
        const Bytes signs = alphanumeric_signs(bytes), marks = breaks(bytes);
        const Bytes pairs = opposite_signs(one_lane_back(signs_before, signs), signs);
        const Bytes idle_blanks = blanks(bytes) & one_lane_back(breaks_before, marks);
        candidates |= std::uint64_t{lane_bits((marks ^ idle_blanks) | pairs)} << lane;
        need_earlier_byte |= std::uint64_t{lane_bits(blanks(bytes) | pairs)} << lane;
        static_assert(kWhitespace == 1 && kPunctuation == 2 && kNewline == 3 &&
                      kClassTransition == 4);
        store(words[index].labels + lane, 2 + blanks(bytes) - newlines(bytes) + (pairs & 2));
        signs_before = signs;
        breaks_before = marks;
      }
      words[index].labels[64] = kNoBoundary;
      words[index].candidates = candidates;
      words[index].need_earlier_byte = need_earlier_byte;
    }
    signs_ = signs_before;
    breaks_ = breaks_before;
  }

 private:
  Bytes signs_{}, breaks_{};
};

#endif

// Whether the word at `offset` is sure to end a span at each of its candidates, and at no byte
// before the last of them. The pending span begins at `start`.
inline bool is_plain(const EagerWord& word, std::size_t offset, std::size_t start,
                     std::size_t max_span) {
  const std::uint64_t first_in_span = word.candidates << 1 | (start == offset);
  // What is left marks gaps as wide as the largest power of two within max_span.
  std::uint64_t gaps = ~word.candidates & low_bits(highest_bit(word.candidates));
  for (std::size_t width = 1; width < 64; width *= 2) {
    if (2 * width <= max_span) gaps &= gaps >> width;
  }
  const bool first_fills_up = offset + lowest_bit(word.candidates) - start >= max_span;
  return !(gaps | first_fills_up | (word.candidates & word.need_earlier_byte & first_in_span));
}

// Cuts at every candidate, in whole groups so that the loop's end is easier to predict. The
// surplus lands in spare room.
inline void cut_plain_word(const EagerWord& word, std::size_t offset, Cuts& cuts) {
  constexpr std::size_t kGroup = 4;
  std::int64_t* ends = cuts.ends.data() + cuts.count;
  Boundary* codes = cuts.codes.data() + cuts.count;
  std::uint64_t candidates = word.candidates;
  cuts.count += __builtin_popcountll(candidates);
  for (; candidates; ends += kGroup, codes += kGroup) {
    Boundary labels[kGroup];
#pragma GCC unroll 4
    for (std::size_t span = 0; span < kGroup; ++span, candidates &= candidates - 1) {
      const std::size_t at = lowest_bit(candidates);
      ends[span] = offset + 1 + at;
      labels[span] = word.labels[at];
    }
    std::memcpy(codes, labels, kGroup);
  }
}

// Checks each candidate's span. Returns the start of the span that is left pending.
inline std::size_t cut_any_word(const std::uint8_t* bytes, std::size_t offset,
                                std::uint64_t candidates, std::size_t start, std::size_t max_span,
                                Cuts& cuts) {
  std::int64_t* ends = cuts.ends.data();
  Boundary* codes = cuts.codes.data();
  std::size_t count = cuts.count;
  for (; candidates; candidates &= candidates - 1) {
    const std::size_t at = offset + lowest_bit(candidates);
    const std::size_t byte = bytes[at];
    // One comparison catches a span that may have filled up and, by wrapping, one too short.
    if (unlikely(at - start - kNeedsEarlierByte[byte] >= max_span - 1)) {
      while (const std::size_t end = end_when_full(bytes, start, max_span, at)) {
        ends[count] = start = end;
        codes[count++] = kMaxSpan;
      }
      if (at - start < kNeedsEarlierByte[byte]) continue;
    }
    ends[count] = start = at + 1;
    codes[count++] = kLabelOf[true][byte];
  }
  cuts.count = count;
  return start;
}

void segment_eager(const Settings& settings, Text text, Cursor& cursor, Cuts& cuts) {
  constexpr std::size_t kWords = 32;
  const std::size_t max_span = settings.max_span;
  std::size_t start = cursor.start;
  std::size_t offset = start;
  EagerClassifier classifier;
  EagerWord words[kWords];
  while (const std::size_t count = std::min(kWords, (text.size - offset) / 64)) {
    classifier.classify(text.bytes + offset, count, words);
    for (std::size_t index = 0; index < count; ++index, offset += 64) {
      const std::uint64_t candidates = words[index].candidates;
      if (!candidates) continue;
      // The division is slow, and needed only after a long stretch without a candidate.
      cuts.make_room(offset - start < 64 ? 128 : (offset - start) / max_span + 65);
      if (is_plain(words[index], offset, start, max_span)) {
        cut_plain_word(words[index], offset, cuts);
        start = offset + highest_bit(candidates) + 1;
      } else {
        start = cut_any_word(text.bytes, offset, candidates, start, max_span, cuts);
      }
    }
  }
  while (const std::size_t end = end_when_full(text.bytes, start, max_span, offset)) {
    cuts.push(start = end, kMaxSpan);
  }
  cursor = Cursor::empty_at(start);
}
