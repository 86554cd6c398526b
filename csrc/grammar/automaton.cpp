#include "grammar/automaton.h"

#include <tuple>

namespace atom_fast::grammar {
namespace {

constexpr std::size_t kMostSteps = 100'000'000;
constexpr std::size_t kStepsAnItem = 16;  // It is hashed, sorted and stored, not just looked at.

constexpr std::int32_t kOutermost = 0;  // The frame of the start rule, for which nothing waits.

constexpr std::uint64_t pair_of(std::int32_t high, std::int32_t low) {
  return std::uint64_t{static_cast<std::uint32_t>(high)} << 32 | static_cast<std::uint32_t>(low);
}
constexpr std::int32_t high_of(std::uint64_t pair) { return static_cast<std::int32_t>(pair >> 32); }
constexpr std::int32_t low_of(std::uint64_t pair) { return static_cast<std::int32_t>(pair); }

constexpr std::uint64_t kSentence = pair_of(kReturn, kOutermost);

}  // namespace

Automaton::Automaton(const Network& network)
    : network_(&network),
      classes_(network.classes),
      table_(network.classes, kDead),
      new_frames_(network.calls.size()) {
  rows_.intern({});
  frames_.intern({});
}

void Automaton::spend(std::size_t steps) {
  if ((steps_ += steps) > kMostSteps) {
    throw LimitError("the grammar is too ambiguous here: over the limit of 100 million steps");
  }
}

Row Automaton::start() {
  items_.clear();
  items_.insert(pair_of(network_->start, kOutermost));
  return row_of_items();
}

bool Automaton::is_sentence(Row row) const {
  return !rows_[row].empty() && *rows_[row].first == kSentence;
}

std::vector<TokenEdge> Automaton::token_edges(Row row) const {
  std::vector<TokenEdge> found;
  if (!network_->named_ids) return found;
  for (std::uint64_t item : rows_[row]) {
    const Run<TokenEdge> edges = network_->token_edges[high_of(item)];
    found.insert(found.end(), edges.begin(), edges.end());
  }
  return found;
}

// No table keeps the answer: it is asked once for each accepted token, and never in a sweep.
Row Automaton::next_by_id(Row row, std::uint32_t token, bool fits_negation, Row by_bytes) {
  items_.clear();
  for (std::uint64_t item : rows_[row]) {
    for (const TokenEdge& edge : network_->token_edges[high_of(item)]) {
      if (edge.is_negated ? fits_negation && token != edge.token : token == edge.token) {
        items_.insert(pair_of(edge.to, low_of(item)));
      }
    }
  }
  if (!items_.size()) return by_bytes;
  check_room();
  for (std::uint64_t item : rows_[by_bytes]) items_.insert(item);
  return row_of_items();
}

void Automaton::check_room() const {
  if (is_full()) {
    throw LimitError("the grammar is too ambiguous here: over the limit of 512 MiB of states");
  }
}

Row Automaton::learn(Row row, std::uint8_t byte_class) {
  check_room();
  items_.clear();
  for (std::uint64_t item : rows_[row]) {
    const Run<Edge> edges = network_->edges[high_of(item)];
    spend(edges.size());
    for (const Edge& edge : edges) {
      if (edge.first <= byte_class && byte_class <= edge.last) {
        items_.insert(pair_of(edge.to, low_of(item)));
      }
    }
  }
  const Row target = row_of_items();
  return table_[row * classes_ + byte_class] = target;
}

Row Automaton::row_of_items() {
  close_items();
  intern_new_frames();
  for (std::uint64_t& item : readers_) {
    if (low_of(item) < 0) item = pair_of(high_of(item), new_frames_[~low_of(item)]);
  }
  std::sort(readers_.begin(), readers_.end());
  readers_.erase(std::unique(readers_.begin(), readers_.end()), readers_.end());

  // Room first: a row must never be known without its part of the table.
  const std::size_t known = rows_.size();
  table_.resize((known + 1) * classes_, kDead);
  const Row row = rows_.intern(readers_);
  if (rows_.size() == known) return row;
  Row* const targets = &table_[row * classes_];
  for (std::uint64_t item : readers_) {
    for (const Edge& edge : network_->edges[high_of(item)]) {
      std::fill(targets + edge.first, targets + edge.last + 1, kUnknown);
      ++steps_;
    }
  }
  return row;
}

// Earley's prediction and completion.
void Automaton::close_items() {
  waiters_.clear();
  readers_.clear();
  for (std::size_t index = 0; index < items_.size(); ++index) {
    const std::uint64_t item = items_[index];
    const State state = high_of(item);
    const Frame frame = low_of(item);
    spend(kStepsAnItem + network_->jumps[state].size());
    if (item == kSentence || !network_->edges[state].empty()) {
      readers_.push_back(item);
    } else if (state == kReturn) {
      if (frame >= 0) finish_rule(frame);
    } else if (const Call call = network_->calls[state]; call.rule != kReturn) {
      waiters_.push_back({call.rule, call.to, frame});
      items_.insert(pair_of(call.rule, ~call.rule));
      // So a rule that ends where it began need not be completed (Aycock and Horspool).
      if (network_->is_nullable[call.rule]) items_.insert(pair_of(call.to, frame));
    } else if (!network_->jumps[state].empty()) {
      for (State target : network_->jumps[state]) items_.insert(pair_of(target, frame));
    } else if (!network_->token_edges[state].empty()) {
      readers_.push_back(item);
    }
  }
}

void Automaton::finish_rule(Frame frame) {
  const std::uint64_t place = *frames_[frame].first;
  const Interner::Words context = contexts_[high_of(place)];
  spend(context.size());
  for (const std::uint64_t* waiter = context.first; waiter != context.last; waiter += 2) {
    if (low_of(waiter[0]) != low_of(place)) continue;
    Frame outer = low_of(waiter[1]);
    if (outer < 0) outer = frames_.intern(word_ = {pair_of(high_of(place), ~outer)});
    items_.insert(pair_of(high_of(waiter[1]), outer));
  }
}

// By rank, so that a frame's callers have their numbers before it needs them.
void Automaton::intern_new_frames() {
  const auto rank_of = [&](State rule) { return network_->rank[rule]; };
  std::sort(waiters_.begin(), waiters_.end(),
            [&](const Waiter& a, const Waiter& b) { return rank_of(a.rule) < rank_of(b.rule); });
  const auto key = [](const Waiter& each) { return std::tie(each.rule, each.to, each.frame); };
  for (auto first = waiters_.begin(), last = first; first != waiters_.end(); first = last) {
    const std::int32_t rank = rank_of(first->rule);
    for (; last != waiters_.end() && rank_of(last->rule) == rank; ++last) {
      if (last->frame < 0 && rank_of(~last->frame) != rank) last->frame = new_frames_[~last->frame];
    }
    std::sort(first, last, [&](const Waiter& a, const Waiter& b) { return key(a) < key(b); });
    words_.clear();
    for (auto waiter = first; waiter != last; ++waiter) {
      if (waiter != first && key(*waiter) == key(waiter[-1])) continue;
      words_.insert(words_.end(), {pair_of(0, waiter->rule), pair_of(waiter->to, waiter->frame)});
    }
    const std::int32_t context = contexts_.intern(words_);
    for (auto waiter = first; waiter != last; ++waiter) {
      if (waiter != first && waiter->rule == waiter[-1].rule) continue;
      new_frames_[waiter->rule] = frames_.intern(word_ = {pair_of(context, waiter->rule)});
    }
  }
}

}  // namespace atom_fast::grammar
