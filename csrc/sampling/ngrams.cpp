#include "sampling/ngrams.h"

#include <utility>

namespace atom_fast::sampling {
namespace {

constexpr std::uint64_t kBase = 0x9E3779B97F4A7C15;

std::uint32_t scramble(std::uint64_t value) { return (value ^ value >> 32) * kBase >> 32; }

}  // namespace

void Ngrams::cover(const Tokens& history, std::size_t n) {
  if (n != n_) {
    *this = {};
    n_ = n;
  }
  if (n < 2) return;
  reserve(history, grams_.size() + history.size() - end_);

  // The opening's tokens as the digits of a number, which rolls on by a token in constant time.
  std::size_t last = std::max(end_, n - 1);
  std::uint64_t digits = 0, oldest_weight = 1;
  for (std::size_t at = last - (n - 1); at < last; ++at) {
    digits = digits * kBase + history[at];
    oldest_weight *= kBase;
  }
  // Where the previous n-gram ended before, or 0. While a repeat goes on, one comparison shows it.
  std::size_t echo = 0;
  for (; last < history.size(); ++last) {
    const bool goes_on = echo && history[echo + 1] == history[last];
    echo = goes_on ? echo + 1 : find_or_add(history, last, scramble(digits));
    digits = digits * kBase + history[last] - oldest_weight * history[last - (n - 1)];
  }
  end_ = last;
  next_opening_ = scramble(digits);
}

void Ngrams::cut(const Tokens& history, std::size_t length) {
  end_ = std::min(end_, length);
  for (; !grams_.empty() && grams_.back().last >= length; grams_.pop_back()) {
    const Gram& gram = grams_.back();
    by_opening_[bucket(gram.opening)] = gram.next_by_opening;
    by_whole_[whole_bucket(gram.opening, history[gram.last])] = gram.next_by_whole;
  }
}

std::size_t Ngrams::whole_bucket(std::uint32_t opening, std::int32_t token) const {
  return bucket(scramble(opening * kBase + token));
}

// Where the n-gram that ends at `last` first ended, or 0 if it is new.
std::size_t Ngrams::find_or_add(const Tokens& history, std::size_t last, std::uint32_t opening) {
  const std::int32_t* const end = history.data() + last + 1;
  for (Link link = by_whole_[whole_bucket(opening, history[last])]; link != kNone;) {
    const Gram& gram = grams_[link];
    if (gram.opening == opening && std::equal(end - n_, end, &history[gram.last + 1 - n_])) {
      return gram.last;
    }
    link = gram.next_by_whole;
  }
  grams_.push_back({std::uint32_t(last), opening, kNone, kNone});
  link(history, grams_.size() - 1);
  return 0;
}

void Ngrams::reserve(const Tokens& history, std::size_t grams) {
  if (grams <= by_opening_.size()) return;
  std::size_t buckets = 1;
  while (buckets < grams) buckets *= 2;
  grams_.reserve(buckets);
  by_opening_.assign(buckets, kNone);
  by_whole_.assign(buckets, kNone);
  for (Link gram = 0; gram < grams_.size(); ++gram) link(history, gram);
}

void Ngrams::link(const Tokens& history, Link index) {
  Gram& gram = grams_[index];
  gram.next_by_opening = std::exchange(by_opening_[bucket(gram.opening)], index);
  gram.next_by_whole =
      std::exchange(by_whole_[whole_bucket(gram.opening, history[gram.last])], index);
}

}  // namespace atom_fast::sampling
