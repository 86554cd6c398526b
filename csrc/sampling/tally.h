// How often each token occurs in a stretch of a history, kept up to date as the stretch moves.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "sampling/rows.h"
#include "sampling/workspace.h"

namespace atom_fast::sampling {

using Tokens = std::vector<std::int32_t>;  // all within the vocabulary

class Tally {
 public:
  // Moves to the last `size` tokens, at a cost in proportion to those that come and go.
  void cover(const Tokens& history, std::size_t size, std::size_t vocab_size, Workspace& workspace);

  // Lets go of the tokens from `length` on. Call it while the history still has them.
  void cut(const Tokens& history, std::size_t length);

  bool empty() const { return tokens_.empty(); }
  const Tokens& tokens() const { return tokens_; }  // distinct, ascending
  const std::vector<std::int32_t>& counts() const { return counts_; }
  const std::uint32_t* bits() const { return bits_.data(); }  // unless empty
  std::int32_t count_of(std::int32_t token) const;

 private:
  bool has(std::int32_t token) const { return bits_[token / kWord] >> token % kWord & 1; }
  std::size_t place_of(std::int32_t token) const;
  void add(std::int32_t token);
  void remove(std::int32_t token);
  void recount(const Tokens& history, std::size_t vocab_size, Workspace& workspace);

  std::size_t first_ = 0, end_ = 0;
  Tokens tokens_;
  std::vector<std::int32_t> counts_;
  std::vector<std::uint32_t> bits_;
};

}  // namespace atom_fast::sampling
