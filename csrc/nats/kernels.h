// The vector part of token_nats, for one row. kernels.inl is its body.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "simd/float_types.h"
#include "simd/isa.h"

namespace atom_fast::nats {

struct LogitRow {
  const char* first;
  simd::FloatType type;
  std::ptrdiff_t size;
  std::ptrdiff_t step;  // in bytes
};

// `total` is the sum of exp(logit - best). Unless `best` is finite, the row is no distribution.
struct Mass {
  float best;
  double total;
};

using Kernel = Mass(const LogitRow& row);

namespace baseline {
Kernel mass_of;
}

namespace avx2 {
Kernel mass_of;
}

}  // namespace atom_fast::nats
