#include "invariance/kernels.h"

#define ATOM_FAST_VECTOR_BYTES 16
namespace atom_fast::invariance::baseline {
#include "invariance/kernels.inl"
}
