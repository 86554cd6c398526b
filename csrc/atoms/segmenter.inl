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
    const Bytes after_break = newlines(previous) | blanks(previous) | punctuation(previous);
    const Bytes found = newlines(bytes) | punctuation(bytes) | (blanks(bytes) & ~after_break) |
                        class_transitions(previous, bytes);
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
    cuts.make_room((word - start) / max_span + 65);
    std::int64_t* ends = cuts.ends.data();
    Boundary* codes = cuts.codes.data();
    std::size_t count = cuts.count;
    for (; candidates; candidates &= candidates - 1) {
      const std::size_t at = word + lowest_bit(candidates);
      while (__builtin_expect(at - start >= max_span, 0)) {
        const std::size_t end = end_when_full(text.bytes, start, max_span, at);
        if (!end) break;
        ends[count] = start = end;
        codes[count++] = kMaxSpan;
      }
      const Boundary label = kLabelOf[true][text.bytes[at]];
      // Whitespace is 1 and class_transition 4: the two labels that need an earlier byte.
      if (__builtin_expect(at - start < (0b10010u >> label & 1), 0)) continue;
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

// ---- Linguistic mode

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

struct Block {
  Bitmap newline;
  Bitmap reason;    // Punctuation, blanks and the second of a letter-digit pair; newlines too.
  Bitmap complete;  // The bytes that leave no character unfinished.

  void classify(const std::uint8_t* from, std::size_t size) {
    for (std::size_t at = 0; at < size; at += kVectorBytes) {
      const Bytes bytes = load<Bytes>(from + at);
      const Bytes previous = load<Bytes>(from + at - 1);
      const Bytes before_that = load<Bytes>(from + at - 2);
      const Bytes unfinished =
          in_range<0xC2, 0xF4>(bytes) |
          (continuations(bytes) & (in_range<0xE0, 0xF4>(previous) |
                                   (continuations(previous) & in_range<0xF0, 0xF4>(before_that))));
      newline.set(at, lane_bits(newlines(bytes)));
      reason.set(at, lane_bits(newlines(bytes) | blanks(bytes) | punctuation(bytes) |
                               class_transitions(previous, bytes)));
      complete.set(at, ~lane_bits(unfinished));
    }
  }
};

// Where a span ends. Offsets count from its first byte.
struct Ending {
  std::size_t last;  // Its last byte.
  std::size_t full;  // The byte on which it would be full.
  bool for_reason;   // Whether it ends on a newline or on a reason past the soft length.
  bool is_certain;   // False if leading blanks or a run of broken characters may mislead.
};

// For spans that fit one window. With k = 16, soft = 12:
//
//   text      the ferryman waited
//   reason    0001000000001000000
//   early     1111111111100000000    here only a newline ends the span
//   late      0000000000011111000    here the first reason does, up to where the span is full
//
// With neither, the last early reason after the first byte ends it, and failing that it ends full.
// Each span waits for the one before, so the choice is made without branches: on text with long
// words they would be mispredicted about every other time.
struct NarrowSpans {
  static constexpr std::size_t kLongest = Bitmap::kWindow - 3;
  static constexpr std::uint64_t kNowhere = std::uint64_t{1} << 63;
  std::uint64_t early, long_enough;

  explicit NarrowSpans(const Settings& settings)
      : early(low_bits(settings.soft_span() - 1)),
        long_enough(~low_bits(settings.max_span - 1) & ~kNowhere) {}

  std::size_t reach() const { return 64; }

  Ending find(const Block& block, const std::uint8_t* bytes, std::size_t start) const {
    const std::uint64_t reasons = block.reason.window(start);
    const std::uint64_t fulls = block.complete.window(start) & long_enough;
    if (__builtin_expect(!fulls, 0)) return {};
    if (__builtin_expect((reasons & early) == early, 0) && is_blank(bytes[start])) return {};
    const std::uint64_t stops = (block.newline.window(start) & early) | (reasons & ~early);
    const std::uint64_t earlier = reasons & early & ~std::uint64_t{1};
    const std::size_t full = lowest_bit(fulls);
    const std::size_t stop = lowest_bit(stops | kNowhere);
    const std::size_t fallback = if_less(0, earlier, highest_bit((reasons & early) | 1), full);
    return {if_less(full, stop, fallback, stop), full, stop <= full, true};
  }
};

// The same choice for longer spans, by searching the bitmaps.
struct WideSpans {
  static constexpr std::size_t kLongest = kBlockBytes / 4;
  std::size_t max_span, soft_span;

  explicit WideSpans(const Settings& settings)
      : max_span(settings.max_span), soft_span(settings.soft_span()) {}

  std::size_t reach() const { return max_span + 128; }

  Ending find(const Block& block, const std::uint8_t* bytes, std::size_t start) const {
    const std::size_t late = start + soft_span - 1;
    const std::size_t newline = block.newline.first(start, late);
    if (newline < late) return {newline - start, newline - start, true, true};
    const std::size_t horizon = start + max_span + 64;
    const std::size_t full = block.complete.first(start + max_span - 1, horizon);
    if (full == horizon || (is_blank(bytes[start]) && is_blank(bytes[late - 1]))) return {};
    const std::size_t stop = block.reason.first(late, full + 1);
    if (stop <= full) return {stop - start, full - start, true, true};
    const std::size_t earlier = block.reason.last(start + 1, late);
    return {(earlier < late ? earlier : full) - start, full - start, false, true};
  }
};

// Cuts spans from `start` on while it can. Returns where the next one starts.
template <typename Spans>
std::size_t walk_block(const Settings& settings, const Block& block, const std::uint8_t* bytes,
                       std::size_t origin, std::size_t start, std::size_t stop, Cuts& cuts) {
  const Spans spans(settings);
  const std::size_t max_span = settings.max_span;
  cuts.make_room(stop - start);
  std::int64_t* ends = cuts.ends.data();
  Boundary* codes = cuts.codes.data();
  std::size_t count = cuts.count;
  while (start < stop && !is_continuation(bytes[start])) {
    const Ending ending = spans.find(block, bytes, start);
    if (!ending.is_certain) break;
    // A remainder that is full already must wait for one more byte.
    if (__builtin_expect(ending.full - ending.last >= max_span, 0) && !ending.for_reason) break;
    start += ending.last + 1;
    ends[count] = origin + start;
    codes[count++] = kLabelOf[ending.for_reason][bytes[start - 1]];
  }
  cuts.count = count;
  return start;
}

template <typename Spans>
void segment_linguistic(const Settings& settings, Text text, Cursor& cursor, Cuts& cuts) {
  const std::size_t reach = Spans(settings).reach();
  Block block;
  while (cursor.is_empty() && text.size - cursor.start > reach + 64) {
    const std::size_t origin = cursor.start;
    const std::size_t size = std::min(kBlockBytes, (text.size - origin) / 64 * 64);
    const std::size_t stop = size - reach;
    block.classify(text.bytes + origin, size);
    while (cursor.is_empty() && cursor.start - origin < stop) {
      const std::size_t next = walk_block<Spans>(settings, block, text.bytes + origin, origin,
                                                 cursor.start - origin, stop, cuts);
      cursor = Cursor::empty_at(origin + next);
      if (next < stop) segment_bytewise(settings, text, cursor, cuts);
    }
  }
}

void segment_vectors(const Settings& settings, Text text, Cursor& cursor, Cuts& cuts) {
  if (settings.max_span == 1) {
    segment_single_bytes(settings, text, cursor, cuts);
  } else if (settings.eager) {
    segment_eager(settings, text, cursor, cuts);
  } else if (settings.max_span <= NarrowSpans::kLongest) {
    segment_linguistic<NarrowSpans>(settings, text, cursor, cuts);
  } else if (settings.max_span <= WideSpans::kLongest) {
    segment_linguistic<WideSpans>(settings, text, cursor, cuts);
  }
}
