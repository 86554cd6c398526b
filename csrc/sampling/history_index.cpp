#include "sampling/history_index.h"

#include <algorithm>
#include <new>
#include <utility>

namespace atom_fast::sampling {
namespace {

constexpr std::size_t kWorthAnIndex = 256;  // tokens that a stage looks at

// How many of the last tokens each part of the index covers, and the n-grams' length.
struct Reach {
  explicit Reach(const RowView& row) {
    const Header& header = row.header;
    const auto if_long = [](std::size_t size) { return size < kWorthAnIndex ? 0 : size; };
    if (if_long(row.penalized().size)) {
      counted = row.counted().size;
      if (header.sees_new_only && header.repetition_penalty != 1) seen = row.penalized().size;
    }
    banned = if_long(row.banned().size);
    const std::uint64_t n = header.no_repeat_ngram;
    if (n > 1 && n <= if_long(row.history.size)) ngram = n;
  }

  bool any() const { return counted || seen || banned || ngram; }

  std::size_t counted = 0, seen = 0, banned = 0, ngram = 0;
};

}  // namespace

void HistoryIndex::catch_up(const RowView& row, std::size_t unchanged, Workspace& workspace) {
  const std::size_t kept = std::min({unchanged, tokens.size(), row.history.size});
  for (Tally* tally : {&counted, &seen, &banned}) tally->cut(tokens, kept);
  ngrams.cut(tokens, kept);
  thought.cut(kept);

  tokens.resize(row.history.size);
  for (std::size_t at = kept; at < tokens.size(); ++at) {
    // Another thread may be writing the table, so the token is read just once.
    const std::int32_t token = __atomic_load_n(row.history.items + at, __ATOMIC_RELAXED);
    tokens[at] = row.has_token(token) ? token : 0;
  }
  const Reach reach(row);
  counted.cover(tokens, reach.counted, row.vocab_size, workspace);
  seen.cover(tokens, reach.seen, row.vocab_size, workspace);
  banned.cover(tokens, reach.banned, row.vocab_size, workspace);
  ngrams.cover(tokens, reach.ngram);
  thought.cover(row);
}

IndexLease::IndexLease(const RowView& row, Workspace& workspace) {
  if (!row.index || row.history.size < kWorthAnIndex) return;
  if (!(Reach(row).any() || row.end_tag.size) || !row.index->claim()) return;
  slot_ = row.index;
  if (!std::exchange(slot_->stepped, true)) return;
  try {
    if (!slot_->index) slot_->index = std::make_unique<HistoryIndex>();
    slot_->index->catch_up(row, slot_->unchanged.exchange(row.history.size), workspace);
  } catch (const std::bad_alloc&) {
    slot_->index.reset();
  }
}

std::size_t work_of_history(const RowView& row) {
  const std::size_t length = row.history.size;
  const std::size_t unread = length - std::min(length, row.index ? row.index->unchanged.load() : 0);
  // The second is a guess at the distinct tokens.
  const std::size_t penalized = std::min(row.penalized().size, unread + row.vocab_size / 16);
  const std::size_t searched = row.header.no_repeat_ngram ? unread : 0;
  return 32 * penalized + 4 * searched + row.history.last(row.header.dry_window).size;
}

}  // namespace atom_fast::sampling
