#include "sampling/kernels.h"

#define ATOM_FAST_VECTOR_BYTES 16
namespace atom_fast::sampling::baseline {
#include "sampling/kernels.inl"
}
