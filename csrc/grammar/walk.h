// One output's way through a grammar, and the caches that all outputs of the grammar share.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "grammar/automaton.h"
#include "grammar/tokens.h"

namespace atom_fast::grammar {

// Every member may be called from any thread, and a throw leaves the walk as it was.
class Walk {
 public:
  // `first` gives the tokens' meanings at the start of the text, and `later` everywhere else.
  Walk(std::shared_ptr<const Network> network, std::shared_ptr<const TokenTable> first,
       std::shared_ptr<const TokenTable> later, std::size_t cache_bytes);

  // Writes the words of the mask, and returns whether any bit is set.
  bool fill(std::uint32_t* mask);
  bool accept(std::size_t token);
  void rollback(std::size_t count);
  Walk fork() const;
  bool is_sentence();
  std::string next_bytes();
  // Up to `most` of the bytes that every sentence goes on with.
  std::string forced_bytes(std::size_t most);
  std::vector<TokenEdge> next_token_edges();
  std::size_t cache_bytes() const;

 private:
  struct Shared;

  const TokenTable& table_at(std::size_t position) const;
  Row with_id(Row row, std::uint32_t token, Row by_bytes);
  bool should_drop_automaton() const;
  Row current_row();

  std::shared_ptr<Shared> shared_;
  std::vector<std::uint32_t> tokens_;
  std::vector<Row> rows_;  // Before each token, and after the last. Good for one generation.
  std::uint64_t generation_ = 0;
};

}  // namespace atom_fast::grammar
