#include "invariance/kernels.h"

#ifdef ATOM_FAST_X86
#define ATOM_FAST_VECTOR_BYTES 64
ATOM_FAST_BEGIN_AVX512
namespace atom_fast::invariance::avx512 {
#include "invariance/kernels.inl"
}
ATOM_FAST_END_TARGET
#endif
