// Merging and counting, in time linear in the ids plus the phrases.
#pragma once

#include <functional>

#include "phrases/automaton.h"
#include "phrases/ids.h"

namespace atom_fast::phrases {

// Called before each block of ids. It may throw, to stop the work.
using Poll = std::function<void()>;

// Each phrase's occurrences, overlapping ones too.
std::vector<std::int64_t> count(const Ids& ids, const Phrases& phrases, const Poll& poll);

// Returns how many ids it wrote. `out` has room for `ids.count` of them, 8 bytes each if `widen`
// and else as wide as the input's, and every new id fits that width.
std::size_t merge(const Ids& ids, const Phrases& phrases, const std::vector<Id>& new_ids, void* out,
                  bool widen, const Poll& poll);

}  // namespace atom_fast::phrases
