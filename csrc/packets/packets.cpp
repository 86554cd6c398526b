#include "packets/packets.h"

#include <stdexcept>
#include <utility>

#include "packets/kernels.h"
#include "sampling/step.h"

namespace atom_fast::packets {
namespace {

Kernel* active_kernel() {
#ifdef ATOM_FAST_X86
  if (simd::active_isa() >= simd::Isa::kAvx512) return avx512::draw_byte;
  if (simd::active_isa() >= simd::Isa::kAvx2) return avx2::draw_byte;
#endif
  return baseline::draw_byte;
}

Header with_key(Header header, Key key) {
  header.seed = key.seed;
  header.step = key.step;
  header.stream = key.stream;
  return header;
}

}  // namespace

Drawer::Drawer(const Header& length_header, const Header& byte_header, std::size_t longest,
               std::vector<float> biases, std::vector<std::uint8_t> moves)
    : length_header_(length_header),
      byte_header_(byte_header),
      longest_(longest),
      biases_(std::move(biases)),
      moves_(std::move(moves)) {
  const bool fit = longest_ > 0 && !moves_.empty() && moves_.size() == biases_.size() &&
                   *std::max_element(moves_.begin(), moves_.end()) < moves_.size() / kBytes;
  if (!fit) throw std::invalid_argument("the packet sampler's tables have the wrong shapes");
  length_header_.has_permitted = 0;
  std::fill_n(workspace_.plain.data(), workspace_.words, ~0u);
}

Drawn Drawer::draw_length(const Rows& logits, Key key,
                          const std::vector<std::size_t>& excluded) const {
  Header header = with_key(length_header_, key);
  // Nothing is recorded, but a row with no room for a token draws none.
  std::int32_t history[2] = {}, status[2] = {};
  std::int64_t index = 0;
  sampling::Request request;
  request.rows = 1;
  request.logits = logits.first;
  request.type = logits.type;
  request.token_stride = logits.stride;
  request.tokens = {&index, 1};
  request.status = status;
  std::vector<std::uint32_t> allowed;
  if (!excluded.empty()) {
    allowed.assign(sampling::words_for(longest_), ~0u);
    for (std::size_t length : excluded) {
      allowed.at((length - 1) / kWord) &= ~(1u << (length - 1) % kWord);
    }
    request.bitmask = allowed.data();
    request.bitmask_words = allowed.size();
  }
  sampling::run({1, longest_, &header, nullptr, history, 2, nullptr, 0}, request);
  return {Status(status[0]), std::int32_t(index + 1)};
}

Status Drawer::draw_bytes(const Rows& logits, Key key, std::size_t state, std::size_t length,
                          std::string_view excluded, std::string& packet) {
  if (length > longest_ || state >= moves_.size() / kBytes) {
    throw std::invalid_argument("the packet's length or state is out of range");
  }
  for (std::uint8_t byte : packet) state = moves_[state * kBytes + byte];
  packet.reserve(length);
  Kernel* const draw_byte = active_kernel();
  Header header = with_key(byte_header_, key);
  float narrowed[kBytes];
  while (packet.size() < length) {
    const std::ptrdiff_t place = packet.size();
    const char* row = static_cast<const char*>(logits.first) +
                      place * logits.row_stride * simd::size_of(logits.type);
    if (logits.stride != 1) {
      row = Logits(row, logits.type, logits.stride, kBytes, workspace_).word(0);
    }
    const float* biases = &biases_[state * kBytes];
    if (!excluded.empty()) {
      std::copy_n(biases, kBytes, narrowed);
      for (std::uint8_t byte : std::exchange(excluded, {})) narrowed[byte] = -INFINITY;
      biases = narrowed;
    }
    header.stream = key.stream + 1 + place;
    const Drawn drawn = draw_byte(header, row, logits.type, biases, workspace_);
    if (drawn.status != Status::kOk) return drawn.status;
    packet.push_back(drawn.value);
    state = moves_[state * kBytes + drawn.value];
  }
  return Status::kOk;
}

}  // namespace atom_fast::packets
