namespace {

using head::padded, head::Tokens;

// clang-format off: each part needs those above it.
#include "simd/floats.inl"
#include "simd/narrow.inl"
#include "head/arithmetic.inl"
#include "head/tiles.inl"
#include "invariance/rows.inl"
#include "invariance/functions.inl"
#include "invariance/by_row.inl"
#include "invariance/weighted_rows.inl"
#include "invariance/products.inl"
#include "invariance/panels.inl"
#include "invariance/attention.inl"
// clang-format on

}  // namespace

const Kernels kKernels = {project, attend, normalize, rotate, apply, combine};
