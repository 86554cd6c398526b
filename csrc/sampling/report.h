// What a step says of one row's distribution. atom_fast/reference/report.py defines it.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

namespace atom_fast::sampling {

enum class Mode { kRaw = 0, kScaled = 1, kProcessed = 2 };

constexpr std::size_t kMaxTop = 1024;

struct Report {
  struct Listed {
    std::int32_t token;
    float logprob;
  };

  Report(Mode mode, std::size_t top) : mode(mode), top(top) {}

  const Mode mode;
  const std::size_t top;  // at most kMaxTop

  // NaN until they are found, and for good if the logits have no softmax.
  float logprob = NAN;
  float entropy = NAN;
  std::size_t count = 0;
  Listed listed[kMaxTop];  // the first `count`, best first
};

}  // namespace atom_fast::sampling
