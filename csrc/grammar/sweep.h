// Works out which tokens a row allows.
#pragma once

#include "grammar/automaton.h"
#include "grammar/tokens.h"

namespace atom_fast::grammar {

// Where the token's bytes lead. kDead if it has no text.
inline Row after_bytes(Row row, const std::optional<std::string>& text, Automaton& automaton) {
  if (!text) return kDead;
  for (char byte : *text) row = automaton.next(row, byte);
  return row;
}

// Empty if the row allows no token at all.
Mask mask_of(Row row, Automaton& automaton, const TokenTable& table);

}  // namespace atom_fast::grammar
