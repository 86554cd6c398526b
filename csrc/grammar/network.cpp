#include "grammar/network.h"

#include <algorithm>

namespace atom_fast::grammar {
namespace {

using Links = std::vector<std::pair<State, State>>;

// The states from which a rule can end, by a search backwards. A call needs both of its parts.
std::vector<bool> can_return(const Blueprint& blueprint, bool may_read) {
  Links backwards;
  std::vector<std::int8_t> missing(blueprint.states, 1);
  for (const auto& [from, to] : blueprint.jumps) backwards.emplace_back(to, from);
  for (const auto& [from, edge] : blueprint.edges) {
    if (may_read) backwards.emplace_back(edge.to, from);
  }
  for (const auto& [from, edge] : blueprint.token_edges) {
    if (may_read) backwards.emplace_back(edge.to, from);
  }
  for (const auto& [from, call] : blueprint.calls) {
    backwards.emplace_back(call.rule, from);
    backwards.emplace_back(call.to, from);
    missing[from] = 2;
  }
  const ByState<State> sources(blueprint.states, backwards);
  std::vector<bool> found(blueprint.states);
  found[kReturn] = true;
  for (std::vector<State> waiting{kReturn}; !waiting.empty();) {
    const State state = waiting.back();
    waiting.pop_back();
    for (State source : sources[state]) {
      if (found[source] || --missing[source]) continue;
      found[source] = true;
      waiting.push_back(source);
    }
  }
  return found;
}

// Numbers the strongly connected components so that no link leads to a lower one (Kosaraju).
std::vector<std::int32_t> component_ranks(std::size_t states, Links links) {
  const ByState<State> targets(states, links);
  std::vector<State> finished;
  std::vector<bool> seen(states);
  std::vector<std::pair<State, const State*>> path;
  for (State root = 0; root < static_cast<State>(states); ++root) {
    if (!seen[root]) path.emplace_back(root, targets[root].first);
    seen[root] = true;
    while (!path.empty()) {
      auto& [state, next] = path.back();
      if (next == targets[state].last) {
        finished.push_back(state);
        path.pop_back();
      } else if (const State target = *next++; !seen[target]) {
        seen[target] = true;
        path.emplace_back(target, targets[target].first);
      }
    }
  }
  for (auto& link : links) std::swap(link.first, link.second);
  const ByState<State> sources(states, links);
  std::vector<std::int32_t> ranks(states, -1);
  std::vector<State> waiting;
  for (std::int32_t rank = 0; !finished.empty(); finished.pop_back(), ++rank) {
    for (waiting.push_back(finished.back()); !waiting.empty();) {
      const State state = waiting.back();
      waiting.pop_back();
      if (ranks[state] >= 0) continue;
      ranks[state] = rank;
      waiting.insert(waiting.end(), sources[state].first, sources[state].last);
    }
  }
  return ranks;
}

template <typename T, typename Test>
void erase_where(std::vector<T>& items, Test test) {
  items.erase(std::remove_if(items.begin(), items.end(), test), items.end());
}

}  // namespace

Network::Network(Blueprint blueprint) : start(blueprint.start), calls(blueprint.states) {
  const std::vector<bool> is_alive = can_return(blueprint, true);
  is_empty = !is_alive[start];
  is_nullable = can_return(blueprint, false);
  erase_where(blueprint.edges, [&](const auto& edge) { return !is_alive[edge.second.to]; });
  erase_where(blueprint.jumps, [&](const auto& jump) { return !is_alive[jump.second]; });
  erase_where(blueprint.token_edges, [&](const auto& edge) { return !is_alive[edge.second.to]; });
  jumps = {blueprint.states, blueprint.jumps};
  token_edges = {blueprint.states, blueprint.token_edges};
  for (const auto& [from, edge] : blueprint.token_edges) {
    named_ids = std::max(named_ids, std::size_t{edge.token} + 1);
  }

  Links before_any_byte = std::move(blueprint.jumps);
  for (const auto& [from, call] : blueprint.calls) {
    if (!is_alive[from]) continue;
    calls[from] = call;
    before_any_byte.emplace_back(from, call.rule);
    if (is_nullable[call.rule]) before_any_byte.emplace_back(from, call.to);
  }
  rank = component_ranks(blueprint.states, std::move(before_any_byte));

  std::array<bool, 257> starts_class{true};
  for (const auto& [from, edge] : blueprint.edges) {
    starts_class[edge.first] = starts_class[edge.last + 1] = true;
  }
  classes = 0;
  for (int byte = 0; byte < 256; ++byte) class_of[byte] = (classes += starts_class[byte]) - 1;
  for (auto& [from, edge] : blueprint.edges) {
    edge = {class_of[edge.first], class_of[edge.last], edge.to};
  }
  edges = {blueprint.states, blueprint.edges};
}

}  // namespace atom_fast::grammar
