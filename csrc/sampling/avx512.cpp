#include "sampling/kernels.h"

#ifdef ATOM_FAST_X86
// The gain is from 32 registers and from masks. Sums keep their order only up to 8 lanes.
#define ATOM_FAST_VECTOR_BYTES 32
ATOM_FAST_BEGIN_AVX512
namespace atom_fast::sampling::avx512 {
#include "sampling/kernels.inl"
}
ATOM_FAST_END_TARGET
#endif
