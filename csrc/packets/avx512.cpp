#include "packets/kernels.h"

#ifdef ATOM_FAST_X86
// As wide as the sampler, whose filters and noise it uses.
#define ATOM_FAST_VECTOR_BYTES 32
ATOM_FAST_BEGIN_AVX512
namespace atom_fast::packets::avx512 {
#include "packets/kernels.inl"
}
ATOM_FAST_END_TARGET
#endif
