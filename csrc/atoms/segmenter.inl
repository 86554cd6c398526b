// The vector segmenter. It turns bytes into bitmaps, and then spends a few operations a span
// where the rules spend them a byte. What the bitmaps cannot decide goes to segment_bytewise.

// ---- Spans of one byte

void segment_single_bytes(const Settings& settings, Text text, Cursor& cursor, Cuts& cuts) {
  const std::size_t first = cursor.start;
  const std::size_t count = (text.size - first) / kVectorBytes * kVectorBytes;
  cuts.make_room(count);
  std::int64_t* ends = cuts.ends.data() + cuts.count;
  Boundary* codes = cuts.codes.data() + cuts.count;
  for (std::size_t span = 0; span < count; ++span) ends[span] = first + span + 1;
  // Linguistic mode ends no span on punctuation before its second byte.
  const signed char punctuation_step = settings.eager ? kMaxSpan - kPunctuation : 0;
  for (std::size_t span = 0; span < count; span += kVectorBytes) {
    const Bytes bytes = load<Bytes>(text.bytes + first + span);
    const Bytes steps = (newlines(bytes) & static_cast<signed char>(kMaxSpan - kNewline)) |
                        (punctuation(bytes) & punctuation_step);
    store(codes + span, static_cast<signed char>(kMaxSpan) - steps);
  }
  cuts.count += count;
  cursor = Cursor::empty_at(first + count);
}

// ---- Eager mode

// Finds the bytes that end a span in eager mode, unless they are a blank or the second of a
// letter-digit pair and come first in their span. A blank after a break never does.
class Candidates {
 public:
  // For the next 64 bytes. The first call's must start a span.
  std::uint64_t next(const std::uint8_t* from) {
    std::uint64_t found = 0;
    for (std::size_t lane = 0; lane < 64; lane += kVectorBytes) {
      const Bytes bytes = load<Bytes>(from + lane);
      const Bytes signs = alphanumeric_signs(bytes), marks = breaks(bytes);
      const Bytes pairs = opposite_signs(one_lane_back(signs_, signs), signs);
      const Bytes idle_blanks = blanks(bytes) & one_lane_back(breaks_, marks);
      found |= std::uint64_t{lane_bits((marks ^ idle_blanks) | pairs)} << lane;
      signs_ = signs;
      breaks_ = marks;
    }
    return found;
  }

 private:
  Bytes signs_{}, breaks_{};
};

void segment_eager(const Settings& settings, Text text, Cursor& cursor, Cuts& cuts) {
  const std::size_t max_span = settings.max_span;
  std::size_t start = cursor.start;
  std::size_t word = start;
  Candidates finder;
  for (; word + 64 <= text.size; word += 64) {
    std::uint64_t candidates = finder.next(text.bytes + word);
    if (!candidates) continue;
    // The division is slow, and needed only after a long stretch without a candidate.
    cuts.make_room(word - start < 64 ? 128 : (word - start) / max_span + 65);
    std::int64_t* ends = cuts.ends.data();
    Boundary* codes = cuts.codes.data();
    std::size_t count = cuts.count;
    for (; candidates; candidates &= candidates - 1) {
      const std::size_t at = word + lowest_bit(candidates);
      const std::size_t byte = text.bytes[at];
      // One comparison catches a span that may have filled up and, by wrapping, one too short.
      if (unlikely(at - start - kNeedsEarlierByte[byte] >= max_span - 1)) {
        while (const std::size_t end = end_when_full(text.bytes, start, max_span, at)) {
          ends[count] = start = end;
          codes[count++] = kMaxSpan;
        }
        if (at - start < kNeedsEarlierByte[byte]) continue;
      }
      ends[count] = start = at + 1;
      codes[count++] = kLabelOf[true][byte];
    }
    cuts.count = count;
  }
  while (const std::size_t end = end_when_full(text.bytes, start, max_span, word)) {
    cuts.push(start = end, kMaxSpan);
  }
  cursor = Cursor::empty_at(start);
}

void segment_vectors(const Settings& settings, Text text, Cursor& cursor, Cuts& cuts) {
  if (settings.max_span == 1) {
    segment_single_bytes(settings, text, cursor, cuts);
  } else if (settings.eager) {
    segment_eager(settings, text, cursor, cuts);
  } else if (settings.max_span <= LinguisticWalk::kLongestSpan) {
    LinguisticWalk(settings, text, cursor, cuts).run();
  }
}
