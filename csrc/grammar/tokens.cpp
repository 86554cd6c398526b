#include "grammar/tokens.h"

#include <algorithm>
#include <stdexcept>
#include <string_view>

#include "grammar/plain_text.h"

namespace atom_fast::grammar {
namespace {

using Entry = std::pair<std::string_view, std::uint32_t>;

std::size_t trie_for(std::string_view text) {
  const auto& lengths = TokenTable::kPlainLengths;
  Spelling spelling = kBetween;
  int characters = 0;
  for (char byte : text) {
    characters += spelling == kBetween;
    spelling = spell(spelling, byte);
  }
  if (spelling == kNotPlain) return lengths.size();
  return std::lower_bound(lengths.begin(), lengths.end(), characters) - lengths.begin();
}

void fill(Trie& trie, std::vector<Entry>& entries, TokenTable& table) {
  // A bit just past the mask, so that a sweep can set one for every node without a branch.
  const std::uint32_t spare = 32 * table.words();
  std::sort(entries.begin(), entries.end());
  trie.mask.resize(table.words());
  std::vector<std::uint32_t> path;
  const auto climb_to = [&](std::size_t depth) {
    for (; path.size() > depth; path.pop_back()) trie.nodes[path.back()].end = trie.nodes.size();
  };
  std::string_view before;
  for (const auto& [text, token] : entries) {
    if (text == before) {
      table.twins.emplace_back(token, trie.nodes.back().token);
      continue;
    }
    climb_to(std::mismatch(text.begin(), text.end(), before.begin(), before.end()).first -
             text.begin());
    for (std::size_t depth = path.size(); depth < text.size(); ++depth) {
      path.push_back(trie.nodes.size());
      trie.nodes.push_back({0, spare, std::uint16_t(depth), std::uint8_t(text[depth])});
    }
    trie.nodes.back().token = token;
    allow(trie.mask.data(), token);
    before = text;
  }
  climb_to(0);
}

}  // namespace

TokenTable::TokenTable(std::vector<std::optional<std::string>> given,
                       std::vector<std::uint32_t> eos, const std::vector<std::uint32_t>& named_ids)
    : texts(std::move(given)), eos_ids(std::move(eos)), negatable(words()) {
  for (std::uint32_t token : named_ids) {
    if (token >= texts.size()) throw std::invalid_argument("a named id is outside the vocabulary");
    allow(negatable.data(), token);
  }
  for (std::uint32_t token : eos_ids) {
    if (token >= texts.size()) throw std::invalid_argument("an EOS id is outside the vocabulary");
    texts[token].reset();
    forbid(negatable.data(), token);
  }
  std::array<std::vector<Entry>, kPlainLengths.size() + 1> entries;
  for (std::uint32_t token = 0; token < texts.size(); ++token) {
    if (!texts[token]) continue;
    allow(negatable.data(), token);
    const std::string_view text = *texts[token];
    if (text.size() > kLongestToken) throw std::invalid_argument("a token is too long");
    longest = std::max(longest, text.size());
    if (text.empty()) {
      empty_tokens.push_back(token);
    } else {
      entries[trie_for(text)].emplace_back(text, token);
    }
  }
  for (std::size_t index = 0; index < tries.size(); ++index)
    fill(tries[index], entries[index], *this);
}

}  // namespace atom_fast::grammar
