#include "sampling/tally.h"

#include <algorithm>

namespace atom_fast::sampling {
namespace {

// A change takes a search, and may shift the lists.
bool is_quicker_to_recount(std::size_t changes, std::size_t size) {
  return changes > 32 + size / 64;
}

}  // namespace

void Tally::cover(const Tokens& history, std::size_t size, std::size_t vocab_size,
                  Workspace& workspace) {
  const std::size_t end = history.size(), first = end - size;
  if (!size) {
    if (!bits_.empty()) *this = {};
    return;
  }
  const std::size_t changes = std::max(first, first_) - std::min(first, first_) + (end - end_);
  if (empty() || is_quicker_to_recount(changes, size)) {
    first_ = first, end_ = end;
    return recount(history, vocab_size, workspace);
  }
  while (end_ < end) add(history[end_++]);
  while (first_ > first) add(history[--first_]);
  while (first_ < first) remove(history[first_++]);
}

void Tally::cut(const Tokens& history, std::size_t length) {
  if (length >= end_) return;
  if (length <= first_ || is_quicker_to_recount(end_ - length, length - first_)) {
    *this = {};
    return;
  }
  while (end_ > length) remove(history[--end_]);
}

std::int32_t Tally::count_of(std::int32_t token) const {
  return !empty() && has(token) ? counts_[place_of(token)] : 0;
}

std::size_t Tally::place_of(std::int32_t token) const {
  return std::lower_bound(tokens_.begin(), tokens_.end(), token) - tokens_.begin();
}

void Tally::add(std::int32_t token) {
  const std::size_t place = place_of(token);
  if (!has(token)) {
    tokens_.insert(tokens_.begin() + place, token);
    counts_.insert(counts_.begin() + place, 0);
    bits_[token / kWord] ^= 1u << token % kWord;
  }
  ++counts_[place];
}

void Tally::remove(std::int32_t token) {
  const std::size_t place = place_of(token);
  if (--counts_[place]) return;
  tokens_.erase(tokens_.begin() + place);
  counts_.erase(counts_.begin() + place);
  bits_[token / kWord] ^= 1u << token % kWord;
}

void Tally::recount(const Tokens& history, std::size_t vocab_size, Workspace& workspace) {
  bits_.assign(words_for(vocab_size), 0);
  Adjustment* const by_token = workspace.adjustments.data();
  for (std::size_t at = first_; at < end_; ++at) {
    const std::uint32_t token = history[at];
    by_token[token].count = (by_token[token].count & -std::int32_t(has(token))) + 1;
    bits_[token / kWord] |= 1u << token % kWord;
  }
  tokens_.clear();
  counts_.clear();
  for (std::size_t word = 0; word < bits_.size(); ++word) {
    for (std::uint32_t left = bits_[word]; left; left &= left - 1) {
      tokens_.push_back(word * kWord + __builtin_ctz(left));
      counts_.push_back(by_token[tokens_.back()].count);
    }
  }
}

}  // namespace atom_fast::sampling
