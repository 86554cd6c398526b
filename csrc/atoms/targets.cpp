#include "atoms/targets.h"

#include <stdexcept>
#include <string>

namespace atom_fast::atoms {
namespace {

// A table is refused only if it is past both.
constexpr double kMostValues = 1 << 27;
constexpr double kMostValuesPerByte = 256;

}  // namespace

Targets make_targets(Text text, const std::int64_t* starts, const std::int64_t* ends,
                     std::size_t count) {
  Targets targets{Column<std::int64_t>(count), {}, 0};
  std::int64_t* const lengths = targets.lengths.data();
  const std::uint64_t origin = count ? starts[0] : 0;
  std::uint64_t longest = 0;
  for (std::size_t row = 0; row < count; ++row) {
    const std::uint64_t start = starts[row] - origin, end = ends[row] - origin;
    if (start >= end || end > text.size) {
      throw std::invalid_argument("the starts and ends of this batch no longer fit its bytes");
    }
    lengths[row] = end - start;
    longest = std::max(longest, end - start);
  }
  if (double(count) * longest > std::max(kMostValues, kMostValuesPerByte * text.size)) {
    const std::int64_t start = starts[std::max_element(lengths, lengths + count) - lengths];
    throw std::length_error("the packet at position " + std::to_string(start) + " has " +
                            std::to_string(longest) + " bytes, and padding all " +
                            std::to_string(count) + " packets to that would take over 1 GiB");
  }
  targets.longest = longest;
  targets.payloads = Column<std::int64_t>(count * longest);
  for (std::size_t row = 0; row < count; ++row) {
    std::int64_t* const out = &targets.payloads[row * longest];
    std::fill_n(out, longest, kNoTarget);
    std::copy_n(text.bytes + (starts[row] - origin), lengths[row], out);
  }
  return targets;
}

}  // namespace atom_fast::atoms
