// A vocabulary, arranged for sweeps. It does not depend on any grammar.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace atom_fast::grammar {

using Mask = std::vector<std::uint32_t>;

inline void allow(std::uint32_t* mask, std::uint32_t token) {
  mask[token / 32] |= 1u << token % 32;
}

inline void forbid(std::uint32_t* mask, std::uint32_t token) {
  mask[token / 32] &= ~(1u << token % 32);
}

inline bool is_allowed(const std::uint32_t* mask, std::uint32_t token) {
  return mask[token / 32] >> token % 32 & 1;
}

// Nodes in depth-first order, so a sweep reads them front to back.
struct Trie {
  struct Node {
    std::uint32_t end;    // The node after all those under this one.
    std::uint32_t token;  // That ends here, or else the spare id.
    std::uint16_t depth;  // 0 for a token's first byte.
    std::uint8_t byte;
  };

  std::vector<Node> nodes;
  Mask mask;  // Of all its tokens.
};

struct TokenTable {
  // A trie for the plain tokens of up to each of these counts of characters, and one for the rest.
  static constexpr std::array<int, 2> kPlainLengths{8, 24};
  static constexpr std::size_t kLongestToken = 65'535;

  // `named_ids` are tokens even if they have no text.
  TokenTable(std::vector<std::optional<std::string>> texts, std::vector<std::uint32_t> eos_ids,
             const std::vector<std::uint32_t>& named_ids);

  std::size_t words() const { return (texts.size() + 31) / 32; }

  std::vector<std::optional<std::string>> texts;
  std::vector<std::uint32_t> eos_ids, empty_tokens;
  Mask negatable;  // What a negated edge may read: the ids with a text or a name, but no EOS.
  // A token that is in no trie, and the one there with the same bytes.
  std::vector<std::pair<std::uint32_t, std::uint32_t>> twins;
  std::array<Trie, kPlainLengths.size() + 1> tries;
  std::size_t longest = 0;
};

}  // namespace atom_fast::grammar
