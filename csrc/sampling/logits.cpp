#include "sampling/logits.h"

#include <cstring>

namespace atom_fast::sampling {
namespace {

template <std::ptrdiff_t kBytes>
void gather(const char* from, std::ptrdiff_t stride, std::ptrdiff_t size, char* to) {
  for (std::ptrdiff_t index = 0; index < size; ++index) {
    std::memcpy(to + index * kBytes, from + index * stride * kBytes, kBytes);
  }
}

}  // namespace

Logits::Logits(const char* first, simd::FloatType type, std::ptrdiff_t stride, std::size_t size,
               Workspace& workspace)
    : first_(first), type_(type), whole_words_(size / kWord) {
  const std::size_t bytes = simd::size_of(type);
  if (stride != 1) {
    (bytes == 4 ? gather<4> : gather<2>)(first, stride, size, workspace.gathered.data());
    first_ = workspace.gathered.data();
  }
  std::memcpy(last_word_, first_ + whole_words_ * kWord * bytes, size % kWord * bytes);
}

}  // namespace atom_fast::sampling
