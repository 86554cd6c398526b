// The vector segmenter's linguistic mode: a walk over each block's bitmaps, a span a step.

// Each of the three finders below gives the ending of the span at `start`. It may return false
// instead, and leave the span to segment_bytewise: if broken characters keep the span from filling,
// or if its remainder is full already and yet has to wait for another byte.
struct Ending {
  std::size_t end;
  Boundary label;
};

// With k = 16 and a soft length of 12:
//
//   text      the ferryman waited
//   reason    0001000000001000000
//   early     1111111111100000000    here only a newline stops the span, and later any reason
//
// A span that is full before it stops ends on its last early reason after the first byte, or else
// where it is full. This finder searches the bitmaps, and suits any length.
struct LongSpans {
  std::size_t max_span, soft_span;

  explicit LongSpans(const Settings& settings)
      : max_span(settings.max_span), soft_span(settings.soft_span()) {}

  [[gnu::always_inline]] bool find(const Block& block, std::size_t start, Ending& ending) const {
    const std::size_t late = start + soft_span - 1, horizon = start + max_span + 32;
    std::size_t last = block.newline.first(start, late);
    if (last == late) {
      // The bitmap counts leading blanks as reasons, and they are none.
      if (is_blank(block.bytes[start]) && is_blank(block.bytes[late - 1])) return false;
      last = block.reason.first(late, horizon);
    }
    bool stopped = true;
    if (last >= start + max_span) {
      const std::size_t full_end = end_when_full(block.bytes, start, max_span, horizon);
      if (!full_end) return false;
      if (last >= full_end) {
        const std::size_t earlier = block.reason.last(start + 1, late);
        last = earlier < late ? earlier : full_end - 1;
        if (full_end - last > max_span) return false;
        stopped = false;
      }
    }
    ending = {last + 1, kLabelOf[stopped][block.bytes[last]]};
    return true;
  }
};

// What one window of the bitmaps says of a span, in bits that count from its first byte.
struct Window {
  // Two blanks that fill a span are not cut back, and so are the one case of a blank that ends a
  // span labelled max_span.
  static constexpr std::size_t kShortestSpan = 3;
  static constexpr std::size_t kLongestSpan = Bitmap::kWindow - 3;
  std::uint64_t early_reasons, stops;

  [[gnu::always_inline]] Window(const Block& block, std::size_t start, std::size_t max_span,
                                std::uint64_t early) {
    const std::uint64_t reasons = block.reason.window(start);
    early_reasons = reasons & early;
    stops = block.newline.window(start) | (reasons ^ early_reasons);
    if (unlikely(early_reasons == early)) {
      // Indentation does not stop a span, though a full one is cut back to it.
      std::size_t indent = 0;
      while (indent < max_span && is_blank(block.bytes[start + indent])) ++indent;
      early_reasons |= low_bits(std::min(indent, max_span - 1));
      stops &= ~low_bits(indent);
    }
  }
};

// For text with words so short that nearly every span stops in time.
struct ShortWords {
  std::size_t max_span;
  std::uint64_t early;

  explicit ShortWords(const Settings& settings)
      : max_span(settings.max_span), early(low_bits(settings.soft_span() - 1)) {}

  [[gnu::always_inline]] bool find(const Block& block, std::size_t start, Ending& ending) const {
    const Window window(block, start, max_span, early);
    std::size_t last = lowest_bit(window.stops);
    const auto* labels = &kLabelOf[true];
    if (unlikely(last >= max_span)) {
      const std::size_t end = end_when_full(block.bytes, start, max_span, start + max_span + 3);
      if (!end) return false;
      const std::size_t full = end - start - 1;
      if (last > full) {
        last = window.early_reasons > 1 ? highest_bit(window.early_reasons) : full;
        if (full - last >= max_span) return false;
        labels = &kLabelOf[false];
      }
    }
    ending = {start + last + 1, (*labels)[block.bytes[start + last]]};
    return true;
  }
};

// For text on which that finder's branch would be mispredicted for every other span. This one
// works out every outcome, from the bitmap of character ends, and picks without a branch.
struct LongWords {
  std::size_t max_span;
  std::uint64_t early, long_enough;

