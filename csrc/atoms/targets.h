// Packets' lengths and bytes, as the targets of a loss.
#pragma once

#include "atoms/column.h"
#include "atoms/format.h"

namespace atom_fast::atoms {

// What torch's cross_entropy ignores.
constexpr std::int64_t kNoTarget = -100;

struct Targets {
  Column<std::int64_t> lengths;   // [count]
  Column<std::int64_t> payloads;  // [count, longest]
  std::size_t longest = 0;
};

// `text` begins at starts[0]. Throws std::invalid_argument for a span that is empty or outside it,
// and std::length_error if one long packet would make a huge table of little but padding.
Targets make_targets(Text text, const std::int64_t* starts, const std::int64_t* ends,
                     std::size_t count);

}  // namespace atom_fast::atoms
