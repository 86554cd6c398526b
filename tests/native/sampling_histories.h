// Takes rows through random steps, rollbacks, reorders and resets, and checks that each draw with
// their indexes has the very bits of one that rereads the history.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <random>
#include <thread>
#include <vector>

#include "sampling/histories.h"
#include "sampling/step.h"

namespace histories {

using namespace atom_fast::sampling;

class Walk {
 public:
  explicit Walk(int seed) : engine_(seed), vocab_(among({7, 300, 2500})) {
    for (std::size_t row = 0; row < kRows; ++row) {
      entries_[row] = {std::int32_t(below(7)), atom_fast::simd::bit_cast<std::int32_t>(1.5f)};
      reset(row);
    }
  }

  // Whether the rows are still right after one more operation.
  bool go_on() {
    const std::size_t row = below(kRows), choice = below(20);
    if (choice < 4) append(row, among({1, 1, 5, 90}));
    if (choice >= 4 && choice < 8) take_back(row, below(among({3, 3, 200})));
    if (choice >= 8 && choice < 12) reorder();
    if (choice == 12) reset(row);
    if (choice == 13) return looks_ahead(row);
    return holds_its_tokens() && (below(3) == 0 || draws_alike());
  }

  // Misuse: any result will do but a crash.
  void race() {
    std::thread other([tables = tables(true), logits = std::vector<float>(kRows * vocab_)] {
      for (int left = 100; left--;) draw(tables, logits);
    });
    for (int left = 100; left--;) go_on();
    other.join();
  }

 private:
  static constexpr std::size_t kRows = 4, kColumns = 2000;

  std::size_t below(std::size_t limit) { return engine_() % limit; }
  int among(std::initializer_list<int> values) { return values.begin()[below(values.size())]; }
  std::int32_t* tokens_of(std::size_t row) { return &history_[row * kColumns]; }

  Tables tables(bool indexed) {
    return {kRows,
            vocab_,
            headers_,
            permitted_.data(),
            history_.data(),
            kColumns,
            entries_,
            1,
            indexed ? &histories_ : nullptr};
  }

  void reset(std::size_t row) {
    Header& header = headers_[row] = {};
    header.repetition_penalty = among({4, 5}) / 4.0;
    header.frequency_penalty = among({0, 1, -1}) / 64.0;
    header.presence_penalty = among({0, 1});
    header.penalty_window = among({0, 20, 300, 1 << 28, 1 << 28});
    header.sees_new_only = below(2);
    header.ban_window = among({0, 0, 4, 260});
    header.no_repeat_ngram = among({0, 1, 2, 3, 4, 30, 400});
    header.bias_end = below(2);
    header.top_k = among({0, 5});
    header.scale = header.nucleus_scale = header.nucleus = 1;
    header.min_gap = -INFINITY;
    header.seed = engine_();
    expected_[row].clear();
    histories_.forget(row);
    append(row, among({0, 250, 1200}));
    header.step = 0;
  }

  void append(std::size_t row, std::size_t count) {
    std::vector<std::int32_t>& tokens = expected_[row];
    const std::size_t period = among({0, 0, 1, 45});
    for (; count && tokens.size() + 1 < kColumns; --count, ++headers_[row].step) {
      const bool loops = period && period <= tokens.size();
      const std::int32_t token =
          loops ? tokens[tokens.size() - period] : below(below(2) ? 3 : vocab_);
      tokens_of(row)[tokens.size()] = token;
      tokens.push_back(token);
    }
    headers_[row].length = tokens.size();
  }

  void take_back(std::size_t row, std::int64_t count) {
    Header& header = headers_[row];
    count = std::min(count, header.step);
    header.step -= count;
    expected_[row].resize(header.length -= count);
    histories_.cut(row, header.length);
  }

  bool looks_ahead(std::size_t row) {
    const std::int64_t length = headers_[row].length;
    bool alike = true;
    for (int left = 3; left--; alike &= draws_alike()) append(row, 1);
    take_back(row, headers_[row].length - length);
    return alike;
  }

  void reorder() {
    std::vector<std::size_t> sources{0, 1, 2, 3};
    for (int left = 2; left--;) {
      const std::size_t one = below(kRows), other = below(kRows);
      if (below(2)) std::swap(sources[one], sources[other]);
      if (below(3) == 0) sources[one] = other;
    }
    histories_.reorder(sources, headers_, history_.data(), kColumns);
    const std::vector<Header> headers(headers_, headers_ + kRows);
    const auto expected = expected_;
    for (std::size_t row = 0; row < kRows; ++row) {
      headers_[row] = headers[sources[row]];
      expected_[row] = expected[sources[row]];
    }
  }

  bool holds_its_tokens() {
    for (std::size_t row = 0; row < kRows; ++row) {
      if (!std::equal(expected_[row].begin(), expected_[row].end(), tokens_of(row))) return false;
    }
    return true;
  }

  // Every row's probabilities, and then its token and status.
  static std::vector<float> draw(const Tables& tables, const std::vector<float>& logits) {
    std::vector<float> found(logits.size());
    std::int64_t tokens[kRows];
    std::int32_t status[kRows + 1] = {};
    Request request;
    request.rows = kRows;
    request.logits = logits.data();
    request.type = atom_fast::simd::FloatType::kFloat32;
    request.row_stride = tables.vocab_size;
    request.tokens = {tokens, 1};
    request.probabilities = found.data();
    request.status = status;
    run(tables, request);
    found.insert(found.end(), tokens, tokens + kRows);
    found.insert(found.end(), status, status + kRows);
    return found;
  }

  bool draws_alike() {
    std::vector<float> logits(kRows * vocab_);
    for (float& logit : logits) logit = below(800) / 100.0f - 4;
    if (below(8) == 0) logits[below(3)] = NAN;
    return draw(tables(true), logits) == draw(tables(false), logits);
  }

  std::mt19937_64 engine_;
  const std::size_t vocab_;
  Header headers_[kRows] = {};
  Entry entries_[kRows];
  std::vector<std::uint32_t> permitted_ = std::vector<std::uint32_t>(kRows * words_for(vocab_));
  std::vector<std::int32_t> history_ = std::vector<std::int32_t>(kRows * kColumns);
  std::vector<std::vector<std::int32_t>> expected_{kRows};
  Histories histories_{kRows, vocab_};
};

inline bool walk_is_right(int seed) {
  Walk walk(seed);
  for (int left = 300; left--;) {
    if (!walk.go_on()) return false;
  }
  walk.race();
  return true;
}

}  // namespace histories
