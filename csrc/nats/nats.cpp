#include "nats/nats.h"

#include <cmath>

#include "nats/kernels.h"
#include "nats/rows.h"

namespace atom_fast::nats {
namespace {

float row_nats(const Batch& batch, std::size_t index, const Kernels& kernels) {
  const std::int64_t target = batch.targets[index];
  if (target == kIgnored) return 0;
  if (!has_target(batch, index)) return NAN;
  const LogitRow row = row_of(batch, index);
  const Mass mass = kernels.mass_of(row);
  if (!std::isfinite(mass.best)) return NAN;
  // The gap comes first: added to a huge logit, the logarithm would be rounded away.
  const double gap = double(mass.best) - simd::read_float(row.first + target * row.step, row.type);
  return gap + std::log(mass.total);
}

}  // namespace

void token_nats(const Batch& batch, std::size_t threads, float* out) {
  const Kernels& kernels = active_kernels();
  for_each_row(batch, rows_to_read(batch), kWorkOfAShare, threads,
               [&](std::size_t index) { out[index] = row_nats(batch, index, kernels); });
}

}  // namespace atom_fast::nats
