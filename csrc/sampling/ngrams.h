// The distinct n-grams of a history, found by their opening: all their tokens but the last.
//
// Each is kept once, where it first ended, so a history that loops adds nothing. They form a stack,
// and the newest heads its chains in both hash tables, so taking it back is two stores. A hash only
// narrows the search: the tokens are always compared.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "sampling/tally.h"

namespace atom_fast::sampling {

class Ngrams {
 public:
  // Takes in the tokens that it lacks. `n` is at most the history's length; below 2 it is off.
  void cover(const Tokens& history, std::size_t n);

  // Lets go of the tokens from `length` on. Call it while the history still has them.
  void cut(const Tokens& history, std::size_t length);

  bool empty() const { return grams_.empty(); }

  // Visits each token that has followed the history's last n - 1 tokens, once.
  template <typename Visit>
  void for_each_follower(const Tokens& history, const Visit& visit) const {
    const std::int32_t* const opening = history.data() + history.size() - (n_ - 1);
    for (Link link = by_opening_[bucket(next_opening_)]; link != kNone;) {
      const Gram& gram = grams_[link];
      const std::int32_t* const last = history.data() + gram.last;
      if (gram.opening == next_opening_ && std::equal(last - (n_ - 1), last, opening)) visit(*last);
      link = gram.next_by_opening;
    }
  }

 private:
  using Link = std::uint32_t;
  static constexpr Link kNone = ~Link{0};

  struct Gram {
    std::uint32_t last;     // its last token's place in the history
    std::uint32_t opening;  // a hash
    Link next_by_opening, next_by_whole;
  };

  std::size_t bucket(std::uint32_t hash) const { return hash & (by_opening_.size() - 1); }
  std::size_t whole_bucket(std::uint32_t opening, std::int32_t token) const;
  std::size_t find_or_add(const Tokens& history, std::size_t last, std::uint32_t opening);
  void reserve(const Tokens& history, std::size_t grams);
  void link(const Tokens& history, Link gram);

  std::size_t n_ = 0, end_ = 0;
  std::uint32_t next_opening_ = 0;
  std::vector<Gram> grams_;
  std::vector<Link> by_opening_, by_whole_;  // each a power of two long, and no shorter than grams_
};

}  // namespace atom_fast::sampling
