// What a sampler keeps beside its history table: each row's index, and which rows share a prefix.
// All of it can be rebuilt from the table, so none of it is saved.
//
// Appending to a row needs no call here. Whoever takes tokens from a row calls `cut` or `forget`.
// So to draw as if a row had a few more tokens, write them past its end, draw from a RowView whose
// history includes them, and then `cut` the row to its true length.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "sampling/history_index.h"
#include "sampling/rows.h"

namespace atom_fast::sampling {

// `cut` and steps may run on any thread at any time. The other calls must not overlap each other.
class Histories {
 public:
  Histories(std::size_t rows, std::size_t vocab_size) : rows_(rows), vocab_size_(vocab_size) {}

  std::size_t rows() const { return rows_.size(); }
  std::size_t vocab_size() const { return vocab_size_; }
  IndexSlot& index(std::size_t row) { return rows_[row].slot; }

  // Only the row's first `length` tokens still stand. The work is left to its next step.
  void cut(std::size_t row, std::size_t length);

  // The row has been replaced. Frees its memory.
  void forget(std::size_t row);

  // Gives row i the tokens of row sources[i], copying only from where the two part. It reads the
  // lengths from before the move, and leaves the headers to the caller.
  void reorder(const std::vector<std::size_t>& sources, const Header* headers,
               std::int32_t* history, std::size_t columns);

 private:
  // The tokens that a row gained between two reorders. Copies keep the id, so two rows with the
  // same id in a list agree up to the earlier of its two ends.
  struct Stretch {
    std::uint64_t id;
    std::size_t end;
  };

  struct Row {
    IndexSlot slot;
    std::vector<Stretch> lineage;
    std::atomic<std::size_t> traced{0};  // the tokens for which the lineage still holds
  };

  struct Move;

  void trace(Row& row, std::size_t length);
  void pass_on_indexes(const std::vector<Move>& moves);

  std::vector<Row> rows_;
  std::size_t vocab_size_;
  std::uint64_t next_id_ = 0;
};

}  // namespace atom_fast::sampling
