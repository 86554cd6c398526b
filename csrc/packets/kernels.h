// The vector part of a packet: one byte. kernels.inl is its body.
#pragma once

#include "packets/packets.h"
#include "sampling/kernels.h"

namespace atom_fast::packets {

using sampling::kWord;
using sampling::Logits;
using sampling::words_for;

// Draws from 256 contiguous logits plus `biases`, where a bias of -inf is a mask. The workspace
// must have every byte plain.
using Kernel = Drawn(const Header& header, const char* logits, simd::FloatType type,
                     const float* biases, Workspace& workspace);

namespace baseline {
Kernel draw_byte;
}

namespace avx2 {
Kernel draw_byte;
}

namespace avx512 {
Kernel draw_byte;
}

}  // namespace atom_fast::packets
