// The types that logits come in. Each widens to a float exactly.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace atom_fast::simd {

enum class FloatType { kFloat32, kFloat16, kBfloat16 };

constexpr std::ptrdiff_t size_of(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }

template <typename To, typename From>
inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float widen_float16(std::uint32_t bits) {
  const std::uint32_t magnitude = bits & 0x7FFF;
  const std::uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  const float size = magnitude < 0x400 ? magnitude * 0x1p-24f
                                       : bit_cast<float>((magnitude << 13) + (rebias << 23));
  return bits & 0x8000 ? -size : size;
}

// A tensor made from a byte buffer need not be aligned, hence the copies.
inline float read_float(const char* from, FloatType type) {
  if (type == FloatType::kFloat32) {
    float value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }
  std::uint16_t bits;
  std::memcpy(&bits, from, sizeof bits);
  if (type == FloatType::kFloat16) return widen_float16(bits);
  return bit_cast<float>(std::uint32_t{bits} << 16);
}

}  // namespace atom_fast::simd
