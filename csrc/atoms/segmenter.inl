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

// The bytes that end a span in eager mode, unless they are a blank or half of a letter-digit pair
// and come first in their span. A blank after a blank never does: its span is all blanks.
inline std::uint64_t eager_candidates(const std::uint8_t* from) {
  std::uint64_t candidates = 0;
  for (std::size_t lane = 0; lane < 64; lane += kVectorBytes) {
    const Bytes bytes = load<Bytes>(from + lane);
    const Bytes previous = load<Bytes>(from + lane - 1);
    const Bytes found = (breaks(bytes) & ~(blanks(bytes) & breaks(previous))) |
                        opposite_signs(alphanumeric_signs(previous), alphanumeric_signs(bytes));
    candidates |= std::uint64_t{lane_bits(found)} << lane;
  }
  return candidates;
}

// Where a span from `start` becomes full, or 0 if it does not by `limit`.
inline std::size_t end_when_full(const std::uint8_t* bytes, std::size_t start, std::size_t max_span,
                                 std::size_t limit) {
  std::size_t anchor = start;
  while (anchor < limit && is_continuation(bytes[anchor])) ++anchor;
  for (std::size_t end = std::max(start + max_span, anchor + 1); end <= limit; ++end) {
    if (!ends_mid_character(bytes, start, end)) return end;
  }
  return 0;
}

void segment_eager(const Settings& settings, Text text, Cursor& cursor, Cuts& cuts) {
  const std::size_t max_span = settings.max_span;
  std::size_t start = cursor.start;
  std::size_t word = start;
  for (; word + 64 <= text.size; word += 64) {
    std::uint64_t candidates = eager_candidates(text.bytes + word);
    if (!candidates) continue;
    // The division is slow, and needed only after a long stretch without a candidate.
    cuts.make_room(word - start < 64 ? 128 : (word - start) / max_span + 65);
    std::int64_t* ends = cuts.ends.data();
    Boundary* codes = cuts.codes.data();
    std::size_t count = cuts.count;
    for (; candidates; candidates &= candidates - 1) {
      const std::size_t at = word + lowest_bit(candidates);
      while (unlikely(at - start >= max_span)) {
        const std::size_t end = end_when_full(text.bytes, start, max_span, at);
        if (!end) break;
        ends[count] = start = end;
        codes[count++] = kMaxSpan;
      }
      const Boundary label = kLabelOf[true][text.bytes[at]];
      // Whitespace is 1 and class_transition 4: the two labels that need an earlier byte.
      if (unlikely(at - start < (0b10010u >> label & 1))) continue;
      ends[count] = start = at + 1;
      codes[count++] = label;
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
