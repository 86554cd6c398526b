// Functions of one number. They work in double, so that a float result is rounded about once, and
// with no fused multiply-add, which the baseline lacks.

constexpr int kDoubles = kLanes / 2;

using Doubles = double __attribute__((vector_size(8 * kDoubles)));
using Bits = std::uint64_t __attribute__((vector_size(8 * kDoubles)));
using HalfFloats = float __attribute__((vector_size(4 * kDoubles)));

inline Doubles load_doubles(const float* from) {
#if ATOM_FAST_VECTOR_BYTES == 64
  return _mm512_cvtps_pd(load_lanes<HalfFloats>(from));
#elif ATOM_FAST_VECTOR_BYTES == 32
  return _mm256_cvtps_pd(load_lanes<HalfFloats>(from));
#else
  return Doubles{from[0], from[1]};
#endif
}

inline void store_doubles(float* to, Doubles lanes) {
  store_lanes(to, __builtin_convertvector(lanes, HalfFloats));
}

// NaN stays NaN.
inline Doubles at_least(Doubles x, double least) { return x < least ? least - Doubles{} : x; }
inline Doubles at_most(Doubles x, double most) { return x > most ? most - Doubles{} : x; }

// The highest power comes first.
template <std::size_t kCount>
inline Doubles polynomial(const double (&terms)[kCount], Doubles x) {
  Doubles value = terms[0] - Doubles{};
  for (std::size_t each = 1; each < kCount; ++each) value = value * x + terms[each];
  return value;
}

// Adding this rounds to a whole number, and leaves it in the low bits.
constexpr double kRounder = 0x1.8p52;

// Within a relative 1e-11, for powers within 700 of zero.
inline Doubles exp_of_bounded(Doubles power) {
  constexpr double kTaylor[] = {1. / 362880, 1. / 40320, 1. / 5040, 1. / 720, 1. / 120,
                                1. / 24,     1. / 6,     1. / 2,    1,        1};
  const Doubles rounded = power * 1.4426950408889634 + kRounder;
  const Doubles rest = power - (rounded - kRounder) * 0.6931471805599453;
  return polynomial(kTaylor, rest) * Doubles((Bits(rounded) + 1023) << 52);
}

inline Doubles exp_of(Doubles power) { return exp_of_bounded(at_most(at_least(power, -700), 700)); }
inline Doubles tanh_of(Doubles x) { return 1 - 2 / (1 + exp_of(x + x)); }
inline Doubles times_sigmoid(Doubles x, Doubles z) { return x / (1 + exp_of(-z)); }

inline Doubles gelu(Doubles x) {
  // A least-squares fit of the normal tail over exp(-x * x / 2) * t, within a relative 3e-10.
  constexpr double kFit[] = {-0.008941883464233, 0.04657111713511, -0.08210847145186,
                             0.03906180031448,   0.01655408339,    -0.007102637719401,
                             0.0656874042744,    0.05422879215776, 0.08342440411182,
                             0.09312113069416,   0.09977004485156, 0.09973421557146};
  const Doubles t = 4 / (4 + (x < 0 ? -x : x));
  const Doubles tail = exp_of(x * x * -0.5) * t * polynomial(kFit, t);
  return x * (x < 0 ? tail : 1 - tail);
}

// The sine of x plus so many quarter turns. Pi / 2 is taken off in parts whose multiples are exact
// up to 2 ** 24 turns.
inline Doubles sine(Doubles x, int quarters) {
  constexpr double kOdd[] = {-1. / 39916800, 1. / 362880, -1. / 5040, 1. / 120, -1. / 6, 1};
  constexpr double kEven[] = {1. / 479001600, -1. / 3628800, 1. / 40320, -1. / 720,
                              1. / 24,        -1. / 2,       1};
  const Doubles rounded = x * 0.6366197723675814 + kRounder, turns = rounded - kRounder;
  const Doubles rest =
      x - turns * 0x1.921fb54p0 - turns * 0x1.10b461p-30 - turns * 0x1.a62633145c06ep-58;
  const Bits quarter = Bits(rounded) + quarters;
  const Doubles square = rest * rest;
  const Doubles value =
      (quarter & 1) != 0 ? polynomial(kEven, square) : polynomial(kOdd, square) * rest;
  return Doubles(Bits(value) ^ ((quarter & 2) << 62));
}

// In place, on a padded row.
inline void apply_to_row(Function function, float* row, std::size_t width) {
  const auto each = [=](const auto& of) {
    for (std::size_t at = 0; at < width; at += kDoubles) {
      store_doubles(row + at, of(load_doubles(row + at)));
    }
  };
  switch (function) {
    case Function::kSilu:
      return each([](Doubles x) { return times_sigmoid(x, x); });
    case Function::kGelu:
      return each([](Doubles x) { return gelu(x); });
    case Function::kTanhGelu:
      return each([](Doubles x) {
        return times_sigmoid(x, (x + x * x * x * 0.044715) * 1.5957691216057308);
      });
    case Function::kQuickGelu:
      return each([](Doubles x) { return times_sigmoid(x, x * 1.702); });
    case Function::kCos:
      return each([](Doubles x) { return sine(x, 1); });
    case Function::kSin:
      return each([](Doubles x) { return sine(x, 0); });
    case Function::kHeadTanh:
      for (std::size_t at = 0; at < width; at += kLanes) {
        store_lanes(row + at, tanh_lanes(load_lanes(row + at)));
      }
  }
}
