#include "head/kernels.h"

#define ATOM_FAST_VECTOR_BYTES 16
namespace atom_fast::head::baseline {
#include "head/kernels.inl"
}
