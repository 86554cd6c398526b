// Logits that are exact wherever a sampler's next draw can depend on them.
#pragma once

#include "head/head.h"
#include "head/table.h"
#include "sampling/step.h"

namespace atom_fast::head {

// The call that the logits are for. Each row has `count` queries: one, which follows all its
// drafts, or one before each draft and one after the last.
struct Call {
  const sampling::Tables& tables;
  const sampling::Request& request;  // gives the rows, slots, bitmask and threads
  sampling::Drafts drafts;
  std::size_t count;
  std::ptrdiff_t bitmask_stride;  // between a row's queries
};

struct Screened {
  std::size_t bounded = 0, exact = 0;  // logits of each kind that were computed
  double cost = 0;                     // estimated, as a share of the cost without the table
};

// A logit is left unwritten if it is masked or never reached. `table` may be null.
Screened screen(const Head& head, const Table* table, const std::vector<Query>& queries,
                const Call& call);

}  // namespace atom_fast::head
