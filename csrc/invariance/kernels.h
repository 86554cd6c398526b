// A model's operations, each with one order of arithmetic whatever the shape, the threads or the
// instruction set. atom_fast/reference/invariance.py defines their bits.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "head/kernels.h"

namespace atom_fast::invariance {

using simd::FloatType;

// Four dimensions, of which the last is contiguous. A row is one run along that.
struct Tensor {
  char* data;
  FloatType type;
  std::array<std::size_t, 4> shape;
  std::array<std::ptrdiff_t, 3> strides;  // in bytes, and 0 where the size is 1

  std::size_t rows() const { return shape[0] * shape[1] * shape[2]; }
  std::size_t width() const { return shape[3]; }

  char* at(std::ptrdiff_t first, std::ptrdiff_t second, std::ptrdiff_t third) const {
    return data + first * strides[0] + second * strides[1] + third * strides[2];
  }
  char* row(std::size_t index) const {
    return at(index / shape[2] / shape[1], index / shape[2] % shape[1], index % shape[2]);
  }
};

// Every tensor named `out` is contiguous.
struct Projection {
  Tensor weight;
  std::optional<Tensor> bias;
  Tensor out;
};

struct Norm {
  std::optional<Tensor> weight, bias;
  double epsilon;
  double offset;  // added to the weight
  bool centres;
};

struct Attention {
  Tensor queries, keys, values;  // [rows, heads, positions, size]
  std::optional<Tensor> mask;    // [rows, heads, queries, keys], with any of the first three 1
  bool is_boolean;               // Else the mask is added to the scores.
  bool is_causal;                // Without a mask: query i sees the keys up to i.
  double scale;
  double softcap;  // 0 for none
};

enum class Function { kSilu, kGelu, kTanhGelu, kQuickGelu, kCos, kSin, kHeadTanh };

struct Kernels {
  // Weights are [outputs, inputs], or transposed.
  void (*project)(const Tensor& in, const std::vector<Projection>&, bool transposed,
                  std::size_t threads);
  // `out` is [rows, queries, heads, size].
  void (*attend)(const Attention&, const Tensor& out, std::size_t threads);
  void (*normalize)(const Tensor& in, const Norm&, const Tensor& out, std::size_t threads);
  void (*rotate)(const Tensor& in, const Tensor& cos, const Tensor& sin, const Tensor& out,
                 std::size_t threads);
  void (*apply)(Function, const Tensor& in, const Tensor& out, std::size_t threads);
  void (*combine)(const Tensor& a, const Tensor& b, bool multiplies, const Tensor& out,
                  std::size_t threads);
};

#include "simd/dispatch.inl"

constexpr std::size_t parts_of(std::size_t count, std::size_t size) {
  return (count + size - 1) / size;
}

// Calls work(first, end) on runs of items, a few for each thread. `effort` is one item's, in
// multiply-adds. Little work stays on this thread.
template <typename Work>
void for_runs(std::size_t items, std::size_t effort, std::size_t threads, const Work& work) {
  constexpr std::size_t kLeastShared = 1 << 16, kLongWork = 1 << 25;
  if (!items) return;
  const bool shares = threads > 1 && items * effort >= kLeastShared;
  // More runs even the threads out, but each starts with nothing fetched.
  const std::size_t runs = threads * (items * effort < kLongWork ? 2 : 8);
  const std::size_t size = shares ? parts_of(items, runs) : items;
  team_for(parts_of(items, size), threads, [&](std::size_t run) {
    const head::KeepingSubnormals guard;
    work(run * size, std::min(items, (run + 1) * size));
  });
}

}  // namespace atom_fast::invariance
