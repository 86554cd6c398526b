// Cuts text into spans. Knows nothing of features or of stream positions.
#pragma once

#include "atoms/column.h"
#include "atoms/format.h"

namespace atom_fast::atoms {

// Spans that lie back to back: each ends at an offset into the text, where the next one starts.
struct Cuts {
  Column<std::int64_t> ends;
  Column<Boundary> codes;
  std::size_t count = 0;
  std::size_t capacity = 0;

  void make_room(std::size_t extra) {
    if (capacity - count < extra) grow(std::max(count + extra, 2 * capacity));
  }

  void push(std::size_t end, Boundary code) {
    make_room(1);
    ends[count] = static_cast<std::int64_t>(end);
    codes[count++] = code;
  }

  std::size_t start_of(std::size_t span) const { return span ? ends[span - 1] : 0; }

  // Turns the ends into positions in a stream where the text begins at `position`, and writes the
  // starts that go with them.
  void place_at(std::int64_t position, std::int64_t* starts);

 private:
  void grow(std::size_t new_capacity);
};

// The pending span, bytes [start, seen) of the text. It remembers enough of them that no rule has
// to read them again for each new byte, which is what keeps long runs linear.
struct Cursor {
  std::size_t start = 0;
  std::size_t seen = 0;
  std::size_t last_soft_cut = 0;
  bool has_non_space = false;
  bool has_non_continuation = false;

  static Cursor empty_at(std::size_t offset) { return {offset, offset}; }
  static Cursor holding(const std::uint8_t* bytes, std::size_t start, std::size_t seen);
  bool is_empty() const { return start == seen; }
};

// Takes in the text from cursor.seen to its end and appends the spans that this finishes. A long
// text may be fed in growing prefixes, with the same cursor.
void segment(const Settings& settings, Text text, bool flush, Cursor& cursor, Cuts& cuts);

// The rules, a byte at a time. Stops at the end of the text, or as soon as it has cut a span and
// left the cursor empty, from where vector code can take over.
void segment_bytewise(const Settings& settings, Text text, Cursor& cursor, Cuts& cuts);

// Whether bytes [start, end) stop short of the character that one of their last three opens.
inline bool ends_mid_character(const std::uint8_t* bytes, std::size_t start, std::size_t end) {
  for (std::size_t trailing = 0; trailing < 3 && trailing < end - start; ++trailing) {
    const std::uint8_t byte = bytes[end - 1 - trailing];
    if (!is_continuation(byte)) return trailing < kContinuationsWanted[byte];
  }
  return false;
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

}  // namespace atom_fast::atoms
