// Stages 2 and 3: the few tokens whose score is not their logit.
//
// The pass over the logits treats them as masked, and they join it afterwards.
#pragma once

#include "sampling/history_index.h"
#include "sampling/logits.h"
#include "sampling/rows.h"
#include "sampling/workspace.h"

namespace atom_fast::sampling {

// Moves the allowed tokens that are biased or seen from `plain` to `edited`, and counts them.
// Those that the index has counted are left to tallies.inl, and the others are listed.
void mark_edited(const RowView& row, const HistoryIndex* index, Workspace& workspace);

// Scores the listed tokens, and raises the maxima of their words. False if one is NaN.
bool score_edited(const RowView& row, const Logits& logits, Workspace& workspace);

}  // namespace atom_fast::sampling