  explicit LongWords(const Settings& settings)
      : max_span(settings.max_span),
        early(low_bits(settings.soft_span() - 1)),
        long_enough(~low_bits(max_span - 1)) {}

  [[gnu::always_inline]] bool find(const Block& block, std::size_t start, Ending& ending) const {
    const Window window(block, start, max_span, early);
    const std::uint64_t fulls = block.complete.window(start) & long_enough;
    if (unlikely(!fulls) || unlikely(is_continuation(block.bytes[start]))) return false;
    const std::size_t full = lowest_bit(fulls), stop = lowest_bit(window.stops);
    const std::size_t fallback =
        if_less(1, window.early_reasons, highest_bit(window.early_reasons), full);
    if (unlikely(full - fallback >= max_span) && stop > full) return false;
    const std::size_t last = start + if_less(full, stop, fallback, stop);
    ending = {last + 1, kLabelOf[stop <= full][block.bytes[last]]};
    return true;
  }
};

class LinguisticWalk {
 public:
  static constexpr std::size_t kLongestSpan = kBlockBytes / 8;

  LinguisticWalk(const Settings& settings, Text text, Cursor& cursor, Cuts& cuts)
      : settings_(settings), text_(text), cursor_(cursor), cuts_(cuts) {}

  void run() {
    const std::size_t max_span = settings_.max_span;
    const std::size_t reach = max_span + 96;  // How far a finder reads.
    const bool has_room_for_a_word = max_span >= settings_.soft_span() + 7;
    while (cursor_.is_empty() && text_.size - cursor_.start > reach + kVectorBytes) {
      origin_ = cursor_.start;
      block_.classify(text_.bytes + origin_,
                      std::min(kBlockBytes, (text_.size - origin_) & -kVectorBytes));
      const std::size_t limit = block_.size - reach;
      if (max_span < Window::kShortestSpan || max_span > Window::kLongestSpan) {
        walk_block<LongSpans>(limit);
      } else if (has_room_for_a_word && block_.is_mostly_ascii()) {
        walk_block<ShortWords>(limit);
      } else {
        block_.find_character_ends();
        walk_block<LongWords>(limit);
      }
    }
  }

 private:
  // Each of these cuts spans that start before `limit`.
  template <typename Finder>
  void walk_block(std::size_t limit) {
    walk_both_halves<Finder>(limit);
    walk<Finder>(limit);
  }

  template <typename Finder>
  [[gnu::noinline]] void walk(std::size_t limit) {
    const Finder finder(settings_);
    while (cursor_.start - origin_ < limit && cursor_.seen < text_.size) {
      if (cursor_.is_empty()) {
        const std::size_t origin = origin_;
        std::size_t start = cursor_.start - origin, count = 0;
        cuts_.make_room(limit - start);
        std::int64_t* ends = cuts_.ends.data() + cuts_.count;
        Boundary* codes = cuts_.codes.data() + cuts_.count;
        for (Ending ending; start < limit && finder.find(block_, start, ending); ++count) {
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
  template <typename Finder>
  [[gnu::noinline]] void walk_both_halves(std::size_t limit) {
    const std::size_t centre = limit / 2, after = block_.newline.first(centre, limit);
    const std::size_t before =
        block_.newline.last(centre - std::min(centre, after - centre), centre);
    const std::size_t middle = (before < centre ? before : after) + 1;
    if (middle >= limit) return;
    const Finder finder(settings_);
    const std::size_t origin = origin_;
    cuts_.make_room(limit);
    std::int64_t* ends = cuts_.ends.data() + cuts_.count;
    Boundary* codes = cuts_.codes.data() + cuts_.count;
    std::size_t count = 0;
    Ending first{0}, second{middle};
    for (; first.end < middle && second.end < limit; ++count) {
      // The next block arrives while this loop has no other use for memory.
      __builtin_prefetch(block_.bytes + kBlockBytes + 2 * first.end, 0, 2);
      Ending next;
      if (!finder.find(block_, second.end, next) || !finder.find(block_, first.end, first)) break;
      second = next;
      ends[count] = origin + first.end;
      codes[count] = first.label;
      later_ends_[count] = second.end;
      later_codes_[count] = second.label;
    }
    cuts_.count += count;
    cursor_ = Cursor::empty_at(origin + first.end);
    walk<Finder>(middle);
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
