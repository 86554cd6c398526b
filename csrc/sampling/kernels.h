// The vector part of a step, for one row. kernels.inl is its body.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "sampling/contenders.h"
#include "sampling/logits.h"
#include "sampling/penalties.h"
#include "sampling/report.h"
#include "sampling/rows.h"
#include "sampling/workspace.h"
#include "simd/float_types.h"
#include "simd/isa.h"

namespace atom_fast::sampling {

// Where a row's results go; null for those not wanted. A failed row writes none of them.
struct Wanted {
  std::int32_t* token;
  float* logprob;        // of the token
  float* probabilities;  // zeros on entry
  char* kept;            // words of bits, which are zeros on entry
  Report* report;        // needs `token`
};

// Expects the workspace as mark_allowed and mark_edited leave it.
using Kernel = Status(const RowView& row, const Logits& logits, Workspace& workspace,
                      Wanted wanted);

// The raw or scaled report for a token that was not drawn. It needs nothing in the workspace.
using ReportKernel = void(const RowView& row, const Logits& logits, std::int32_t token,
                          Workspace& workspace, Report& report);

namespace baseline {
Kernel sample_row;
ReportKernel report_row;
}  // namespace baseline

namespace avx2 {
Kernel sample_row;
ReportKernel report_row;
}  // namespace avx2

namespace avx512 {
Kernel sample_row;
ReportKernel report_row;
}  // namespace avx512

}  // namespace atom_fast::sampling
