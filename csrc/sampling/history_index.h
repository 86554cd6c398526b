// What the penalties and bans need to know of a long history, so that a step need not reread it.
//
// The history table stays the truth. An index catches up with it at the start of a step: it takes
// back the tokens that the row no longer has, and takes in the new ones.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "sampling/ngrams.h"
#include "sampling/rows.h"
#include "sampling/tally.h"
#include "sampling/thinking.h"
#include "sampling/workspace.h"

namespace atom_fast::sampling {

// A part is empty if its stage is off, or looks at so few tokens that rereading them is as quick.
struct HistoryIndex {
  // The first `unchanged` tokens of the row are as they were at the last call.
  void catch_up(const RowView& row, std::size_t unchanged, Workspace& workspace);

  Tokens tokens;  // a copy, since the table has lost a token by the time it is taken back
  Tally counted;  // the tokens that all three penalties see
  Tally seen;     // those that the repetition penalty sees, where they are more
  Tally banned;
  Ngrams ngrams;
  Thought thought;
};

// A row's index. Only `unchanged` may be touched without a claim, and nobody waits for one.
struct IndexSlot {
  bool claim() { return !claimed.exchange(true, std::memory_order_acquire); }
  void release() { claimed.store(false, std::memory_order_release); }

  std::atomic<std::size_t> unchanged{0};
  std::atomic<bool> claimed{false};
  bool stepped = false;  // since the row was written
  std::unique_ptr<HistoryIndex> index;
};

// Holds a row's index, caught up, for one draw. There is none for a short history, for a row's
// first draw (which may be its only one), without memory, or while another thread has it.
class IndexLease {
 public:
  IndexLease(const RowView& row, Workspace& workspace);
  IndexLease(const IndexLease&) = delete;
  ~IndexLease() {
    if (slot_) slot_->release();
  }

  const HistoryIndex* get() const { return slot_ ? slot_->index.get() : nullptr; }

 private:
  IndexSlot* slot_ = nullptr;
};

// A rough cost of the row's penalties and bans, in logits read.
std::size_t work_of_history(const RowView& row);

}  // namespace atom_fast::sampling
