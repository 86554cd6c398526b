#include "grammar/sweep.h"

#include "grammar/plain_text.h"

namespace atom_fast::grammar {
namespace {

// Past this many places, proving that plain text is allowed may cost more than sweeping it.
constexpr std::size_t kMostPlaces = 512;

struct Step {
  std::uint8_t byte;
  Spelling after;
};

// The bytes with which plain text can go on.
Run<Step> steps_from(Spelling spelling) {
  static const ByState<Step> steps = [] {
    std::vector<std::pair<State, Step>> all;
    for (int before = kBetween; before < kNotPlain; ++before) {
      for (int byte = 0; byte < 256; ++byte) {
        const Spelling after = spell(Spelling(before), byte);
        if (after != kNotPlain) all.push_back({before, {std::uint8_t(byte), after}});
      }
    }
    return ByState<Step>(kNotPlain, all);
  }();
  return steps[spelling];
}

// A number of characters such that `row` allows every plain text of that many. It searches breadth
// first by character, so a place seen before was seen with at least as many characters to go.
int plain_characters_allowed(Row row, Automaton& automaton) {
  const int enough = TokenTable::kPlainLengths.back();
  std::vector<std::pair<Row, Spelling>> seen{{row, kBetween}}, current = seen, following;
  for (int characters = 0; characters < enough && !current.empty(); ++characters) {
    for (std::size_t index = 0; index < current.size(); ++index) {
      const auto [from, spelling] = current[index];
      const Run<Step> steps = steps_from(spelling);
      // Refusals are known already, and most rows have one. So look before building anything.
      for (const Step& step : steps) {
        if (!automaton.allows(from, step.byte)) return characters;
      }
      std::pair<Row, Spelling> last{kDead, kNotPlain};
      for (const auto [byte, after] : steps) {
        const std::pair place{automaton.next(from, byte), after};
        if (place == last || std::find(seen.rbegin(), seen.rend(), last = place) != seen.rend())
          continue;
        if (seen.size() == kMostPlaces) return characters;
        seen.push_back(place);
        (after == kBetween ? following : current).push_back(place);
      }
    }
    current.swap(following);
    following.clear();
  }
  return enough;
}

// `path` has the row before each byte of the current token. Not inlined, so that its loop has the
// registers to itself.
[[gnu::noinline]] void sweep(const Trie& trie, Automaton& automaton, Row* path,
                             std::uint32_t* mask) {
  const Trie::Node* const nodes = trie.nodes.data();
  for (std::size_t index = 0, count = trie.nodes.size(); index < count;) {
    const Trie::Node node = nodes[index];
    const Row row = automaton.next(path[node.depth], node.byte);
    if (row == kDead) {
      index = node.end;
      continue;
    }
    path[node.depth + 1] = row;
    allow(mask, node.token);
    ++index;
  }
}

Mask allowed_by_bytes(Row row, Automaton& automaton, const TokenTable& table) {
  Mask mask(table.words() + 1);  // With room for the spare id.
  std::vector<Row> path(table.longest + 1, row);
  const int plain = plain_characters_allowed(row, automaton);
  for (std::size_t index = 0; index < table.tries.size(); ++index) {
    const Trie& trie = table.tries[index];
    if (index < table.kPlainLengths.size() && table.kPlainLengths[index] <= plain) {
      for (std::size_t word = 0; word < trie.mask.size(); ++word) mask[word] |= trie.mask[word];
    } else {
      sweep(trie, automaton, path.data(), mask.data());
    }
  }
  mask.pop_back();
  for (const auto& [token, twin] : table.twins) {
    if (is_allowed(mask.data(), twin)) allow(mask.data(), token);
  }
  for (std::uint32_t token : table.empty_tokens) allow(mask.data(), token);
  return mask;
}

// A negation takes every text token but one, so only that one's bytes need reading.
Mask allowed_beside(std::uint32_t token, Row row, Automaton& automaton, const TokenTable& table) {
  Mask mask = table.negatable;
  if (after_bytes(row, table.texts[token], automaton) == kDead) forbid(mask.data(), token);
  return mask;
}

}  // namespace

Mask mask_of(Row row, Automaton& automaton, const TokenTable& table) {
  const std::vector<TokenEdge> edges = automaton.token_edges(row);
  const auto negation =
      std::find_if(edges.begin(), edges.end(), [](TokenEdge edge) { return edge.is_negated; });
  Mask mask = negation == edges.end() ? allowed_by_bytes(row, automaton, table)
                                      : allowed_beside(negation->token, row, automaton, table);
  for (const TokenEdge& edge : edges) {
    if (!edge.is_negated) {
      allow(mask.data(), edge.token);
    } else if (edge.token != negation->token &&
               is_allowed(table.negatable.data(), negation->token)) {
      allow(mask.data(), negation->token);
    }
  }
  if (automaton.is_sentence(row)) {
    for (std::uint32_t token : table.eos_ids) allow(mask.data(), token);
  }
  return std::any_of(mask.begin(), mask.end(), [](std::uint32_t word) { return word; }) ? mask
                                                                                        : Mask{};
}

}  // namespace atom_fast::grammar
