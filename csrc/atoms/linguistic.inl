// The vector segmenter's linguistic mode: classify a block into bitmaps, then walk its spans.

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
  static constexpr std::size_t kStretch = 256;  // Tested for pure ASCII as a whole.

  Bitmap newline;
  Bitmap reason;    // Newlines, blanks, punctuation, and the second of a letter-digit pair.
  Bitmap complete;  // The bytes that leave no character unfinished.
  const std::uint8_t* bytes;
  bool is_mostly_ascii;

  // `size` is a multiple of kStretch.
  [[gnu::noinline]] void classify(const std::uint8_t* from, std::size_t size) {
    bytes = from;
    Bytes signs_before{};
    std::size_t unfinished_bytes = 0;
    for (std::size_t stretch = 0; stretch < size; stretch += kStretch) {
      Bytes high_bits{};
      for (std::size_t at = stretch; at < stretch + kStretch; at += kVectorBytes) {
        __builtin_prefetch(from + at + 2048);
        const Bytes vector = load<Bytes>(from + at);
        const Bytes signs = alphanumeric_signs(vector);
        const Bytes pairs = opposite_signs(one_lane_back(signs_before, signs), signs);
        newline.set(at, lane_bits(newlines(vector)));
        reason.set(at, lane_bits(breaks(vector) | pairs));
        signs_before = signs;
        high_bits |= vector;
      }
      std::memset(complete.bits + stretch / 8, 0xFF, kStretch / 8);
      if (!lane_bits(Bytes(high_bits < 0))) continue;
      for (std::size_t at = stretch; at < stretch + kStretch; at += kVectorBytes) {
        complete.set(at, ~lane_bits(unfinished(from + at)));
      }
      unfinished_bytes += count_bits(~load<LaneBits>(complete.bits + stretch / 8));
    }
    // By the first vector of each stretch: fewer than one byte in eight.
    is_mostly_ascii = unfinished_bytes * 8 < size / kStretch * kVectorBytes;
  }
};

// Where a span ends, and why. The bitmaps know nothing of where spans start, so they cannot tell
// for one that is all blanks up to its soft length or that starts with a continuation byte. Nor
// for one whose remainder is full already and yet has to wait for another byte.
struct Ending {
  std::size_t end;
  Boundary label;
};

// Finds the ending of spans that fit one window of a bitmap. With k = 16 and a soft length of 12:
//
//   text      the ferryman waited
//   reason    0001000000001000000
//   early     1111111111100000000    here only a newline ends the span
//   fulls     0000000000000001111    up to the first of these, any later reason does
//
// With neither, the last early reason after the first byte ends it, or else it ends where it is
// full. That choice is made without branches, since on long words every other one would be
// mispredicted. With kShortWords a late reason is nearly sure to come, and a branch saves the rest.
template <bool kShortWords>
struct NarrowSpans {
  std::size_t max_span;
  std::uint64_t early, long_enough;

  explicit NarrowSpans(const Settings& settings)
      : max_span(settings.max_span),
        early(low_bits(settings.soft_span() - 1)),
        long_enough(~low_bits(max_span - 1)) {}

  [[gnu::always_inline]] bool find(const Block& block, std::size_t start, Ending& ending) const {
    const std::uint64_t reasons = block.reason.window(start);
    const std::uint64_t earlier = reasons & early;
    if (unlikely(earlier == early) && is_blank(block.bytes[start])) return false;
    const std::uint64_t stops = block.newline.window(start) | (reasons ^ earlier);
    const std::size_t stop = lowest_bit(stops);
    if (kShortWords && !unlikely(stop >= max_span)) {
      ending = {start + stop + 1, kLabelOf[true][block.bytes[start + stop]]};
      return true;
    }
    const std::uint64_t fulls = block.complete.window(start) & long_enough;
    if (unlikely(!fulls) || unlikely(is_continuation(block.bytes[start]))) return false;
    const std::size_t full = lowest_bit(fulls);
    const std::size_t fallback = if_less(1, earlier, highest_bit(earlier), full);
    if (unlikely(full - fallback >= max_span) && stop > full) return false;
    const std::size_t last = start + if_less(full, stop, fallback, stop);
    ending = {last + 1, kLabelOf[stop <= full][block.bytes[last]]};
    return true;
  }
};

// The same choice for longer spans, by searching the bitmaps.
struct WideSpans {
  std::size_t max_span, soft_span;

  explicit WideSpans(const Settings& settings)
      : max_span(settings.max_span), soft_span(settings.soft_span()) {}

