// Each position's negative log-likelihood, from one pass over its logits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "simd/float_types.h"

namespace atom_fast::nats {

constexpr std::int64_t kIgnored = -100;

// Offsets and the stride are in elements.
struct Batch {
  const char* logits;
  simd::FloatType type;
  std::ptrdiff_t vocab_size, token_stride;
  std::size_t rows;
  const std::int64_t* offsets;  // where each row starts
  const std::int64_t* targets;
};

// An ignored row is not read, and gives 0. NaN stands for a target out of range, and for a row that
// is no distribution: one with a NaN, a +inf, or nothing but -inf.
void token_nats(const Batch& batch, std::size_t threads, float* out);

}  // namespace atom_fast::nats
