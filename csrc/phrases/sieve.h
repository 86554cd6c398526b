// Finds where a phrase may end, by a hash of its last two ids. A step of the automaton costs
// mispredicted branches; this has none, and in text it rules out nearly every position.
#pragma once

#include <algorithm>

#include "phrases/automaton.h"

namespace atom_fast::phrases {

class Sieve {
 public:
  // About one position in 256 passes by chance, until the table reaches 64 KiB.
  explicit Sieve(const Phrases& phrases)
      : shift_(16 - std::min(16, bits_for(256 * (phrases.size() + 1)))), marks_(65536 >> shift_) {
    for (std::size_t phrase = 0; phrase < phrases.size(); ++phrase) {
      const bool is_single = phrases.length(phrase) == 1;
      const Id before = is_single ? 0 : phrases.from_end(phrase, 1);
      marks_[hash(before, phrases.from_end(phrase, 0)) >> shift_] = 1;
      has_singles_ |= is_single;
    }
  }

  // Writes those positions in rising order and returns their number. `ids[-1]` is read, and may
  // hold anything. `ends` has room for `count`.
  template <typename Word>
  std::size_t sift(const Word* ids, std::size_t count, std::uint32_t* ends) const {
    return has_singles_ ? sift<true>(ids, count, ends) : sift<false>(ids, count, ends);
  }

 private:
  // In 16 bits, which every vector unit can multiply.
  static std::uint16_t hash(std::uint16_t before, std::uint16_t last) {
    return before * 0x6A4Du + last * 0x9E37u;
  }

  template <bool kSingles, typename Word>
  std::size_t sift(const Word* ids, std::size_t count, std::uint32_t* ends) const {
    constexpr std::size_t kRun = 256;
    const std::uint8_t* marks = marks_.data();
    const int shift = shift_ & 15;  // The mask tells the compiler that 16-bit lanes will do.
    std::size_t found = 0;
    for (std::size_t first = 0; first < count; first += kRun) {
      const std::size_t size = std::min(kRun, count - first);
      const Word *last = ids + first, *before = last - 1;
      // Hashes have a loop of their own, which the compiler vectorises.
      std::uint16_t pairs[kRun], singles[kRun];
      for (std::size_t at = 0; at < size; ++at) {
        pairs[at] = hash(before[at], last[at]) >> shift;
        if constexpr (kSingles) singles[at] = hash(0, last[at]) >> shift;
      }
#pragma GCC unroll 8
      for (std::size_t at = 0; at < size; ++at) {
        ends[found] = first + at;
        found += marks[pairs[at]] | (kSingles ? marks[singles[at]] : 0);
      }
    }
    return found;
  }

  int shift_;
  std::vector<std::uint8_t> marks_;
  bool has_singles_ = false;
};

}  // namespace atom_fast::phrases
