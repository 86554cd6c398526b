#include "sampling/thinking.h"

#include <algorithm>

namespace atom_fast::sampling {
namespace {

// Whether the tag lies just before `end`, and not before `first`.
bool ends_with(const RowView& row, std::size_t first, std::size_t end, Run<Entry> tag) {
  if (first + tag.size > end) return false;
  for (std::size_t back = 1; back <= tag.size; ++back) {
    if (row.history.items[end - back] != tag.items[tag.size - back].key) return false;
  }
  return true;
}

}  // namespace

std::optional<std::size_t> Thought::first_token(const RowView& row) const {
  if (!row.start_tag.size) return row.history.size - row.history.last(row.header.step).size;
  return opened_ ? std::optional(opened_) : std::nullopt;
}

void Thought::cover(const RowView& row) {
  if (!row.end_tag.size) return;
  for (std::optional<std::size_t> first = first_token(row); read_ < row.history.size;) {
    ++read_;
    if (row.start_tag.size && ends_with(row, 0, read_, row.start_tag)) {
      first = opened_ = read_;
      closed_ = 0;
    } else if (!closed_ && first && ends_with(row, *first, read_, row.end_tag)) {
      closed_ = read_;
    }
  }
}

void Thought::cut(std::size_t length) {
  if (length < opened_) *this = {};
  if (length < closed_) closed_ = 0;
  read_ = std::min(read_, length);
}

std::optional<std::int32_t> Thought::closing_token(const RowView& row) const {
  const std::optional<std::size_t> first = first_token(row);
  const std::size_t length = row.history.size, budget = row.header.thinking_budget;
  if (!first || closed_ || length - *first < budget) return std::nullopt;
  std::size_t given = length - *first - budget;
  if (given >= row.end_tag.size) {  // Other tokens were accepted meanwhile.
    given = row.end_tag.size - 1;
    while (given && !ends_with(row, *first, length, {row.end_tag.items, given})) --given;
  }
  return row.end_tag.items[given].key;
}

}  // namespace atom_fast::sampling
