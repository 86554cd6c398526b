// What a sampler's row looks like in memory. atom_fast/_contract/params.py explains the fields, and
// importing the sampler fails if this file disagrees with it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace atom_fast::sampling {

constexpr int kWord = 32;

constexpr std::size_t words_for(std::size_t tokens) { return (tokens + kWord - 1) / kWord; }

enum class Status : std::int32_t {
  kOk = 0,
  kNoAllowedToken = 1,
  kNotFinite = 2,
  kHistoryFull = 3,
  kBadToken = 4,
  kRepeatedSlot = 5,
  kBadSlot = 6,
};

#define ATOM_FAST_HEADER_FIELDS(FIELD)    \
  FIELD(std::int64_t, length)             \
  FIELD(std::int64_t, step)               \
  FIELD(std::uint64_t, seed)              \
  FIELD(std::int64_t, stream)             \
  FIELD(std::int64_t, has_permitted)      \
  FIELD(std::int64_t, needs_all_logits)   \
  FIELD(std::int64_t, thinking_budget)    \
  FIELD(double, repetition_penalty)       \
  FIELD(double, frequency_penalty)        \
  FIELD(double, presence_penalty)         \
  FIELD(std::int64_t, penalty_window)     \
  FIELD(double, dry_multiplier)           \
  FIELD(double, dry_base)                 \
  FIELD(std::int64_t, dry_longest)        \
  FIELD(std::int64_t, dry_allowed_length) \
  FIELD(std::int64_t, dry_window)         \
  FIELD(std::int64_t, ban_window)         \
  FIELD(std::int64_t, no_repeat_ngram)    \
  FIELD(std::int64_t, longest_bad_word)   \
  FIELD(std::int64_t, min_tokens)         \
  FIELD(double, top_n_sigma)              \
  FIELD(double, scale)                    \
  FIELD(std::int64_t, top_k)              \
  FIELD(double, nucleus)                  \
  FIELD(double, min_gap)                  \
  FIELD(double, xtc_probability)          \
  FIELD(double, xtc_threshold)            \
  FIELD(std::int64_t, sees_new_only)      \
  FIELD(std::int64_t, min_p_first)        \
  FIELD(double, nucleus_scale)            \
  FIELD(std::int64_t, bias_end)           \
  FIELD(std::int64_t, forced_end)         \
  FIELD(std::int64_t, stop_end)           \
  FIELD(std::int64_t, bad_words_end)      \
  FIELD(std::int64_t, start_tag_end)      \
  FIELD(std::int64_t, end_tag_end)        \
  FIELD(std::int64_t, breakers_end)

struct Header {
#define ATOM_FAST_MEMBER(Type, name) Type name;
  ATOM_FAST_HEADER_FIELDS(ATOM_FAST_MEMBER)
#undef ATOM_FAST_MEMBER
};

struct Entry {
  std::int32_t key;
  std::int32_t value;
};

class Histories;
struct IndexSlot;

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
  Histories* histories = nullptr;  // without it, each step rereads the history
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
struct RowView {
  RowView(const Tables& tables, std::size_t row);

  bool has_token(std::int32_t token) const { return std::uint32_t(token) < vocab_size; }

  // The ends of the history that the repetition penalty, the other two, bad words and bans see.
  Run<std::int32_t> penalized() const { return history.last(header.penalty_window); }
  Run<std::int32_t> counted() const {
    return header.sees_new_only ? penalized().last(header.step) : penalized();
  }
  Run<std::int32_t> worded() const {
    return header.sees_new_only ? history.last(header.step) : history;
  }
  Run<std::int32_t> banned() const {
    return header.no_repeat_ngram == 1 ? history : history.last(header.ban_window);
  }

  Header header;
  std::size_t vocab_size;
  const std::uint32_t* permitted;
  Run<std::int32_t> history;
  Run<Entry> bias, forced, stops, bad_words, start_tag, end_tag, breakers;
  IndexSlot* index;  // or null
};

}  // namespace atom_fast::sampling