  [[gnu::always_inline]] bool find(const Block& block, std::size_t start, Ending& ending) const {
    const std::size_t late = start + soft_span - 1, horizon = start + max_span + 64;
    std::size_t last = block.newline.first(start, late);
    bool for_reason = true;
    if (last == late) {
      const std::size_t full = block.complete.first(start + max_span - 1, horizon);
      if (full == horizon || is_continuation(block.bytes[start])) return false;
      if (is_blank(block.bytes[start]) && is_blank(block.bytes[late - 1])) return false;
      last = block.reason.first(late, full + 1);
      if (last > full) {
        const std::size_t earlier = block.reason.last(start + 1, late);
        last = earlier < late ? earlier : full;
        for_reason = false;
        if (full - last >= max_span) return false;
      }
    }
    ending = {last + 1, kLabelOf[for_reason][block.bytes[last]]};
    return true;
  }
};

class LinguisticWalk {
 public:
  static constexpr std::size_t kLongestSpan = kBlockBytes / 4;

  LinguisticWalk(const Settings& settings, Text text, Cursor& cursor, Cuts& cuts)
      : settings_(settings), text_(text), cursor_(cursor), cuts_(cuts) {}

  void run() {
    const std::size_t reach = settings_.max_span + 128;  // How far Spans::find reads.
    while (cursor_.is_empty() && text_.size - cursor_.start > reach + Block::kStretch) {
      origin_ = cursor_.start;
      const std::size_t size = std::min(kBlockBytes, (text_.size - origin_) & -Block::kStretch);
      block_.classify(text_.bytes + origin_, size);
      if (settings_.max_span > Bitmap::kWindow - 3) {
        walk_block<WideSpans>(size - reach);
      } else if (block_.is_mostly_ascii && settings_.max_span - settings_.soft_span() >= 7) {
        walk_block<NarrowSpans<true>>(size - reach);
      } else {
        walk_block<NarrowSpans<false>>(size - reach);
      }
    }
  }

 private:
  // Each of these cuts spans that start before `limit`.
  template <typename Spans>
  void walk_block(std::size_t limit) {
    walk_both_halves<Spans>(limit);
    walk<Spans>(limit);
  }

  template <typename Spans>
  [[gnu::noinline]] void walk(std::size_t limit) {
    const Spans spans(settings_);
    while (cursor_.start - origin_ < limit && cursor_.seen < text_.size) {
      if (cursor_.is_empty()) {
        const std::size_t origin = origin_;
        std::size_t start = cursor_.start - origin, count = 0;
        cuts_.make_room(limit - start);
        std::int64_t* ends = cuts_.ends.data() + cuts_.count;
        Boundary* codes = cuts_.codes.data() + cuts_.count;
        for (Ending ending; start < limit && spans.find(block_, start, ending); ++count) {
          ends[count] = origin + (start = ending.end);
          codes[count] = ending.label;
        }
        cuts_.count += count;
        cursor_ = Cursor::empty_at(origin + start);
        if (start >= limit) return;
      }
      segment_bytewise(settings_, text_, cursor_, cuts_);
    }
  }

  // Each span waits for the one before it, which leaves the processor idle half the time. But a
  // span always starts after a newline, so a second walk from one in mid-block can run alongside.
  template <typename Spans>
  [[gnu::noinline]] void walk_both_halves(std::size_t limit) {
    const std::size_t middle = block_.newline.first(limit * 15 / 32, limit) + 1;
    if (middle >= limit) return;
    const Spans spans(settings_);
    const std::size_t origin = origin_;
    cuts_.make_room(limit);
    std::int64_t* ends = cuts_.ends.data() + cuts_.count;
    Boundary* codes = cuts_.codes.data() + cuts_.count;
    std::size_t count = 0;
    Ending first{0}, second{middle};
    for (; first.end < middle && second.end < limit; ++count) {
      Ending next;
      if (!spans.find(block_, second.end, next) || !spans.find(block_, first.end, first)) break;
      second = next;
      ends[count] = origin + first.end;
      codes[count] = first.label;
      later_ends_[count] = second.end;
      later_codes_[count] = second.label;
    }
    cuts_.count += count;
    cursor_ = Cursor::empty_at(origin + first.end);
    walk<Spans>(middle);
    if (cursor_.start != origin + middle) return;  // Only if another thread is writing the text.
    cuts_.make_room(count);
    ends = cuts_.ends.data() + cuts_.count;
    for (std::size_t span = 0; span < count; ++span) ends[span] = origin + later_ends_[span];
    std::copy_n(later_codes_, count, cuts_.codes.data() + cuts_.count);
    cuts_.count += count;
    cursor_ = Cursor::empty_at(origin + second.end);
  }

  Block block_;
  std::uint16_t later_ends_[kBlockBytes];
  Boundary later_codes_[kBlockBytes];
  std::size_t origin_;  // Of the block in the text.
  const Settings& settings_;
  const Text text_;
  Cursor& cursor_;
  Cuts& cuts_;
};
