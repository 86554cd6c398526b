#include "atoms/kernels.h"

#define ATOM_FAST_VECTOR_BYTES 16
namespace atom_fast::atoms::baseline {
#include "atoms/kernels.inl"
}
