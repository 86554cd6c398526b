// One row of logits, laid out so that any word of it can be loaded whole.
#pragma once

#include <cstddef>

#include "sampling/rows.h"
#include "sampling/workspace.h"
#include "simd/float_types.h"

namespace atom_fast::sampling {

class Logits {
 public:
  // `stride` is in elements. Unless it is 1, the row is copied to the workspace.
  Logits(const char* first, simd::FloatType type, std::ptrdiff_t stride, std::size_t size,
         Workspace& workspace);

  simd::FloatType type() const { return type_; }
  std::size_t whole_words() const { return whole_words_; }

  const char* word(std::size_t index) const {
    return index < whole_words_ ? first_ + index * kWord * simd::size_of(type_) : last_word_;
  }

  float at(std::size_t token) const {
    return simd::read_float(first_ + token * simd::size_of(type_), type_);
  }

 private:
  const char* first_;
  simd::FloatType type_;
  std::size_t whole_words_;
  // A padded copy, because the tensor may end where the row does.
  char last_word_[kWord * sizeof(float)] = {};
};

}  // namespace atom_fast::sampling
