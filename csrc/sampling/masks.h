// Stage 4: which tokens a row may draw.
#pragma once

#include <cstdint>
#include <optional>

#include "sampling/history_index.h"
#include "sampling/rows.h"
#include "sampling/workspace.h"

namespace atom_fast::sampling {

using Bitmask = std::optional<Run<std::uint32_t>>;

// A bit for each token that the bitmask and the row's fixed mask allow, whatever its history.
void mark_unmasked(const RowView& row, const Bitmask& bitmask, std::uint32_t* allowed);

// Fills workspace.plain with a bit for each allowed token. The index may be null.
void mark_allowed(const RowView& row, const HistoryIndex* index, const Bitmask& bitmask,
                  Workspace& workspace);

}  // namespace atom_fast::sampling
