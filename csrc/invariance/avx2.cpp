#include "invariance/kernels.h"

#ifdef ATOM_FAST_X86
#define ATOM_FAST_VECTOR_BYTES 32
ATOM_FAST_BEGIN_AVX2
namespace atom_fast::invariance::avx2 {
#include "invariance/kernels.inl"
}
ATOM_FAST_END_TARGET
#endif
