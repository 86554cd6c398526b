// One instruction set's kernels. Each part builds on those above it.

namespace {

#include "simd/bytes.inl"

#include "atoms/classes.inl"

#include "atoms/bitmaps.inl"
#include "atoms/eager.inl"
#include "atoms/features.inl"
#include "atoms/ids.inl"
#include "atoms/linguistic.inl"
#include "atoms/segmenter.inl"

}  // namespace

const Kernels kKernels = {segment_vectors, write_rows, follow_contexts, write_ids, count_markers};
