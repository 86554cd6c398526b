// A sampling step on a batch of rows. atom_fast/reference/sampler.py defines the right answer.
#pragma once

#include <cstddef>
#include <cstdint>

#include "sampling/rows.h"
#include "simd/float_types.h"

namespace atom_fast::sampling {

// Strides count elements. No pointer need be aligned.
struct Batch {
  std::size_t rows;
  const void* logits;
  simd::FloatType type;
  std::ptrdiff_t row_stride;
  std::ptrdiff_t token_stride;
  const void* bitmask;  // int32
  std::ptrdiff_t bitmask_stride;
  std::ptrdiff_t bitmask_words;  // negative where there is no bitmask
  const void* slots;             // int64, contiguous, or null
  std::int32_t* status;          // one for each state row, then one for slots that name no row
  std::int32_t fill_token;
  std::size_t threads;  // at most
};

// One value for each row of a batch.
struct Column {
  void* first;
  std::ptrdiff_t stride;
};

// Both return whether any row failed.

// Tokens are int64. Log-probabilities are float32, or null.
bool step(const Tables& tables, const Batch& batch, Column tokens, Column logprobs);

// `out` is contiguous, with a row of vocab_size for each row of the batch.
bool probabilities(const Tables& tables, const Batch& batch, float* out);

// A rough cost, in logits read: about ten to a nanosecond.
std::size_t work_of(const Tables& tables, const Batch& batch);

}  // namespace atom_fast::sampling
