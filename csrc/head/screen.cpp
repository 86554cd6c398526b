#include "head/screen.h"

#include <algorithm>
#include <atomic>
#include <memory>

#include "head/kernels.h"
#include "sampling/contenders.h"
#include "sampling/histories.h"
#include "sampling/masks.h"
#include "sampling/penalties.h"

namespace atom_fast::head {
namespace {

using sampling::kWord;
using sampling::RowView;
using Bits = std::vector<std::uint32_t>;
using Group = std::vector<std::size_t>;  // of queries

// Costs are for one column of one token, in the time that it takes to read a byte from memory.
constexpr double kFloatProduct = 0.3, kByteProduct = 0.1;
constexpr double kScatteredRead = 1.5;  // against a read in sequence
constexpr double kRoundsOfAToken = 6;   // listing the contenders, for all columns together

// Beyond this many queries a second plane is no longer hidden by the wait for memory.
constexpr std::size_t kMostWithTwoPlanes = 4;

std::size_t count_of(const Bits& bits) {
  std::size_t count = 0;
  for (std::uint32_t word : bits)
    count += word == ~0u ? kWord : word ? __builtin_popcount(word) : 0;
  return count;
}

sampling::Workspace& workspace_for(std::size_t words) {
  thread_local std::unique_ptr<sampling::Workspace> kept;
  if (!kept || kept->words < words) kept = std::make_unique<sampling::Workspace>(words);
  return *kept;
}

sampling::ContenderKernel* active_contender_kernel() {
#ifdef ATOM_FAST_X86
  if (simd::active_isa() >= simd::Isa::kAvx2) return sampling::avx2::list_contenders;
#endif
  return sampling::baseline::list_contenders;
}

// A row's first round takes a few more than top-k, and is then often its last.
std::size_t first_round(const sampling::Header& header) { return header.top_k * 5 / 4 + 16; }

class Screen {
 public:
  Screen(const Head& head, const std::vector<Query>& queries, const sampling::Tables& tables,
         const sampling::Request& request)
      : head_(head),
        queries_(queries),
        tables_(tables),
        request_(request),
        positions_(request.positions()),
        threads_(request.threads),
        vocab_size_(head.weights.rows),
        weight_size_(simd::size_of(head.weights.type)),
        needs_(queries.size()) {
    for (std::size_t row = 0; row < request.rows; ++row) note_needs(row);
  }

  Screened run(const Table* table) {
    Group all, plain, screened;
    double refining = 0;
    for (std::size_t query = 0; query < needs_.size(); ++query) {
      const Need& need = needs_[query];
      if (!need.count) continue;
      all.push_back(query);
      const bool may_pay = table && need.first_round && 4 * need.first_round < need.count;
      (may_pay ? screened : plain).push_back(query);
      if (may_pay) refining += 2 * need.first_round * scattered_cost() + rounds_cost();
    }
    const double whole = exact_cost(all);
    int planes = screened.size() <= kMostWithTwoPlanes ? 2 : 1;
    const double pass =
        count_of(union_of(screened)) * std::max(1.0, screened.size() * planes * kByteProduct);
    if (screened.empty() || pass + refining + exact_cost(plain) >= whole) {
      compute(all);
      return result_;
    }

    bound(*table, screened, planes);
    allowance_ = whole / 2 / scattered_cost();
    team_for(request_.rows, threads_, [&](std::size_t row) { settle_row(row); });
    for (std::size_t query : screened) {
      if (!needs_[query].is_settled) plain.push_back(query);
    }
    compute(plain);
    result_.exact += refined_;
    result_.cost = (pass + refined_ * scattered_cost() + exact_cost(plain)) / whole;
    return result_;
  }

 private:
  struct Need {
    Bits unmasked;
    std::size_t count = 0;        // of those tokens; 0 for a query that is never reached
    std::size_t first_round = 0;  // 0 if the row's filters give no floor
    bool has_bounds = false, is_settled = false;
  };

  void note_needs(std::size_t row) {
    const std::uint64_t slot = sampling::slot_of(request_, row);
    if (slot >= tables_.rows) return;
    const RowView view(tables_, slot);
    for (std::size_t place = 0; place < positions_; ++place) {
      Need& need = needs_[row * positions_ + place];
      need.unmasked.resize(sampling::words_for(vocab_size_));
      sampling::mark_unmasked(view, sampling::bitmask_of(request_, row, place),
                              need.unmasked.data());
      need.count = count_of(need.unmasked);
      if (sampling::has_floor(view.header)) need.first_round = first_round(view.header);
      if (std::uint64_t(sampling::draft_of(request_.drafts, row, place)) >= vocab_size_) return;
    }
  }

  Bits union_of(const Group& group) const {
    Bits bits(sampling::words_for(vocab_size_));
    for (std::size_t query : group) {
      const std::uint32_t* const own = needs_[query].unmasked.data();
      for (std::size_t word = 0; word < bits.size(); ++word) bits[word] |= own[word];
    }
    return bits;
  }

