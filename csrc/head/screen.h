// Logits that are exact wherever a sampler's next draw can depend on them.
#pragma once

#include "head/head.h"
#include "head/table.h"
#include "sampling/step.h"

namespace atom_fast::head {

struct Screened {
  std::size_t bounded = 0, exact = 0;  // logits of each kind that were computed
  double cost = 0;                     // estimated, as a share of the cost without the table
};

// There is a query for each position of the request. A logit is left unwritten if it is masked or
// never reached. `table` may be null.
Screened screen(const Head& head, const Table* table, const std::vector<Query>& queries,
                const sampling::Tables& tables, const sampling::Request& request);

}  // namespace atom_fast::head
