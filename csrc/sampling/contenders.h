// Which tokens of a row need exact logits, when it starts with upper bounds on them.
//
// Biases, penalties and DRY are monotone, so the score of a bound is a bound on the score. The
// exact tokens give a floor: their k-th best score, or min-p's share of their best. A token whose
// bound scores below the floor is cut by the filter whatever its logit is, so once no other is
// left, a step on the mixed row draws what it would on the exact one. A row with a stage that has
// not declared `keeps_bound` has no floor: see atom_fast/_contract/declarations.py.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "sampling/logits.h"
#include "sampling/rows.h"
#include "sampling/workspace.h"

namespace atom_fast::sampling {

// Top-p weighs all that comes before it, so a min-p after it gives no floor.
inline bool has_min_p_floor(const Header& header) {
  return header.min_gap > -INFINITY && (header.nucleus >= 1 || header.min_p_first);
}

inline bool has_floor(const Header& header) {
  return !header.needs_all_logits && (header.top_k > 0 || has_min_p_floor(header));
}

enum class Listed { kAll, kTheBest, kNotFinite };

// Lists the tokens outside `exact` that reach the floor, or at least the best `most` of them. Both
// lists ascend. Expects the workspace as mark_allowed and mark_edited leave it.
using ContenderKernel = Listed(const RowView& row, const Logits& logits,
                               const std::vector<std::int32_t>& exact, std::size_t most,
                               Workspace& workspace, std::vector<std::int32_t>& contenders);

namespace baseline {
ContenderKernel list_contenders;
}

namespace avx2 {
ContenderKernel list_contenders;
}

}  // namespace atom_fast::sampling
