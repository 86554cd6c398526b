// One instruction set's kernels. Each part builds on those above it.

namespace {

#include "simd/bytes.inl"

#include "atoms/classes.inl"
#ifdef ATOM_FAST_WIDE_ATOMS
#include "atoms/wide_classes.inl"
#endif

#include "atoms/bitmaps.inl"
#include "atoms/eager.inl"
#include "atoms/features.inl"
#include "atoms/ids.inl"
#include "atoms/linguistic.inl"
#include "atoms/segmenter.inl"
#ifdef ATOM_FAST_WIDE_ATOMS
#include "atoms/wide_features.inl"
#endif

}  // namespace

#ifdef ATOM_FAST_WIDE_ATOMS
const Kernels kKernels = {segment_vectors, write_wide_rows, follow_wide_contexts, write_ids,
                          count_markers};
#else
const Kernels kKernels = {segment_vectors, write_rows, follow_contexts, write_ids, count_markers};
#endif
