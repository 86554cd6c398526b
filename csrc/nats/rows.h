// Finds a batch's rows, and shares them among threads.
#pragma once

#include <algorithm>
#include <cstddef>

#include "nats/kernels.h"
#include "nats/nats.h"
#include "support/parallel.h"

namespace atom_fast::nats {

// Work is counted in logits.
constexpr std::size_t kWorkOfARow = 128;
constexpr std::size_t kWorkWorthAThread = 1 << 19;
constexpr std::size_t kWorkOfAShare = 1 << 16;

inline LogitRow row_of(const Batch& batch, std::size_t index) {
  const std::ptrdiff_t bytes = simd::size_of(batch.type);
  return {batch.logits + batch.offsets[index] * bytes, batch.type, batch.vocab_size,
          batch.token_stride * bytes};
}

inline bool has_target(const Batch& batch, std::size_t index) {
  return batch.targets[index] >= 0 && batch.targets[index] < batch.vocab_size;
}

inline std::size_t rows_to_read(const Batch& batch) {
  return batch.rows - std::count(batch.targets, batch.targets + batch.rows, kIgnored);
}

// Calls work(index) for every row. Only `busy_rows` of them take time.
template <typename Work>
void for_each_row(const Batch& batch, std::size_t busy_rows, std::size_t work_of_a_share,
                  std::size_t threads, const Work& work) {
  const std::size_t row_work = kWorkOfARow + batch.vocab_size;
  threads = std::min(threads, busy_rows * row_work / kWorkWorthAThread);
  // Short rows go out several at a time, or the threads would fight over the output's cache lines.
  const std::size_t share = 1 + work_of_a_share / row_work;
  parallel_for((batch.rows + share - 1) / share, threads, [&](std::size_t item, std::size_t) {
    const std::size_t end = std::min(batch.rows, (item + 1) * share);
    for (std::size_t index = item * share; index < end; ++index) work(index);
  });
}

}  // namespace atom_fast::nats
