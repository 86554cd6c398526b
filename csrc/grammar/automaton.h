// Earley rows as the states of an automaton that is built as it is used.
//
// An item is a state of the network and a frame. A frame stands for Earley's origin: it lists the
// items that go on when the rule ends. Frames and rows are stored once by content, so texts with
// the same future tend to reach the same row, wherever they are.
#pragma once

#include <stdexcept>

#include "grammar/interning.h"
#include "grammar/network.h"

namespace atom_fast::grammar {

using Row = std::int32_t;
inline constexpr Row kDead = 0;

struct LimitError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Automaton {
 public:
  explicit Automaton(const Network& network);

  // The row before any byte.
  Row start();

  // kDead if no sentence goes on with this byte. A throw leaves every earlier row as it was.
  Row next(Row row, std::uint8_t byte) {
    const std::size_t at = row * classes_ + network_->class_of[byte];
    return table_[at] != kUnknown ? table_[at] : learn(row, network_->class_of[byte]);
  }

  bool allows(Row row, std::uint8_t byte) const {
    return table_[row * classes_ + network_->class_of[byte]] != kDead;
  }

  // Where a token leads from `row` by its id, joined with `by_bytes`, where its bytes lead.
  // `fits_negation` says whether a negated edge may read it.
  Row next_by_id(Row row, std::uint32_t token, bool fits_negation, Row by_bytes);

  // Those that leave the row, perhaps with repeats.
  std::vector<TokenEdge> token_edges(Row row) const;

  bool is_sentence(Row row) const;

  // Starts the count of steps that the limit on work applies to.
  void start_budget() { steps_ = 0; }

  // If so, it learns nothing more.
  bool is_full() const { return bytes() > std::size_t{512} << 20; }

  std::size_t bytes() const {
    return rows_.bytes() + contexts_.bytes() + frames_.bytes() + sizeof(Row) * table_.size();
  }

 private:
  // Below zero: the frame of the rule ~frame, called in the row that is being built.
  using Frame = std::int32_t;
  struct Waiter {
    State rule, to;
    Frame frame;
  };
  static constexpr Row kUnknown = -1;

  Row learn(Row row, std::uint8_t byte_class);
  void check_room() const;
  Row row_of_items();
  void close_items();
  void finish_rule(Frame frame);
  void intern_new_frames();
  void spend(std::size_t steps);

  const Network* network_;
  std::size_t classes_;
  Interner rows_;  // The items that read next, in order. A sentence's have kSentence.
  // The waiters for rules of one rank, in order, as pairs of words: rule and item. They refer to
  // each other's frames as ~rule, which keeps left recursion from making a cycle.
  Interner contexts_;
  Interner frames_;  // One word: context and rule.
  std::vector<Row> table_;
  std::size_t steps_ = 0;

  WordSet items_;
  std::vector<Waiter> waiters_;
  std::vector<Frame> new_frames_;  // By rule.
  std::vector<std::uint64_t> readers_, words_, word_;
};

}  // namespace atom_fast::grammar
