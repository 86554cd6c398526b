// A sampling step on a batch of rows. atom_fast/reference/sampler.py defines the right answer.
#pragma once

#include <cstddef>
#include <cstdint>

#include "sampling/masks.h"
#include "sampling/report.h"
#include "sampling/rows.h"
#include "simd/float_types.h"

namespace atom_fast::sampling {

// One value for each position, or none if `first` is null.
struct Column {
  void* first;
  std::ptrdiff_t stride;
};

// A report for each position, or none if `logprobs` is null. All are contiguous.
struct Reports {
  Mode mode;
  std::size_t top;     // at most kMaxTop
  void* logprobs;      // float32
  void* entropy;       // float32
  void* top_tokens;    // int64, with `top` columns
  void* top_logprobs;  // float32, with `top` columns
};

// `size` tokens for each row of logits, up to its first -1.
struct Drafts {
  const void* tokens = nullptr;  // int64, contiguous
  std::size_t size = 0;
};

// As in atom_fast/_contract/request.py. Strides count elements, and no pointer need be aligned.
//
// A row that records has a position before each of its drafts and one after the last, and each
// output but `counts` has a value for each position. Any other row draws once, after its drafts.
struct Request {
  std::size_t rows = 0;
  const void* logits = nullptr;
  simd::FloatType type{};
  std::ptrdiff_t row_stride = 0;
  std::ptrdiff_t position_stride = 0;
  std::ptrdiff_t token_stride = 1;
  const void* bitmask = nullptr;  // int32
  std::ptrdiff_t bitmask_stride = 0;
  std::ptrdiff_t bitmask_position_stride = 0;
  std::ptrdiff_t bitmask_words = -1;  // negative where there is no bitmask
  const void* slots = nullptr;        // int64, contiguous
  Drafts drafts;

  Column tokens{};                 // int64
  Column logprobs{};               // float32
  float* probabilities = nullptr;  // contiguous, with vocab_size columns
  void* kept = nullptr;            // int32, contiguous, with a column for each word
  Reports reports{};               // needs `tokens`
  Column counts{};                 // int64, the tokens that each row recorded
  bool record = false;

  std::int32_t* status = nullptr;  // one for each state row, then one for slots that name no row
  std::int32_t fill_token = 0;
  std::size_t threads = 1;  // at most

  std::size_t positions() const { return record ? drafts.size + 1 : 1; }
};

// Returns whether any row failed.
bool run(const Tables& tables, const Request& request);

std::int64_t slot_of(const Request& request, std::size_t index);
std::int64_t draft_of(Drafts drafts, std::size_t index, std::size_t place);  // -1 past the end
Bitmask bitmask_of(const Request& request, std::ptrdiff_t index, std::ptrdiff_t place);

// Adds a token to the view and not to the row, as histories.h describes.
Status look_ahead(const Tables& tables, std::size_t slot, RowView& row, std::int64_t token);

// A rough cost of the request, in logits read: about ten to a nanosecond.
std::size_t work_of(const Tables& tables, const Request& request);

}  // namespace atom_fast::sampling
