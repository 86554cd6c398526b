#include "atoms/kernels.h"

#ifdef ATOM_FAST_X86
#define ATOM_FAST_VECTOR_BYTES 32
// The loops that gain from 64 bytes have a form of their own, which this selects.
#define ATOM_FAST_WIDE_ATOMS 1
ATOM_FAST_BEGIN_AVX512
namespace atom_fast::atoms::avx512 {
#include "atoms/kernels.inl"
}
ATOM_FAST_END_TARGET
#endif
