// A row's gradient, from one read of its logits and one write. Part of nats/kernels.inl.

#include "simd/narrow.inl"

inline Floats gradient_lanes(Floats logits, const Slope& slope, float extra) {
  const Floats power = power_of(logits, slope.best, slope.scale);
  const Floats weight = exp2_of_bounded<0, short_series>(power);
  // Last, as a tiny temperature would make the terms infinite where their sum is 0.
  return (weight * (slope.per_power * power + slope.constant) + extra) * slope.inverse_temperature;
}

// `slope` is a copy, so that no store can be taken to change it.
template <Type kType>
void write_block(const char* block, int count, const Slope slope, char* out) {
  constexpr int kBytes = simd::size_of(kType);
#pragma GCC unroll 4
  for (int first = 0; first < count; first += kLanes) {
    const Floats logits = load_widened<kType>(block + first * kBytes);
    store_narrowed<kType>(out + first * kBytes, gradient_lanes(logits, slope, -0.0f));
  }
}

template <Type kType>
void write_gradient_as(const LogitRow& row, const Slope& slope, char* out) {
  constexpr int kBytes = simd::size_of(kType);
  char staged[kBlock * kBytes];
  const std::ptrdiff_t in_place = row.step == kBytes ? row.size / kGroup * kGroup : 0;
  for (std::ptrdiff_t first = 0; first < in_place; first += kBlock) {
    const int count = std::min<std::ptrdiff_t>(kBlock, in_place - first);
    write_block<kType>(row.first + first * kBytes, count, slope, out + first * kBytes);
  }
  for (std::ptrdiff_t first = in_place; first < row.size; first += kBlock) {
    const int count = std::min<std::ptrdiff_t>(kBlock, row.size - first);
    const int padded = gather<kType>(row.first + first * row.step, row.step, count, staged);
    write_block<kType>(staged, padded, slope, staged);
    std::memcpy(out + first * kBytes, staged, count * kBytes);
  }
  // The target's two terms nearly cancel if it is likely, so they are added before it is rounded.
  const Floats chosen = splat(simd::read_float(row.first + slope.target * row.step, kType));
  store_narrowed<kType>(staged, gradient_lanes(chosen, slope, slope.at_target));
  std::memcpy(out + slope.target * kBytes, staged, kBytes);
}

void write_gradient(const LogitRow& row, const Slope& slope, char* out) {
  if (row.type == Type::kFloat32) return write_gradient_as<Type::kFloat32>(row, slope, out);
  if (row.type == Type::kFloat16) return write_gradient_as<Type::kFloat16>(row, slope, out);
  return write_gradient_as<Type::kBfloat16>(row, slope, out);
}
