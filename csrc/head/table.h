// An int8 copy of a head's weights, which gives an upper bound on each logit.
//
// Take a token's row w and a hidden state x. Any mean row m, typical state t and positive column
// scales c are valid, and good ones make the bound tight. With * for elementwise products, write
//
//     (w - m) * c = s q + e          q has bytes, s is the token's step, e is what rounding left
//     (x - t) / c = y = sum_k a_k p_k + r      p_k has bytes too, for one or two planes k
//
// Then w.x = w.t + m.(x - t) + (s q + e).y
//          = w.t + m.(x - t) + s sum_k a_k (q.p_k) + e.y + s q.r
//         <= offset + shift  + s sum_k a_k (q.p_k) + |e| |y| + |s q| |r|     by Cauchy-Schwarz,
//
// where q.p_k is exact in an int32. Three kinds of rounding come on top:
//
// 1. The logit is the float32 product, not w.x. Each term passes through at most n = width / 16 + 5
//    roundings, so it is off by at most n 2^-24 (1 + 2^-11) |w| |x|, plus 2^-133 for underflow.
// 2. The factors are computed in double, where nothing overflows or underflows, and sums of 2^16
//    terms are off by 2^-36 of the product of their norms. `kDoubleSlack` covers that.
// 3. The bound is summed in float32, in under 16 operations. So each term is raised by
//    `kFloatSlack` = 32 x 2^-24 of its size. The middle one is at most |s q| sum_k |a_k p_k|, so
//    its share joins |r|. Factors are at least `kTiny`, which also joins the shift, to cover
//    underflow.
//
// All that assumes no overflow, so a state is refused unless its norms times the table's stay
// below `kHuge`. That refuses NaN and infinity too, and leaves every product finite.
// Adding the bias and scaling are monotone as rounded, and bounds.inl allows for the soft cap.
#pragma once

#include <cmath>
#include <cstdlib>
#include <memory>
#include <optional>
#include <vector>

#include "head/head.h"

namespace atom_fast::head {

constexpr double kDoubleSlack = 0x1p-34, kFloatSlack = 0x1p-19, kTiny = 0x1p-100, kHuge = 0x1p100;

// m, t and c, padded with 0, 0 and 1.
struct Centring {
  std::vector<double> mean_row, typical_state, column_scales;
};

// A hidden state's factors of the bound.
struct Probe {
  std::vector<Line> planes[2];  // p_k
  float steps[2];               // a_k
  std::int32_t corrections[2];  // 128 sum(p_k), as the table holds q + 128
  float shift, norm, residue;   // m.(x - t), |y| and |r|
  float rounding;               // the factor of |w|
  float* bounds;                // by token
};

class Table {
 public:
  Table(const Matrix& weights, Centring centring, std::size_t threads);

  bool fits(const Matrix& weights) const;

  // None if the state has no bound.
  std::optional<Probe> probe(Query query, int planes) const;

  // Writes upper bounds for the tokens.
  void bound(const Head& head, const std::vector<Probe>& probes, int planes, Tokens tokens,
             std::size_t threads) const;

  std::uint8_t* row(std::size_t token) const { return bytes_.get() + token * padded(width); }

  const std::size_t tokens, width;
  const simd::FloatType type;
  const Centring centring;
  // By token: w.t, s, |e|, |s q| and |w|.
  std::vector<float> offsets, steps, errors, sizes, norms;

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  std::unique_ptr<std::uint8_t, Free> bytes_;
  double largest_ = 1;  // of the factors by token
};

// A float at least as large, with the slack that the float32 sum needs.
inline float raised(double value) { return value + std::abs(value) * kFloatSlack + kTiny; }

}  // namespace atom_fast::head
