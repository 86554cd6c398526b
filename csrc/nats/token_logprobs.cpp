#include "nats/token_logprobs.h"

#include <sys/mman.h>

#include <cmath>
#include <cstdint>
#include <cstring>

#include "nats/kernels.h"
#include "nats/rows.h"

namespace atom_fast::nats {
namespace {

constexpr std::uintptr_t kHugePage = 2 << 20;

// In small pages, faulting in a fresh gradient takes longer than computing it.
void prefer_huge_pages([[maybe_unused]] char* memory, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(memory) % kHugePage;
  if (bytes < lead + kHugePage) return;
  madvise(memory + lead, (bytes - lead) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace

void token_logprobs(const Batch& batch, float scale, std::size_t threads, float* logprobs,
                    float* entropy, Softmax* softmaxes) {
  const Kernels& kernels = active_kernels();
  for_each_row(batch, rows_to_read(batch), kWorkOfAShare, threads, [&](std::size_t index) {
    const std::int64_t target = batch.targets[index];
    const float blank = target == kIgnored ? 0 : NAN;
    logprobs[index] = entropy[index] = blank;
    softmaxes[index] = {blank, blank, blank};
    if (!has_target(batch, index)) return;
    const LogitRow row = row_of(batch, index);
    const Mass mass = kernels.scaled_mass_of(row, scale);
    if (!std::isfinite(mass.best)) return;
    const double chosen = simd::read_float(row.first + target * row.step, row.type);
    const double log_total = std::log(mass.total), mean_gap = mass.moment / mass.total;
    logprobs[index] = (chosen - mass.best) * (scale * kLn2) - log_total;
    entropy[index] = log_total - mean_gap;
    softmaxes[index] = {mass.best, float(mass.total), float(mean_gap)};
  });
}

// With p = exp(gap) / total, and times the temperature, a logit's derivatives are
//
//   of the log-probability:  (1 at the target, else 0) - p
//   of the entropy:          p * (mean_gap - gap)
void token_logprobs_gradient(const Batch& batch, float scale, const Softmax* softmaxes,
                             const float* by_logprob, const float* by_entropy, std::size_t threads,
                             char* out) {
  const Kernels& kernels = active_kernels();
  const std::size_t width = simd::size_of(batch.type), row_bytes = batch.vocab_size * width;
  prefer_huge_pages(out, batch.rows * row_bytes);
  // A share fills a huge page, so that threads seldom wait for the same one.
  for_each_row(batch, batch.rows, kHugePage / width, threads, [&](std::size_t index) {
    char* const gradient = out + index * row_bytes;
    if (!has_target(batch, index)) {
      // All ones are a NaN in every type.
      std::memset(gradient, batch.targets[index] == kIgnored ? 0 : 0xFF, row_bytes);
      return;
    }
    const Softmax& softmax = softmaxes[index];
    Slope slope;
    slope.best = softmax.best;
    slope.scale = scale;
    slope.inverse_temperature = scale * kLn2;
    slope.constant =
        (double(by_entropy[index]) * softmax.mean_gap - by_logprob[index]) / softmax.total;
    slope.per_power = -kLn2 * by_entropy[index] / softmax.total;
    slope.at_target = by_logprob[index];
    slope.target = batch.targets[index];
    kernels.write_gradient(row_of(batch, index), slope, gradient);
  });
}

}  // namespace atom_fast::nats
