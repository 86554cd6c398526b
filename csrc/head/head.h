// An output head's logits. atom_fast/reference/head.py defines their bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "simd/float_types.h"

namespace atom_fast::head {

// Up to here, a row's products of bytes add up within an int32.
constexpr std::size_t kMaxWidth = 1 << 16;

// Rows that we own are padded with zeros to a multiple of this many columns.
constexpr std::size_t kPadding = 64;
constexpr std::size_t padded(std::size_t width) {
  return (width + kPadding - 1) / kPadding * kPadding;
}

struct alignas(kPadding) Line {
  char bytes[kPadding];
};

// Contiguous rows, which need not be aligned.
struct Matrix {
  const char* first;
  simd::FloatType type;
  std::size_t rows, width;
  std::ptrdiff_t stride;  // in bytes

  const char* row(std::size_t index) const { return first + std::ptrdiff_t(index) * stride; }
  std::size_t row_bytes() const { return width * simd::size_of(type); }
};

struct Head {
  Matrix weights;    // a row for each token
  const char* bias;  // contiguous float32, or null
  float scale;       // above 0
  float softcap;     // 0 for none
};

// `count` ascending tokens: those listed, or else those from `first` on.
struct Tokens {
  const std::int32_t* listed;
  std::size_t first, count;

  std::size_t operator[](std::size_t index) const {
    return listed ? listed[first + index] : first + index;
  }
};

// A hidden state, and where its logits go.
struct Query {
  const float* hidden;  // padded
  float* logits;        // by token
};

// Hidden states as padded floats, each with its row of the contiguous `logits`.
class Queries {
 public:
  Queries(const Matrix& hidden, float* logits, std::size_t vocab_size);

  const std::vector<Query>& all() const { return all_; }

 private:
  std::vector<Line> floats_;
  std::vector<Query> all_;
};

// Writes each query's logit for each of the tokens, and no others.
void multiply(const Head& head, const std::vector<Query>& queries, Tokens tokens,
              std::size_t threads);

}  // namespace atom_fast::head
