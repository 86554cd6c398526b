#include "nats/kernels.h"

#define ATOM_FAST_VECTOR_BYTES 16
namespace atom_fast::nats::baseline {
#include "nats/kernels.inl"
}
