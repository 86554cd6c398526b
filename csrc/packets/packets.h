// The draws of a packet: its length, and its bytes. atom_fast/reference/packets.py defines them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "sampling/rows.h"
#include "sampling/workspace.h"
#include "simd/float_types.h"

namespace atom_fast::packets {

using sampling::Header;
using sampling::Status;
using sampling::Workspace;

constexpr int kBytes = 256;

struct Drawn {
  Status status;
  std::int32_t value = 0;
};

// The length is drawn on `stream`, and byte i on stream + 1 + i.
struct Key {
  std::uint64_t seed;
  std::int64_t step;
  std::int64_t stream;
};

// Strides count elements, and `first` need not be aligned.
struct Rows {
  const void* first;
  simd::FloatType type;
  std::ptrdiff_t row_stride, stride;
};

// For one thread at a time. It holds nothing of a stream, so a failed draw has nothing to undo.
class Drawer {
 public:
  // The bytes walk an automaton. Both of its tables are [states, 256]: what is added to each logit
  // in that state, where -inf is a mask, and the state that follows.
  Drawer(const Header& length_header, const Header& byte_header, std::size_t longest,
         std::vector<float> biases, std::vector<std::uint8_t> moves);

  // From one row of `longest` logits, and none of `excluded`.
  Drawn draw_length(const Rows& logits, Key key, const std::vector<std::size_t>& excluded) const;

  // Adds to `packet` until it has `length` bytes, or a row fails. `state` is the one before the
  // packet, and the first new byte is none of `excluded`.
  Status draw_bytes(const Rows& logits, Key key, std::size_t state, std::size_t length,
                    std::string_view excluded, std::string& packet);

 private:
  Header length_header_, byte_header_;
  std::size_t longest_;
  std::vector<float> biases_;
  std::vector<std::uint8_t> moves_;
  Workspace workspace_{sampling::words_for(kBytes)};
};

}  // namespace atom_fast::packets
