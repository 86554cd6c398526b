// Aho-Corasick over phrases read backwards. Fed ids from right to left, it knows at each position
// every phrase that starts there. Fed forwards it would know those that end there, and finding the
// longest from a start would mean reading again after each near miss, such as a^n b in a run of a.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace atom_fast::phrases {

using Id = std::uint64_t;

// Phrases end to end. None is empty, and together they have at most kMostIds ids.
struct Phrases {
  static constexpr std::size_t kMostIds = (std::size_t{1} << 31) - 1;

  std::vector<Id> ids;
  std::vector<std::size_t> bounds{0};

  std::size_t size() const { return bounds.size() - 1; }
  std::size_t length(std::size_t phrase) const { return bounds[phrase + 1] - bounds[phrase]; }
  Id from_end(std::size_t phrase, std::size_t back) const {
    return ids[bounds[phrase + 1] - 1 - back];
  }
};

class Automaton {
 public:
  // A state stands for the tail of some phrase. Shorter tails have lower numbers.
  using State = std::uint32_t;
  static constexpr State kRoot = 0;
  static constexpr std::uint32_t kNoPhrase = UINT32_MAX;

  explicit Automaton(const Phrases& phrases);

  // A step lengthens the tail by one id at most and each fallback shortens it, so n steps take at
  // most 2n look-ups.
  State step(State state, Id id) const {
    for (;; state = fallbacks_[state]) {
      const State next = edges_[slot(state, id)].to;
      if (next != kRoot || state == kRoot) return next;
    }
  }

  std::size_t states() const { return fallbacks_.size(); }

  // The longest phrase that the state's tail starts with, or kNoPhrase.
  std::uint32_t longest(State state) const { return longest_[state]; }

  // Each phrase's occurrences, from the number of times that each state was reached.
  std::vector<std::int64_t> occurrences(std::vector<std::int64_t> visits) const;

 private:
  struct Edge {
    Id id = 0;
    State from = kRoot, to = kRoot;  // No edge leads to the root, so that marks a free slot.
  };

  // Where the edge is, or where it would go.
  std::size_t slot(State from, Id id) const {
    const std::uint64_t mixed = id * 0x9E3779B97F4A7C15 + from;
    std::size_t at = (mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93 >> shift_;
    while (edges_[at].to != kRoot && (edges_[at].id != id || edges_[at].from != from)) {
      at = (at + 1) & (edges_.size() - 1);
    }
    return at;
  }

  State extend(State from, Id id);

  int shift_;
  std::vector<Edge> edges_;
  std::vector<State> fallbacks_;  // For each state, the longest other tail that it starts with.
  std::vector<std::uint32_t> longest_;
  std::vector<State> wholes_;  // For each phrase, the state of all of it.
};

// The least b with 2^b >= count.
inline int bits_for(std::size_t count) {
  int bits = 0;
  while ((std::size_t{1} << bits) < count) ++bits;
  return bits;
}

}  // namespace atom_fast::phrases
