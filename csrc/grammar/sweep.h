// Works out which tokens a row allows.
#pragma once

#include "grammar/automaton.h"
#include "grammar/tokens.h"

namespace atom_fast::grammar {

// Empty if the row allows no token at all.
Mask mask_of(Row row, Automaton& automaton, const TokenTable& table);

}  // namespace atom_fast::grammar