  // Valid until the next call.
  Tokens tokens_of(const Bits& bits) {
    const std::size_t count = count_of(bits);
    if (count == vocab_size_) return {nullptr, 0, count};
    listed_.resize(count);
    std::int32_t* next = listed_.data();
    for (std::size_t word = 0; word < bits.size(); ++word) {
      for (std::uint32_t rest = bits[word]; rest; rest &= rest - 1) {
        *next++ = word * kWord + __builtin_ctz(rest);
      }
    }
    return {listed_.data(), 0, count};
  }

  double scattered_cost() const { return weight_size_ * kScatteredRead; }
  double rounds_cost() const { return vocab_size_ * kRoundsOfAToken / head_.weights.width; }

  double cost_together(const Group& group) const {
    return count_of(union_of(group)) * std::max(weight_size_, group.size() * kFloatProduct);
  }

  double cost_apart(const Group& group) const {
    double tokens = 0;
    for (std::size_t query : group) tokens += needs_[query].count;
    return tokens * weight_size_;
  }

  double exact_cost(const Group& group) const {
    return std::min(cost_together(group), cost_apart(group));
  }

  // Gives each query the logits of all its unmasked tokens.
  void compute(const Group& group) {
    if (group.size() > 1 && cost_apart(group) < cost_together(group)) {
      for (std::size_t query : group) compute({query});
      return;
    }
    std::vector<Query> queries;
    for (std::size_t query : group) queries.push_back(queries_[query]);
    const Tokens tokens = tokens_of(union_of(group));
    multiply(head_, queries, tokens, threads_);
    result_.exact += group.size() * tokens.count;
  }

  void bound(const Table& table, const Group& group, int planes) {
    std::vector<std::optional<Probe>> found(group.size());
    team_for(group.size(), threads_, [&](std::size_t each) {
      const KeepingSubnormals guard;
      found[each] = table.probe(queries_[group[each]], planes);
    });
    std::vector<Probe> probes;
    for (std::size_t each = 0; each < group.size(); ++each) {
      if (!found[each]) continue;
      needs_[group[each]].has_bounds = true;
      probes.push_back(std::move(*found[each]));
    }
    if (probes.empty()) return;
    const Tokens tokens = tokens_of(union_of(group));
    result_.bounded = probes.size() * tokens.count;
    table.bound(head_, probes, planes, tokens, threads_);
  }

  void settle_row(std::size_t row) {
    const std::uint64_t slot = sampling::slot_of(request_, row);
    if (slot >= tables_.rows) return;
    RowView view(tables_, slot);
    const std::size_t length = view.history.size;
    for (std::size_t drafted = 0;; ++drafted) {
      const std::int64_t draft = sampling::draft_of(request_.drafts, row, drafted);
      if (positions_ > 1 || draft == -1) {
        const std::size_t place = positions_ > 1 ? drafted : 0, query = row * positions_ + place;
        Need& need = needs_[query];
        need.is_settled = need.has_bounds &&
                          settle(view, sampling::bitmask_of(request_, row, place), queries_[query]);
      }
      if (sampling::look_ahead(tables_, slot, view, draft) != sampling::Status::kOk) break;
    }
    if (tables_.histories && view.history.size > length) tables_.histories->cut(slot, length);
  }

  // Replaces bounds with logits, best first, in rounds of growing size. False if it gives up.
  bool settle(const RowView& view, const sampling::Bitmask& bitmask, Query query) {
    sampling::Workspace& workspace = workspace_for(sampling::words_for(vocab_size_));
    const sampling::IndexLease lease(view, workspace);
    std::vector<std::int32_t> exact, contenders;
    for (std::size_t most = first_round(view.header);; most *= 8) {
      sampling::mark_allowed(view, lease.get(), bitmask, workspace);
      sampling::mark_edited(view, lease.get(), workspace);
      const sampling::Logits logits(reinterpret_cast<const char*>(query.logits),
                                    simd::FloatType::kFloat32, 1, vocab_size_, workspace);
      const sampling::Listed listed =
          active_contender_kernel()(view, logits, exact, most, workspace, contenders);
      if (listed == sampling::Listed::kNotFinite || refined_ + contenders.size() > allowance_) {
        return false;
      }
      refined_ += contenders.size();
      multiply(head_, {query}, {contenders.data(), 0, contenders.size()},
               request_.rows == 1 ? threads_ : 1);
      if (listed == sampling::Listed::kAll) return true;
      const auto middle = exact.insert(exact.end(), contenders.begin(), contenders.end());
      std::inplace_merge(exact.begin(), middle, exact.end());
    }
  }

  const Head& head_;
  const std::vector<Query>& queries_;
  const sampling::Tables& tables_;
  const sampling::Request& request_;
  const std::size_t positions_, threads_, vocab_size_;
  const double weight_size_;
  std::vector<Need> needs_;
  std::vector<std::int32_t> listed_;
  std::size_t allowance_ = 0;  // the most logits that all rows together may compute one by one
  std::atomic<std::size_t> refined_{0};
  Screened result_;
};

}  // namespace

Screened screen(const Head& head, const Table* table, const std::vector<Query>& queries,
                const sampling::Tables& tables, const sampling::Request& request) {
  return Screen(head, queries, tables, request).run(table);
}

}  // namespace atom_fast::head
