// Ids as they lie in the caller's memory, and how a stretch of them is read.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace atom_fast::phrases {

struct Ids {
  const unsigned char* data;  // At any alignment.
  std::size_t count;
  std::ptrdiff_t stride;  // In bytes, of either sign.
  std::size_t width;      // 1, 2, 4 or 8 bytes.
  bool is_signed, is_swapped;
};

inline std::invalid_argument out_of_range(const std::string& item, const std::string& value) {
  return std::invalid_argument(item + " is " + value + ", but ids run from 0 to 2**63 - 1");
}

// Calls `work` with a value of the unsigned type that is `width` bytes wide.
template <typename Work>
auto with_word(std::size_t width, const Work& work) {
  if (width == 1) return work(std::uint8_t{});
  if (width == 2) return work(std::uint16_t{});
  if (width == 4) return work(std::uint32_t{});
  return work(std::uint64_t{});
}

// Copies `count` ids from `first` on, in this machine's byte order. Throws if one is out of range.
template <typename Word>
void read(const Ids& ids, std::size_t first, std::size_t count, Word* out) {
  constexpr int kTopBit = 8 * sizeof(Word) - 1;
  const std::ptrdiff_t stride = ids.stride;
  const unsigned char* from = ids.data + static_cast<std::ptrdiff_t>(first) * stride;
  if (stride == sizeof(Word)) {
    std::memcpy(out, from, count * sizeof(Word));
  } else {
    for (std::size_t at = 0; at < count; ++at) {
      std::memcpy(out + at, from + static_cast<std::ptrdiff_t>(at) * stride, sizeof(Word));
    }
  }
  if (ids.is_swapped) {
    for (std::size_t at = 0; at < count; ++at) {
      out[at] = __builtin_bswap64(out[at]) >> (63 - kTopBit);
    }
  }
  if (!ids.is_signed && sizeof(Word) < 8) return;
  Word all = 0;
  for (std::size_t at = 0; at < count; ++at) all |= out[at];
  if (!(all >> kTopBit)) return;
  const Word* bad = std::find_if(out, out + count, [](Word id) { return id >> kTopBit; });
  throw out_of_range("ids[" + std::to_string(first + (bad - out)) + "]",
                     ids.is_signed ? std::to_string(static_cast<std::make_signed_t<Word>>(*bad))
                                   : std::to_string(*bad));
}

}  // namespace atom_fast::phrases
