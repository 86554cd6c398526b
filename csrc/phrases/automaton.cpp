#include "phrases/automaton.h"

#include <numeric>

namespace atom_fast::phrases {

Automaton::Automaton(const Phrases& phrases)
    : shift_(64 - bits_for(4 * phrases.ids.size() + 2)),
      edges_(std::size_t{1} << (64 - shift_)),
      fallbacks_{kRoot},
      longest_{kNoPhrase},
      wholes_(phrases.size(), kRoot) {
  // All phrases grow by one id a round, so whatever a new state falls back on is already complete.
  std::vector<std::uint32_t> growing(phrases.size());
  std::iota(growing.begin(), growing.end(), 0);
  for (std::size_t depth = 0; !growing.empty(); ++depth) {
    std::size_t kept = 0;
    for (const std::uint32_t phrase : growing) {
      const State state = extend(wholes_[phrase], phrases.from_end(phrase, depth));
      wholes_[phrase] = state;
      if (phrases.length(phrase) > depth + 1) {
        growing[kept++] = phrase;
      } else if (longest_[state] == longest_[fallbacks_[state]]) {  // Else it repeats a phrase.
        longest_[state] = phrase;
      }
    }
    growing.resize(kept);
  }
}

Automaton::State Automaton::extend(State from, Id id) {
  Edge& edge = edges_[slot(from, id)];
  if (edge.to == kRoot) {
    const State fallback = from == kRoot ? kRoot : step(fallbacks_[from], id);
    edge = {id, from, static_cast<State>(states())};
    fallbacks_.push_back(fallback);
    longest_.push_back(longest_[fallback]);
  }
  return edge.to;
}

// Nested phrases are settled once here. Following fallbacks at each position would not be linear.
std::vector<std::int64_t> Automaton::occurrences(std::vector<std::int64_t> visits) const {
  for (std::size_t state = states() - 1; state != kRoot; --state) {
    visits[fallbacks_[state]] += visits[state];
  }
  std::vector<std::int64_t> counts;
  counts.reserve(wholes_.size());
  for (const State whole : wholes_) counts.push_back(visits[whole]);
  return counts;
}

}  // namespace atom_fast::phrases
