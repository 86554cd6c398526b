// A grammar as a network of states: byte edges, token edges, jumps that read nothing, and calls.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace atom_fast::grammar {

// A rule is known by its first state.
using State = std::int32_t;
inline constexpr State kReturn = 0;

template <typename T>
struct Run {
  const T* first;
  const T* last;
  const T* begin() const { return first; }
  const T* end() const { return last; }
  bool empty() const { return first == last; }
  std::size_t size() const { return last - first; }
};

// For each state, a list.
template <typename T>
class ByState {
 public:
  ByState() = default;
  ByState(std::size_t states, const std::vector<std::pair<State, T>>& pairs)
      : starts_(states + 2), items_(pairs.size()) {
    for (const auto& pair : pairs) ++starts_[pair.first + 2];
    for (std::size_t index = 2; index < starts_.size(); ++index)
      starts_[index] += starts_[index - 1];
    for (const auto& pair : pairs) items_[starts_[pair.first + 1]++] = pair.second;
  }

  Run<T> operator[](State state) const {
    return {items_.data() + starts_[state], items_.data() + starts_[state + 1]};
  }

 private:
  std::vector<std::uint32_t> starts_;
  std::vector<T> items_;
};

struct Edge {
  std::uint8_t first, last;  // Bytes as given, and byte classes in a Network.
  State to;
};

// Reads one whole token by its id: this one, or any other.
struct TokenEdge {
  std::uint32_t token;
  bool is_negated;
  State to;
};

struct Call {
  State rule = kReturn;  // kReturn if the state makes no call.
  State to = kReturn;
};

struct Blueprint {
  std::size_t states;
  State start;
  std::vector<std::pair<State, Edge>> edges;
  std::vector<std::pair<State, State>> jumps;
  std::vector<std::pair<State, Call>> calls;  // A state has one call, or links of one other kind.
  std::vector<std::pair<State, TokenEdge>> token_edges;
};

// Holds only what leads on to the end of its rule, so any place that is reached can be completed.
struct Network {
  explicit Network(Blueprint blueprint);

  State start;
  bool is_empty;
  ByState<Edge> edges;
  ByState<TokenEdge> token_edges;
  std::size_t named_ids = 0;  // One past the highest id in a token edge, and 0 if there is none.
  ByState<State> jumps;
  std::vector<Call> calls;
  std::vector<bool> is_nullable;
  // If a rule can call another before it reads anything, its rank is no higher. Ranks are equal
  // only for rules that are left-recursive through each other.
  std::vector<std::int32_t> rank;
  // Bytes that no edge tells apart share a class.
  std::array<std::uint8_t, 256> class_of;
  std::size_t classes;
};

}  // namespace atom_fast::grammar
