// What a sampler's row looks like in memory. Mirrors atom_fast/_rows.py, which explains the fields.
#pragma once

#include <cstddef>
#include <cstdint>

namespace atom_fast::sampling {

constexpr int kWord = 32;

constexpr std::size_t words_for(std::size_t tokens) { return (tokens + kWord - 1) / kWord; }

enum class Failure : std::int32_t {
  kNone = 0,
  kNoAllowedToken = 1,
  kNotFinite = 2,
  kHistoryFull = 3,
  kBadToken = 4,
  kRepeatedSlot = 5,
  kBadSlot = 6,
};

struct Header {
  std::int64_t length;
  std::int64_t step;
  std::uint64_t seed;
  std::int64_t stream;
  double repetition_penalty;
  double frequency_penalty;
  double presence_penalty;
  std::int64_t penalty_window;
  std::int64_t ban_window;
  std::int64_t no_repeat_ngram;
  std::int64_t min_tokens;
  std::int64_t has_permitted;
  std::int64_t top_k;
  double scale;
  double nucleus;
  double min_gap;
  std::int64_t bias_end;
  std::int64_t forced_end;
  std::int64_t stop_end;
  std::int64_t bad_words_end;
  std::int64_t longest_bad_word;
};

struct Entry {
  std::int32_t key;
  std::int32_t value;
};

// Each table is contiguous, with one row for each state row.
struct Tables {
  std::size_t rows;
  std::size_t vocab_size;
  Header* headers;
  const std::uint32_t* permitted;  // words_for(vocab_size) columns
  std::int32_t* history;
  std::size_t history_columns;  // one more than the capacity
  const Entry* entries;
  std::size_t entry_columns;
};

template <typename Item>
struct Run {
  const Item* items;
  std::size_t size;

  const Item* begin() const { return items; }
  const Item* end() const { return items + size; }

  Run last(std::uint64_t count) const {
    return count < size ? Run{end() - count, std::size_t(count)} : *this;
  }
};

// One state row as a step sees it. A thread that misuses the sampler may be rewriting the tables,
// so the header is a copy, the runs are cut to fit, and a token from a run is checked where it is
// used.
struct Row {
  Row(const Tables& tables, std::size_t row);

  bool has_token(std::int32_t token) const { return std::uint32_t(token) < vocab_size; }

  Header header;
  std::size_t vocab_size;
  const std::uint32_t* permitted;
  Run<std::int32_t> history;
  Run<Entry> bias, forced, stops, bad_words;
};

}  // namespace atom_fast::sampling
