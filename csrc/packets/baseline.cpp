#include "packets/kernels.h"

#define ATOM_FAST_VECTOR_BYTES 16
namespace atom_fast::packets::baseline {
#include "packets/kernels.inl"
}
