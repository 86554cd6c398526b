// The thinking budget. A row has one if it has an end tag.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "sampling/rows.h"

namespace atom_fast::sampling {

// Where a history's last thought began and ended.
class Thought {
 public:
  // Takes in the row's tokens that it has not read.
  void cover(const RowView& row);

  // Lets go of the tokens from `length` on.
  void cut(std::size_t length);

  // What the row must give, if its budget is spent.
  std::optional<std::int32_t> closing_token(const RowView& row) const;

 private:
  std::optional<std::size_t> first_token(const RowView& row) const;

  std::size_t read_ = 0;
  std::size_t opened_ = 0, closed_ = 0;  // The places just past the tags, or 0 for none.
};

}  // namespace atom_fast::sampling
