#include "nats/nats.h"

#include <algorithm>
#include <cmath>

#include "nats/kernels.h"
#include "support/parallel.h"

namespace atom_fast::nats {
namespace {

// Work is counted in logits.
constexpr std::size_t kWorkOfARow = 128;
constexpr std::size_t kWorkWorthAThread = 1 << 19;
constexpr std::size_t kWorkOfAShare = 1 << 16;

Kernel* active_kernel() {
#ifdef ATOM_FAST_X86
  if (simd::active_isa() == simd::Isa::kAvx2) return avx2::mass_of;
#endif
  return baseline::mass_of;
}

float row_nats(const Batch& batch, std::size_t index, Kernel* mass_of) {
  const std::int64_t target = batch.targets[index];
  if (target == kIgnored) return 0;
  if (target < 0 || target >= batch.vocab_size) return NAN;
  const std::ptrdiff_t bytes = simd::size_of(batch.type);
  const LogitRow row{batch.logits + batch.offsets[index] * bytes, batch.type, batch.vocab_size,
                     batch.token_stride * bytes};
  const Mass mass = mass_of(row);
  if (!std::isfinite(mass.best)) return NAN;
  // The gap comes first: added to a huge logit, the logarithm would be rounded away.
  const double gap = double(mass.best) - simd::read_float(row.first + target * row.step, row.type);
  return gap + std::log(mass.total);
}

}  // namespace

void token_nats(const Batch& batch, std::size_t threads, float* out) {
  Kernel* const kernel = active_kernel();
  const std::size_t row_work = kWorkOfARow + batch.vocab_size;
  const std::size_t ignored = std::count(batch.targets, batch.targets + batch.rows, kIgnored);
  threads = std::min(threads, (batch.rows - ignored) * row_work / kWorkWorthAThread);
  // Short rows go out several at a time, or the threads would fight over the cache lines of `out`.
  const std::size_t share = 1 + kWorkOfAShare / row_work;
  parallel_for((batch.rows + share - 1) / share, threads, [&](std::size_t item, std::size_t) {
    const std::size_t end = std::min(batch.rows, (item + 1) * share);
    for (std::size_t index = item * share; index < end; ++index) {
      out[index] = row_nats(batch, index, kernel);
    }
  });
}

}  // namespace atom_fast::nats
