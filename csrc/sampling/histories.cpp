#include "sampling/histories.h"

#include <algorithm>
#include <unordered_map>

namespace atom_fast::sampling {
namespace {

// A row that gains or loses more tokens than this is better off with its source's index.
constexpr std::size_t kFewTokens = 64;

void lower(std::atomic<std::size_t>& mark, std::size_t value) {
  std::size_t found = mark.load();
  while (value < found && !mark.compare_exchange_weak(found, value)) continue;
}

}  // namespace

// What a row takes from its source, set aside since the source may be overwritten first.
struct Histories::Move {
  std::size_t target, source;
  std::size_t kept_tokens, kept_stretches;
  std::vector<std::int32_t> tokens;
  std::vector<Stretch> stretches;
  bool is_far;
};

void Histories::cut(std::size_t row, std::size_t length) {
  lower(rows_[row].slot.unchanged, length);
  lower(rows_[row].traced, length);
}

void Histories::forget(std::size_t row) {
  cut(row, 0);
  rows_[row].lineage = std::vector<Stretch>();
  if (IndexSlot& slot = index(row); slot.claim()) {
    slot.index.reset();
    slot.stepped = false;
    slot.release();
  }
}

// Brings the lineage up to date: its last stretch then ends at `length`.
void Histories::trace(Row& row, std::size_t length) {
  auto& lineage = row.lineage;
  const std::size_t traced = std::min(row.traced.exchange(length), length);
  while (lineage.size() > 1 && lineage.end()[-2].end >= traced) lineage.pop_back();
  if (!lineage.empty()) lineage.back().end = std::min(lineage.back().end, traced);
  if (lineage.empty() || lineage.back().end < length) lineage.push_back({next_id_++, length});
}

void Histories::reorder(const std::vector<std::size_t>& sources, const Header* headers,
                        std::int32_t* history, std::size_t columns) {
  const auto length_of = [&](std::size_t row) -> std::size_t {
    return std::clamp<std::int64_t>(headers[row].length, 0, columns - 1);
  };
  std::vector<Move> moves;
  for (std::size_t target = 0; target < rows(); ++target) {
    const std::size_t source = sources[target];
    if (source == target) continue;
    const std::size_t old_length = length_of(target), length = length_of(source);
    trace(rows_[target], old_length);
    trace(rows_[source], length);
    auto &ours = rows_[target].lineage, &theirs = rows_[source].lineage;
    std::size_t shared = std::min(ours.size(), theirs.size());
    while (shared && ours[shared - 1].id != theirs[shared - 1].id) --shared;
    // The last shared stretch is taken anew, since the two rows may have different amounts of it.
    const std::size_t stretches = shared ? shared - 1 : 0;
    const std::size_t kept = shared ? std::min(ours[stretches].end, theirs[stretches].end) : 0;
    const std::int32_t* const tokens = history + source * columns;
    moves.push_back({target, source, kept, stretches,
                     std::vector<std::int32_t>(tokens + kept, tokens + length),
                     std::vector<Stretch>(theirs.begin() + stretches, theirs.end()),
                     std::max(old_length, length) - kept > kFewTokens});
    if (ours.capacity() < theirs.size()) ours.reserve(2 * theirs.size());
  }
  pass_on_indexes(moves);

  // Nothing below allocates, so the table changes wholly or not at all.
  for (const Move& move : moves) {
    Row& row = rows_[move.target];
    std::copy(move.tokens.begin(), move.tokens.end(),
              history + move.target * columns + move.kept_tokens);
    row.lineage.resize(move.kept_stretches);
    row.lineage.insert(row.lineage.end(), move.stretches.begin(), move.stretches.end());
    row.traced = move.kept_tokens + move.tokens.size();
  }
}

// A row keeps its own index, which is right as far as the shared prefix goes. Among the rows that
// change by much, each index follows its history to the first row that takes it.
void Histories::pass_on_indexes(const std::vector<Move>& moves) {
  struct Spare {
    std::unique_ptr<HistoryIndex> index;
    std::size_t unchanged = 0;
    bool is_claimed = false;
  };
  std::unordered_map<std::size_t, Spare> spares;
  for (const Move& move : moves) {
    if (move.is_far) spares[move.target];
  }
  for (auto& [row, spare] : spares) {
    IndexSlot& slot = index(row);
    if (slot.claim()) spare = {std::move(slot.index), slot.unchanged, true};
  }
  const auto claimed = [&](std::size_t row) {
    const auto found = spares.find(row);
    return found != spares.end() && found->second.is_claimed ? &found->second : nullptr;
  };
  for (const Move& move : moves) {
    IndexSlot& slot = index(move.target);
    Spare* const spare = claimed(move.target) ? claimed(move.source) : nullptr;
    if (spare && spare->index) {
      slot.index = std::move(spare->index);
      slot.unchanged = spare->unchanged;
      slot.stepped = true;
    } else {
      lower(slot.unchanged, move.kept_tokens);
    }
  }
  for (auto& [row, spare] : spares) {
    if (!spare.is_claimed) continue;
    IndexSlot& slot = index(row);
    if (!slot.index) slot.index = std::move(spare.index);
    if (!slot.index) slot.unchanged = 0;
    slot.release();
  }
}

}  // namespace atom_fast::sampling
