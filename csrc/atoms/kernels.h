// What each instruction set compiles, and the headers that its .inl files rely on.
#pragma once

#include <cmath>
#include <cstring>

#include "atoms/features.h"
#include "atoms/ids.h"
#include "atoms/segmenter.h"
#include "simd/isa.h"

namespace atom_fast::atoms {

// Text is classified this many bytes at a time, so that it and its bitmaps stay in the L1 cache.
constexpr std::size_t kBlockBytes = 16384;

struct Kernels {
  // Starts from an empty cursor two or more bytes into the text, and may stop short of its end.
  void (*segment)(const Settings&, Text, Cursor&, Cuts&);
  void (*write_features)(const Settings&, const Packets&, const Phases&, Memory&, float* rows,
                         std::uint8_t* levels);
  void (*follow_context)(const Packets&, Memory&, Context* contexts, std::uint8_t* levels);
  // The bytes and markers of spans [first, last). Both `bytes` and `out` need kIdSlack to spare.
  void (*write_ids)(const std::uint8_t* bytes, const Cuts&, std::size_t first, std::size_t last,
                    Id* out);
  void (*count_markers)(const Cuts&, MarkerCounts&);
};

#include "simd/dispatch.inl"

}  // namespace atom_fast::atoms
