#include "atoms/segmenter.h"

#include "atoms/kernels.h"

namespace atom_fast::atoms {
namespace {

bool is_letter_digit_pair(ByteClass first, ByteClass second) {
  return (first == ByteClass::kAlpha && second == ByteClass::kDigit) ||
         (first == ByteClass::kDigit && second == ByteClass::kAlpha);
}

// Adds the next byte to the pending span and gives the reason to end the span there, if any.
Boundary take_byte(const std::uint8_t* bytes, Cursor& cursor) {
  const std::size_t at = cursor.seen++;
  const ByteClass kind = kClassOf[bytes[at]];
  Boundary reason = kLabelOf[true][bytes[at]];
  if (reason == kWhitespace && !cursor.has_non_space) reason = kNoBoundary;
  if (reason == kClassTransition &&
      !(at > cursor.start && is_letter_digit_pair(kClassOf[bytes[at - 1]], kind))) {
    reason = kNoBoundary;
  }
  cursor.has_non_space |= kind != ByteClass::kSpace;
  cursor.has_non_continuation |= kind != ByteClass::kContinuation;
  return reason;
}

bool is_complete(const std::uint8_t* bytes, const Cursor& span) {
  return span.has_non_continuation && !ends_mid_character(bytes, span.start, span.seen);
}

// How many bytes of a full span to emit in linguistic mode, or 0 for all of them.
std::size_t earlier_cut(const std::uint8_t* bytes, const Cursor& span) {
  const std::size_t length = span.seen - span.start;
  const std::size_t soft_cut = span.last_soft_cut;
  if (soft_cut >= 2 && soft_cut < length &&
      is_complete(bytes, Cursor::holding(bytes, span.start, span.start + soft_cut))) {
    return soft_cut;
  }
  for (std::size_t cut = length - 1; cut >= 2; --cut) {
    if (kLabelOf[false][bytes[span.start + cut - 1]] != kMaxSpan) return cut;
  }
  return 0;
}

// Enough for ordinary text. Pages that stay unused are never touched.
std::size_t likely_span_count(const Settings& settings, std::size_t bytes) {
  const std::size_t typical = std::min<std::size_t>(settings.eager ? 3 : 14, settings.max_span / 2);
  return std::min(bytes, bytes / std::max<std::size_t>(typical, 1) + kBlockBytes) + 1;
}

}  // namespace

void Cuts::grow(std::size_t new_capacity) {
  Column<std::int64_t> new_ends(new_capacity);
  Column<Boundary> new_codes(new_capacity);
  std::copy_n(ends.data(), count, new_ends.data());
  std::copy_n(codes.data(), count, new_codes.data());
  ends = std::move(new_ends);
  codes = std::move(new_codes);
  capacity = new_capacity;
}

void Cuts::place_at(std::int64_t position, std::int64_t* starts) {
  if (!count) return;
  if (position) std::for_each_n(ends.data(), count, [=](std::int64_t& end) { end += position; });
  starts[0] = position;
  std::copy_n(ends.data(), count - 1, starts + 1);
}

Cursor Cursor::holding(const std::uint8_t* bytes, std::size_t start, std::size_t seen) {
  const auto holds_other_than = [&](ByteClass kind) {
    return std::any_of(bytes + start, bytes + seen,
                       [kind](std::uint8_t byte) { return kClassOf[byte] != kind; });
  };
  return {start, seen, 0, holds_other_than(ByteClass::kSpace),
          holds_other_than(ByteClass::kContinuation)};
}

void segment_bytewise(const Settings& settings, Text text, Cursor& cursor, Cuts& cuts) {
  const std::size_t max_span = settings.max_span;
  const std::size_t shortest = settings.eager ? 1 : settings.soft_span();
  const std::size_t first_new = cursor.seen;
  Cursor span = cursor;
  while (span.seen < text.size) {
    Boundary label = take_byte(text.bytes, span);
    const std::size_t length = span.seen - span.start;
    if (label != kNoBoundary && label != kNewline && length < shortest) {
      span.last_soft_cut = length;
      label = kNoBoundary;
    }
    std::size_t end = span.seen;
    if (label == kNoBoundary) {
      if (length < max_span || (max_span > 1 && !is_complete(text.bytes, span))) continue;
      label = kMaxSpan;
      if (const std::size_t cut = settings.eager ? 0 : earlier_cut(text.bytes, span)) {
        end = span.start + cut;
        label = kLabelOf[false][text.bytes[end - 1]];
        if (label == kNewline) label = kWhitespace;  // Only a loaded state has one pending.
      }
    }
    cuts.push(end, label);
    // What is left after a cut holds no reason to cut, or the cut would have been later. So unless
    // it is full already, or came from a loaded state, reading it afresh gives the same state.
    if (end >= first_new && span.seen - end < max_span) {
      span = Cursor::empty_at(end);
      break;
    }
    span = Cursor::holding(text.bytes, end, span.seen);
  }
  cursor = span;
}

void segment(const Settings& settings, Text text, bool flush, Cursor& cursor, Cuts& cuts) {
  cuts.make_room(likely_span_count(settings, text.size - cursor.seen));
  // The kernels look two bytes back, and begin where no byte is pending.
  while (cursor.seen < text.size && (cursor.seen < 2 || !cursor.is_empty())) {
    segment_bytewise(settings, text, cursor, cuts);
  }
  if (cursor.seen < text.size) active_kernels().segment(settings, text, cursor, cuts);
  while (cursor.seen < text.size) segment_bytewise(settings, text, cursor, cuts);
  if (flush && !cursor.is_empty()) {
    cuts.push(text.size, kEos);
    cursor = Cursor::empty_at(text.size);
  }
}

}  // namespace atom_fast::atoms
