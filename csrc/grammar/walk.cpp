#include "grammar/walk.h"

#include <string_view>

#include "grammar/sweep.h"

namespace atom_fast::grammar {

struct Walk::Shared {
  std::shared_ptr<const Network> network;
  std::shared_ptr<const TokenTable> first, later;
  std::size_t bytes_a_cache;
  Automaton automaton{*network};
  // Counts the times that the automaton was dropped. Walks then read their tokens again.
  std::uint64_t generation = 1;
  // What that reading built. Counting it against the limit could drop the automaton at every call.
  std::size_t needed_bytes = 0;
  std::unordered_map<Row, Mask> masks{};  // ~row for the first token, if that differs.
  std::mutex mutex{};

  std::size_t mask_bytes(std::size_t count) const { return count * (4 * later->words() + 80); }
};

Walk::Walk(std::shared_ptr<const Network> network, std::shared_ptr<const TokenTable> first,
           std::shared_ptr<const TokenTable> later, std::size_t cache_bytes)
    : shared_(new Shared{network, first, later, cache_bytes / 2}) {
  if (first->texts.size() != later->texts.size()) throw std::invalid_argument("the tables differ");
  if (network->named_ids > later->texts.size()) {
    throw std::invalid_argument("the grammar names an id outside the vocabulary");
  }
}

const TokenTable& Walk::table_at(std::size_t position) const {
  return position ? *shared_->later : *shared_->first;
}

// A token may be read by its id as well as by its bytes, and the parse goes on in both ways.
Row Walk::with_id(Row row, std::uint32_t token, Row by_bytes) {
  if (!shared_->network->named_ids) return by_bytes;
  const bool fits_negation = is_allowed(shared_->later->negatable.data(), token);
  return shared_->automaton.next_by_id(row, token, fits_negation, by_bytes);
}

bool Walk::should_drop_automaton() const {
  const Shared& shared = *shared_;
  const std::size_t spare = shared.automaton.bytes() - shared.needed_bytes;
  // A walk that filled it would only fill it again, but another deserves a fresh one.
  if (shared.automaton.is_full())
    return spare > shared.bytes_a_cache || generation_ != shared.generation;
  // So reading the tokens again never takes longer than the work since the last time.
  return spare > std::max(shared.bytes_a_cache, shared.needed_bytes);
}

// Every call that needs the automaton begins here.
Row Walk::current_row() {
  Shared& shared = *shared_;
  if (should_drop_automaton()) {
    shared.automaton = Automaton(*shared.network);
    shared.masks.clear();
    shared.needed_bytes = 0;
    ++shared.generation;
  }
  if (generation_ != shared.generation) {
    const std::size_t bytes_before = shared.automaton.bytes();
    shared.automaton.start_budget();
    rows_.assign(1, shared.automaton.start());
    for (std::size_t position = 0; position < tokens_.size(); ++position) {
      const auto& text = table_at(position).texts[tokens_[position]];
      Row row = text ? rows_.back() : kDead;
      for (char byte : text ? *text : std::string_view()) {
        shared.automaton.start_budget();  // Each was within the limits when it was accepted.
        row = shared.automaton.next(row, byte);
      }
      shared.automaton.start_budget();
      rows_.push_back(with_id(rows_.back(), tokens_[position], row));
    }
    shared.needed_bytes += shared.automaton.bytes() - bytes_before;
    generation_ = shared.generation;
  }
  shared.automaton.start_budget();
  return rows_.back();
}

bool Walk::fill(std::uint32_t* mask) {
  Shared& shared = *shared_;
  const std::lock_guard lock(shared.mutex);
  const Row row = current_row();
  const TokenTable& table = table_at(tokens_.size());
  const Row key = &table == shared.later.get() ? row : ~row;
  auto cached = shared.masks.find(key);
  if (cached == shared.masks.end()) {
    if (shared.mask_bytes(shared.masks.size() + 1) > shared.bytes_a_cache) shared.masks.clear();
    cached = shared.masks.emplace(key, mask_of(row, shared.automaton, table)).first;
  }
  std::copy(cached->second.begin(), cached->second.end(), mask);
  return !cached->second.empty();
}

bool Walk::accept(std::size_t token) {
  const std::lock_guard lock(shared_->mutex);
  const Row before = current_row();
  const auto& text = table_at(tokens_.size()).texts.at(token);
  const Row row = with_id(before, token, after_bytes(before, text, shared_->automaton));
  if (row == kDead) return false;
  tokens_.push_back(token);
  rows_.push_back(row);
  return true;
}

void Walk::rollback(std::size_t count) {
  const std::lock_guard lock(shared_->mutex);
  if (count > tokens_.size()) throw std::invalid_argument("there are not that many tokens");
  tokens_.resize(tokens_.size() - count);
  rows_.resize(tokens_.size() + 1);
  if (count && shared_->automaton.is_full()) generation_ = 0;
}

Walk Walk::fork() const {
  const std::lock_guard lock(shared_->mutex);
  return *this;
}

bool Walk::is_sentence() {
  const std::lock_guard lock(shared_->mutex);
  const Row row = current_row();
  return shared_->automaton.is_sentence(row);
}

std::string Walk::next_bytes() {
  const std::lock_guard lock(shared_->mutex);
  const Row row = current_row();
  std::string bytes;
  for (int byte = 0; byte < 256; ++byte) {
    if (shared_->automaton.allows(row, byte)) bytes.push_back(static_cast<char>(byte));
  }
  return bytes;
}

std::string Walk::forced_bytes(std::size_t most) {
  const std::lock_guard lock(shared_->mutex);
  Automaton& automaton = shared_->automaton;
  std::string bytes;
  for (Row row = current_row(); bytes.size() < most;) {
    if (automaton.is_sentence(row) || !automaton.token_edges(row).empty()) break;
    int choices = 0, only = 0;
    for (int byte = 0; byte < 256 && choices < 2; ++byte) {
      if (automaton.allows(row, byte)) ++choices, only = byte;
    }
    if (choices != 1) break;
    bytes.push_back(static_cast<char>(only));
    row = automaton.next(row, only);
  }
  return bytes;
}

std::vector<TokenEdge> Walk::next_token_edges() {
  const std::lock_guard lock(shared_->mutex);
  const Row row = current_row();
  return shared_->automaton.token_edges(row);
}

std::size_t Walk::cache_bytes() const {
  const std::lock_guard lock(shared_->mutex);
  return shared_->automaton.bytes() + shared_->mask_bytes(shared_->masks.size());
}

}  // namespace atom_fast::grammar
