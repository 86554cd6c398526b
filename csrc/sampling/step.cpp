#include "sampling/step.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <memory>
#include <optional>
#include <vector>

#include "sampling/histories.h"
#include "sampling/kernels.h"
#include "sampling/masks.h"
#include "sampling/penalties.h"
#include "support/parallel.h"

namespace atom_fast::sampling {
namespace {

constexpr std::size_t kWorkOfARow = 8192;  // beside its logits and history
constexpr std::size_t kWorkWorthAThread = 1 << 20;

Kernel* active_kernel() {
#ifdef ATOM_FAST_X86
  if (simd::active_isa() >= simd::Isa::kAvx512) return avx512::sample_row;
  if (simd::active_isa() >= simd::Isa::kAvx2) return avx2::sample_row;
#endif
  return baseline::sample_row;
}

ReportKernel* active_report_kernel() {
#ifdef ATOM_FAST_X86
  if (simd::active_isa() >= simd::Isa::kAvx512) return avx512::report_row;
  if (simd::active_isa() >= simd::Isa::kAvx2) return avx2::report_row;
#endif
  return baseline::report_row;
}

template <typename Value>
void put(Column column, std::ptrdiff_t index, Value value) {
  const std::ptrdiff_t offset = index * column.stride * std::ptrdiff_t{sizeof value};
  std::memcpy(static_cast<char*>(column.first) + offset, &value, sizeof value);
}

void put_report(const Request& request, std::size_t index, const Report& report) {
  const Reports& out = request.reports;
  put({out.logprobs, 1}, index, report.logprob);
  put({out.entropy, 1}, index, report.entropy);
  const Report::Listed blank{request.fill_token, std::isnan(report.entropy) ? NAN : -INFINITY};
  for (std::size_t place = 0; place < out.top; ++place) {
    const Report::Listed& listed = place < report.count ? report.listed[place] : blank;
    put({out.top_tokens, 1}, index * out.top + place, std::int64_t{listed.token});
    put({out.top_logprobs, 1}, index * out.top + place, listed.logprob);
  }
}

struct Position {
  std::ptrdiff_t index, place;  // the row of logits, and how many drafts come before
};

Logits logits_of(const RowView& row, const Request& request, Position at, Workspace& workspace) {
  const std::ptrdiff_t offset =
      (at.index * request.row_stride + at.place * request.position_stride) *
      simd::size_of(request.type);
  return Logits(static_cast<const char*>(request.logits) + offset, request.type,
                request.token_stride, row.vocab_size, workspace);
}

std::optional<std::int32_t> forced_token(const RowView& row) {
  const auto before = [](const Entry& entry, std::int64_t step) { return entry.key < step; };
  const Entry* found =
      std::lower_bound(row.forced.begin(), row.forced.end(), row.header.step, before);
  if (found == row.forced.end() || found->key != row.header.step) return std::nullopt;
  return found->value;
}

std::optional<std::int32_t> closing_token(const RowView& row, const HistoryIndex* index) {
  if (!row.end_tag.size) return std::nullopt;
  Thought thought = index ? index->thought : Thought();
  thought.cover(row);
  return thought.closing_token(row);
}

// Changes nothing in the row.
Status draw(const RowView& row, const Request& request, Position at, Workspace& workspace,
            Wanted wanted) {
  const IndexLease lease(row, workspace);
  std::optional<std::int32_t> token = forced_token(row);
  if (token || (token = closing_token(row, lease.get()))) {
    if (!row.has_token(*token)) return Status::kBadToken;
    if (wanted.token) *wanted.token = *token;
    if (wanted.logprob) *wanted.logprob = 0;
    if (wanted.probabilities) wanted.probabilities[*token] = 1;
    if (wanted.kept) wanted.kept[*token / 8] = 1 << *token % 8;
    if (Report* const report = wanted.report; report && report->mode == Mode::kProcessed) {
      report->logprob = report->entropy = 0;
      report->listed[report->count++] = {*token, 0};
    } else if (report) {
      const Logits logits = logits_of(row, request, at, workspace);
      active_report_kernel()(row, logits, *token, workspace, *report);
    }
    return Status::kOk;
  }
  mark_allowed(row, lease.get(), bitmask_of(request, at.index, at.place), workspace);
  mark_edited(row, lease.get(), workspace);
  return active_kernel()(row, logits_of(row, request, at, workspace), workspace, wanted);
}

bool is_full(const Tables& tables, const RowView& row) {
  return row.history.size + 1 >= tables.history_columns;
}

void record(const Tables& tables, std::size_t slot, const RowView& row, std::int32_t token) {
  tables.history[slot * tables.history_columns + row.history.size] = token;
  tables.headers[slot].length = row.history.size + 1;
  tables.headers[slot].step = std::uint64_t(row.header.step) + 1;
}

float* cleared_probabilities(const Tables& tables, const Request& request, std::size_t output) {
  if (!request.probabilities) return nullptr;
  float* const row = request.probabilities + output * tables.vocab_size;
  std::fill_n(row, tables.vocab_size, 0.0f);
  return row;
}

char* cleared_kept(const Tables& tables, const Request& request, std::size_t output) {
  if (!request.kept) return nullptr;
  const std::size_t bytes = words_for(tables.vocab_size) * sizeof(std::uint32_t);
  return static_cast<char*>(
      std::memset(static_cast<char*>(request.kept) + output * bytes, 0, bytes));
}

void put_draw(const Request& request, std::size_t output, std::int64_t token, float logprob,
              const Report& report) {
  if (request.tokens.first) put(request.tokens, output, token);
  if (request.logprobs.first) put(request.logprobs, output, logprob);
  if (request.reports.logprobs) put_report(request, output, report);
}

// For a position that failed, was skipped or was not reached.
void put_blank(const Tables& tables, const Request& request, std::size_t output, bool failed) {
  Report report(request.reports.mode, request.reports.top);
  if (!failed) report.logprob = report.entropy = 0;
  put_draw(request, output, request.fill_token, report.logprob, report);
  cleared_kept(tables, request, output);
  float* const row = cleared_probabilities(tables, request, output);
  if (row && std::uint32_t(request.fill_token) < tables.vocab_size) row[request.fill_token] = 1;
}

// Draws the row's positions up to its first miss or failure, and counts them in `at.place`.
Status serve_row(const Tables& tables, const Request& request, std::size_t slot, Position& at,
                 Workspace& workspace) {
  for (;;) {
    RowView row(tables, slot);
    const std::size_t length = row.history.size;
    for (std::size_t place = 0; !request.record; ++place) {
      const std::int64_t draft = draft_of(request.drafts, at.index, place);
      if (draft == -1) break;
      if (const Status status = look_ahead(tables, slot, row, draft); status != Status::kOk) {
        return status;
      }
    }
    if (request.tokens.first && is_full(tables, row)) return Status::kHistoryFull;

    const std::size_t output = at.index * request.positions() + at.place;
    std::int32_t token = 0;
    float logprob = 0;
    Report report(request.reports.mode, request.reports.top);
    const Wanted wanted{
        request.tokens.first ? &token : nullptr, request.logprobs.first ? &logprob : nullptr,
        cleared_probabilities(tables, request, output), cleared_kept(tables, request, output),
        request.reports.logprobs ? &report : nullptr};
    const Status status = draw(row, request, at, workspace, wanted);
    if (tables.histories && row.history.size > length) tables.histories->cut(slot, length);
    if (status != Status::kOk) return status;
    if (request.record) record(tables, slot, row, token);
    put_draw(request, output, token, logprob, report);
    const std::int64_t draft = draft_of(request.drafts, at.index, at.place++);
    if (!request.record || token != draft) return status;
  }
}

// Calls serve(index, workspace) on each row of logits.
template <typename Serve>
void for_each_row(const Tables& tables, const Request& request, const Serve& serve) {
  std::size_t threads = 1;
  if (request.threads > 1) {
    threads =
        std::clamp<std::size_t>(work_of(tables, request) / kWorkWorthAThread, 1, request.threads);
  }
  // The caller keeps its helpers' workspaces too, so that they are warm at the next step.
  thread_local std::vector<std::unique_ptr<Workspace>> kept;
  auto& workspaces = kept;
  if (workspaces.size() < threads) workspaces.resize(threads);
  const std::size_t words = words_for(tables.vocab_size);
  for (std::size_t worker = 0; worker < threads; ++worker) {
    auto& workspace = workspaces[worker];
    if (!workspace || workspace->words < words) workspace = std::make_unique<Workspace>(words);
  }

  // Short rows go out in blocks, or the threads would fight over the cache lines of the outputs.
  const std::size_t block = std::max<std::size_t>(1, (1 << 17) / (tables.vocab_size + kWorkOfARow));
  parallel_for((request.rows + block - 1) / block, threads,
               [&](std::size_t item, std::size_t worker) {
                 const std::size_t end = std::min(request.rows, (item + 1) * block);
                 for (std::size_t index = item * block; index < end; ++index)
                   serve(index, *workspaces[worker]);
               });
}

}  // namespace

std::int64_t slot_of(const Request& request, std::size_t index) {
  std::int64_t slot = index;
  if (request.slots) std::memcpy(&slot, static_cast<const char*>(request.slots) + 8 * index, 8);
  return slot;
}

std::int64_t draft_of(Drafts drafts, std::size_t index, std::size_t place) {
  std::int64_t token = -1;
  if (place >= drafts.size) return token;
  const std::size_t offset = 8 * (index * drafts.size + place);
  std::memcpy(&token, static_cast<const char*>(drafts.tokens) + offset, 8);
  return token;
}

Bitmask bitmask_of(const Request& request, std::ptrdiff_t index, std::ptrdiff_t place) {
  if (request.bitmask_words < 0) return {};
  const auto* words = static_cast<const std::uint32_t*>(request.bitmask);
  if (words) words += index * request.bitmask_stride + place * request.bitmask_position_stride;
  return Run<std::uint32_t>{words, std::size_t(request.bitmask_words)};
}

Status look_ahead(const Tables& tables, std::size_t slot, RowView& row, std::int64_t token) {
  if (is_full(tables, row)) return Status::kHistoryFull;
  if (std::uint64_t(token) >= tables.vocab_size) return Status::kBadToken;
  tables.history[slot * tables.history_columns + row.history.size] = token;
  row.header.length = ++row.history.size;
  row.header.step = std::uint64_t(row.header.step) + 1;
  return Status::kOk;
}

bool run(const Tables& tables, const Request& request) {
  std::atomic<bool> any_failed{false};
  for_each_row(tables, request, [&](std::ptrdiff_t index, Workspace& workspace) {
    const std::int64_t slot = slot_of(request, index);
    const bool named = std::uint64_t(slot) < tables.rows;
    Position at{index, 0};
    Status status = slot == -1 ? Status::kOk : Status::kBadSlot;
    if (named) status = serve_row(tables, request, slot, at, workspace);
    if (status != Status::kOk) {
      request.status[named ? slot : tables.rows] = std::int32_t(status);
      any_failed = true;
    }
    const std::size_t drawn = at.place, positions = request.positions();
    if (request.counts.first) put(request.counts, index, std::int64_t(drawn));
    for (std::size_t place = drawn; place < positions; ++place) {
      put_blank(tables, request, index * positions + place,
                place == drawn && status != Status::kOk);
    }
  });
  return any_failed;
}

std::size_t work_of(const Tables& tables, const Request& request) {
  std::size_t work = 0;
  for (std::size_t index = 0; index < request.rows; ++index) {
    const std::uint64_t slot = slot_of(request, index);
    if (slot >= tables.rows) continue;
    work += kWorkOfARow + tables.vocab_size + work_of_history(RowView(tables, slot));
    if (request.reports.logprobs) work += 2 * tables.vocab_size + 512 * request.reports.top;
  }
  return work * request.positions();
}

}  // namespace atom_fast::sampling
