// A row's best logit and its mass, from one pass over memory.
//
// The row is taken in blocks that stay in the first cache. Each is read for its best logit, and
// again for exponentials relative to the best so far. When that rises, the sum so far is scaled
// down. Sums have one order, the same for every width of vector.

namespace {

#include "simd/floats.inl"
#include "simd/total.inl"

using Type = simd::FloatType;

// A group is added as a tree of floats, and the groups in double, so a long tail is not lost.
constexpr int kTerms = 8;
constexpr int kGroup = kTerms * Total::kStride;
constexpr int kBlock = 32 * kGroup;
constexpr int kCacheLine = 64;
constexpr float kLog2E = 1.44269504f;

// One degree less than exp2_series, and in three parts that do not wait for each other: the wait is
// what limits the loop. The fit is within a relative 1e-7 before rounding.
inline Floats short_series(Floats rest) {
  const Floats square = rest * rest;
  const Floats high = 0.00132647291f * rest + 0.00967151264f;
  const Floats middle = 0.0555073374f * rest + 0.240222421f;
  return (high * square + middle) * square + (0.693146978f * rest + 1.0f);
}

#if ATOM_FAST_VECTOR_BYTES == 64

// A vector holds an even term in its lower half, and the next term in its upper half.
constexpr int kVectors = kTerms / 2;

template <Type kType>
inline void load_terms(const char* group, int, Floats (&terms)[kVectors]) {
  for (int pair = 0; pair < kVectors; ++pair) {
    const char* from = group + pair * kLanes * simd::size_of(kType);
    if constexpr (kType == Type::kBfloat16) {
      // Even logits make the even term, as in narrower vectors.
      const Uints both = Uints(_mm512_broadcast_i32x8(load_lanes<__m256i>(from)));
      terms[pair] = Floats((both << Uints((kLaneNumbers < 8) & 16)) & 0xFFFF0000);
    } else {
      terms[pair] = load_widened<kType>(from);
    }
  }
}

// The tree's last addition joins the even terms to the odd ones.
inline void add_terms(Total& total, int, const Floats (&terms)[kVectors]) {
  const Floats halves = fold_vectors<kVectors>(terms, Sum{});
  total.add(_mm512_extractf32x8_ps(halves, 0) + _mm512_extractf32x8_ps(halves, 1));
}

#else

constexpr int kVectors = kTerms;

// The logits of a group that go to the running sums from `position` on.
template <Type kType>
inline void load_terms(const char* group, int position, Floats (&terms)[kTerms]) {
  if constexpr (kType == Type::kBfloat16) {
    // Neighbours share a lane, so widening takes no shuffle.
    for (int pair = 0; pair < kTerms / 2; ++pair) {
      const Uints both = load_lanes<Uints>(group + (pair * Total::kStride + position) * 4);
      terms[2 * pair] = Floats(both << 16);
      terms[2 * pair + 1] = Floats(both & 0xFFFF0000);
    }
  } else {
    for (int term = 0; term < kTerms; ++term) {
      const int first = term * Total::kStride + position;
      terms[term] = load_widened<kType>(group + first * simd::size_of(kType));
    }
  }
}

inline void add_terms(Total& total, int position, const Floats (&terms)[kVectors]) {
  total.add(position, fold_vectors<kVectors>(terms, Sum{}));
}

#endif

// NaN if any logit is.
template <Type kType>
float best_of(const char* block, int count) {
  Floats best = splat(-INFINITY);
  Ints nans = {};
  for (int first = 0; first < count; first += kGroup) {
    for (int position = 0; position < Total::kStride; position += kLanes) {
      Floats terms[kVectors];
      load_terms<kType>(block + first * simd::size_of(kType), position, terms);
      for (int term = 0; term < kVectors; term += 2)
        nans |= either_nan(terms[term], terms[term + 1]);
      best = larger(fold_vectors<kVectors>(terms, Largest{}), best);
    }
  }
  return lane_bits(nans) ? NAN : fold_lanes(best, Largest{});
}

// A token weighs 2 ** this. It stops where the weight is 0, so that their product is never NaN.
inline Floats power_of(Floats logits, float best, float scale) {
  return larger((logits - best) * scale, splat(-127));
}

// Memory is idle while the exponentials run, so the `upcoming` block is fetched meanwhile.
template <Type kType, bool kScaled>
void weigh(const char* block, int count, float scale, const char* upcoming, Mass& mass) {
  constexpr int kBytes = simd::size_of(kType);
  const float best = mass.best;
  Total total, moment;
  for (int first = 0; first < count; first += kGroup) {
    for (int line = 0; line < kGroup * kBytes; line += kCacheLine) {
      __builtin_prefetch(upcoming + first * kBytes + line);
    }
    for (int position = 0; position < Total::kStride; position += kLanes) {
      Floats terms[kVectors];
      load_terms<kType>(block + first * kBytes, position, terms);
      if constexpr (kScaled) {
        Floats products[kVectors];
        for (int term = 0; term < kVectors; ++term) {
          const Floats power = power_of(terms[term], best, scale);
          terms[term] = exp2_of_bounded<0, short_series>(power);
          products[term] = terms[term] * power;
        }
        add_terms(moment, position, products);
      } else {
        for (Floats& term : terms) term = exp2_lanes<0, short_series>((term - best) * kLog2E);
      }
      add_terms(total, position, terms);
    }
  }
  mass.total += total.value();
  if constexpr (kScaled) mass.moment += kLn2 * moment.value();
}

// Copies logits side by side, and fills their last group with -inf. Returns the new count.
template <Type kType>
int gather(const char* from, std::ptrdiff_t step, int count, char* to) {
  constexpr int kBytes = simd::size_of(kType);
  constexpr std::uint32_t kNothing =  // its low bytes, which come first on every target
      kType == Type::kFloat32 ? 0xFF800000 : (kType == Type::kFloat16 ? 0xFC00 : 0xFF80);
  if (step == kBytes) {
    std::memcpy(to, from, count * kBytes);
  } else {
    for (int index = 0; index < count; ++index) {
      std::memcpy(to + index * kBytes, from + index * step, kBytes);
    }
  }
  for (; count % kGroup; ++count) std::memcpy(to + count * kBytes, &kNothing, kBytes);
  return count;
}

// Every gap so far falls by the same amount when the best logit rises.
inline Mass raised(const Mass& mass, float best, double inverse_temperature) {
  if (mass.best == -INFINITY) return {best, 0, 0};
  const double shift = (double(mass.best) - best) * inverse_temperature, factor = std::exp(shift);
  return {best, mass.total * factor, (mass.moment + mass.total * shift) * factor};
}

template <Type kType, bool kScaled>
Mass mass_as(const LogitRow& row, float scale) {
  constexpr int kBytes = simd::size_of(kType);
  char gathered[kBlock * kBytes];
  Mass mass{-INFINITY, 0, 0};
  for (std::ptrdiff_t first = 0; first < row.size; first += kBlock) {
    int count = std::min<std::ptrdiff_t>(kBlock, row.size - first);
    const char* block = row.first + first * row.step;
    const bool in_place = row.step == kBytes && count % kGroup == 0;
    if (!in_place) {
      count = gather<kType>(block, row.step, count, gathered);
      block = gathered;
    }
    const float best = best_of<kType>(block, count);
    if (!(best < INFINITY)) return {NAN, 0, 0};
    if (best == -INFINITY) continue;
    if (best > mass.best) mass = raised(mass, best, kScaled ? scale * kLn2 : 1);
    const bool followed = in_place && first + 2 * kBlock <= row.size;
    weigh<kType, kScaled>(block, count, scale, followed ? block + kBlock * kBytes : block, mass);
  }
  return mass;
}

template <bool kScaled>
Mass mass_at(const LogitRow& row, float scale) {
  if (row.type == Type::kFloat32) return mass_as<Type::kFloat32, kScaled>(row, scale);
  if (row.type == Type::kFloat16) return mass_as<Type::kFloat16, kScaled>(row, scale);
  return mass_as<Type::kBfloat16, kScaled>(row, scale);
}

Mass mass_of(const LogitRow& row) { return mass_at<false>(row, kLog2E); }

#include "nats/gradient.inl"

}  // namespace

const Kernels kKernels = {mass_of, mass_at<true>, write_gradient};
