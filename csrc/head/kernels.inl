namespace {

// clang-format off: each part needs those above it.
#include "simd/floats.inl"
#include "head/arithmetic.inl"
#include "head/tiles.inl"
#include "head/product.inl"
#include "head/bounds.inl"
#include "head/fill.inl"
// clang-format on

}  // namespace

const Kernels kKernels = {multiply_part, bound_part, fill_part};
