// The vector part of token_nats and token_logprobs, for one row. kernels.inl is its body.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "simd/float_types.h"
#include "simd/isa.h"

namespace atom_fast::nats {

constexpr double kLn2 = 0.6931471805599453;

struct LogitRow {
  const char* first;
  simd::FloatType type;
  std::ptrdiff_t size;
  std::ptrdiff_t step;  // in bytes
};

// A token's gap is (logit - best) / temperature, and `scale` is log2(e) / temperature.
// Unless `best` is finite, the row is no distribution.
struct Mass {
  float best;
  double total;   // the sum of exp(gap)
  double moment;  // the sum of gap * exp(gap)
};

// With power = (logit - best) * scale, a logit's gradient is inverse_temperature times
// 2 ** power * (per_power * power + constant), to which the target's adds `at_target`.
struct Slope {
  float best, scale, inverse_temperature;
  float per_power, constant, at_target;
  std::ptrdiff_t target;
};

struct Kernels {
  Mass (*mass_of)(const LogitRow& row);  // at temperature 1, and without the moment
  Mass (*scaled_mass_of)(const LogitRow& row, float scale);
  void (*write_gradient)(const LogitRow& row, const Slope& slope, char* out);
};

#include "simd/dispatch.inl"

}  // namespace atom_fast::nats
