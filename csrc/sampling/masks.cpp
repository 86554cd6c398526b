#include "sampling/masks.h"

#include <algorithm>
#include <cstring>

namespace atom_fast::sampling {
namespace {

void ban(const RowView& row, std::int32_t token, Workspace& workspace) {
  if (row.has_token(token)) workspace.plain[token / kWord] &= ~(1u << token % kWord);
}

// Bans whatever has followed the history's last n - 1 tokens before. The search is Knuth, Morris
// and Pratt's, so a history that loops costs its length and not n times that.
void ban_repeated_ngrams(const RowView& row, std::size_t n, Workspace& workspace) {
  auto &opening = workspace.opening, &borders = workspace.borders;
  opening.assign(row.history.end() - (n - 1), row.history.end());
  // borders[m]: how much of the opening still matches once a match of m tokens cannot go on.
  borders.assign(n, 0);
  const auto extend = [&](std::size_t matched, std::int32_t token) {
    while (matched && opening[matched] != token) matched = borders[matched];
    return matched + (opening[matched] == token);
  };
  for (std::size_t m = 2; m < n; ++m) borders[m] = extend(borders[m - 1], opening[m - 1]);

  const std::int32_t* const newest = row.history.end() - 1;
  std::size_t matched = 0;
  for (const std::int32_t* at = row.history.begin(); at < newest; ++at) {
    if (!matched && (at = std::find(at, newest, opening[0])) == newest) break;
    matched = extend(matched, *at);
    if (matched == n - 1) {
      ban(row, at[1], workspace);
      matched = borders[matched];
    }
  }
}

void ban_bad_words(const RowView& row, Workspace& workspace) {
  for (std::size_t index = 0; index < row.bad_words.size; ++index) {
    const Entry* const last = row.bad_words.items + index;
    // On a token that ends no word this wraps round, and is too long.
    const std::size_t opening = std::size_t(last->value) - 1;
    if (opening > std::min(index, row.worded().size)) continue;
    const auto same = [](const Entry& entry, std::int32_t token) { return entry.key == token; };
    if (std::equal(last - opening, last, row.history.end() - opening, same)) {
      ban(row, last->key, workspace);
    }
  }
}

}  // namespace

void mark_unmasked(const RowView& row, const Bitmask& bitmask, std::uint32_t* allowed) {
  const std::size_t words = words_for(row.vocab_size);
  const std::size_t given = bitmask ? std::min(bitmask->size, words) : words;
  if (!bitmask) {
    std::fill_n(allowed, words, ~0u);
  } else if (given) {
    std::memcpy(allowed, bitmask->items, given * sizeof *allowed);
  }
  std::fill(allowed + given, allowed + words, 0u);
  if (row.header.has_permitted) {
    for (std::size_t word = 0; word < given; ++word) allowed[word] &= row.permitted[word];
  }
  allowed[words - 1] &= ~0u >> (words * kWord - row.vocab_size);
}

void mark_allowed(const RowView& row, const HistoryIndex* index, const Bitmask& bitmask,
                  Workspace& workspace) {
  const Header& header = row.header;
  mark_unmasked(row, bitmask, workspace.plain.data());
  if (index && !index->banned.empty()) {
    std::uint32_t* const plain = workspace.plain.data();
    const std::uint32_t* const banned = index->banned.bits();
    for (std::size_t word = 0; word < words_for(row.vocab_size); ++word)
      plain[word] &= ~banned[word];
  } else {
    for (std::int32_t token : row.banned()) ban(row, token, workspace);
  }
  if (index && !index->ngrams.empty()) {
    index->ngrams.for_each_follower(index->tokens,
                                    [&](std::int32_t token) { ban(row, token, workspace); });
  } else if (const std::uint64_t n = header.no_repeat_ngram; n > 1 && n <= row.history.size) {
    ban_repeated_ngrams(row, n, workspace);
  }
  ban_bad_words(row, workspace);
  if (header.step < header.min_tokens) {
    for (const Entry& stop : row.stops) ban(row, stop.key, workspace);
  }
}

}  // namespace atom_fast::sampling
