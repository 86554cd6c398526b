// Code points to UTF-8, quickly where most are ASCII.
#pragma once

#include <cstring>
#include <stdexcept>

#include "atoms/format.h"

namespace atom_fast::atoms {

struct SurrogateError : std::invalid_argument {
  SurrogateError() : std::invalid_argument("a surrogate has no UTF-8 form") {}
};

template <typename Point>
constexpr std::size_t kLongestUtf8 = std::min<std::size_t>(sizeof(Point) + 1, 4);

inline std::uint8_t* put_utf8(std::uint32_t point, std::uint8_t* out) {
  const auto six_bits = [point](int shift) { return 0x80 | (point >> shift & 63); };
  if (point < 0x80) {
    *out++ = point;
    return out;
  }
  if (point < 0x800) {
    *out++ = 0xC0 | point >> 6;
  } else if (point < 0x10000) {
    if (point >= 0xD800 && point <= 0xDFFF) throw SurrogateError();
    *out++ = 0xE0 | point >> 12;
    *out++ = six_bits(6);
  } else {
    *out++ = 0xF0 | point >> 18;
    *out++ = six_bits(12);
    *out++ = six_bits(6);
  }
  *out++ = six_bits(0);
  return out;
}

// Points are looked at this many at a time, to pick the simplest loop that suits them all.
constexpr std::size_t kUtf8Group = 32;

// All the bits that are set in any point of a group.
template <typename Point>
Point bits_in_group(const Point* points) {
  std::uint64_t bits = 0;
  for (std::size_t at = 0; at < kUtf8Group; at += sizeof bits / sizeof(Point)) {
    std::uint64_t word;
    std::memcpy(&word, points + at, sizeof word);
    bits |= word;
  }
  for (std::size_t shift = 32; shift >= 8 * sizeof(Point); shift /= 2) bits |= bits >> shift;
  return static_cast<Point>(bits);
}

// For points below U+0800. It has no branch, which every blank between words would mispredict.
template <typename Point>
std::uint8_t* put_short_group(const Point* points, std::uint8_t* out) {
  std::uint8_t pairs[kUtf8Group][2], sizes[kUtf8Group];
  for (std::size_t at = 0; at < kUtf8Group; ++at) {
    const Point point = points[at];
    pairs[at][0] = point < 0x80 ? point : 0xC0 | point >> 6;
    pairs[at][1] = 0x80 | (point & 63);
    sizes[at] = point < 0x80 ? 1 : 2;
  }
  for (std::size_t at = 0; at < kUtf8Group; out += sizes[at++]) std::memcpy(out, pairs[at], 2);
  return out;
}

// `buffer` needs kLongestUtf8 bytes for each point.
template <typename Point>
Text to_utf8(const Point* __restrict points, std::size_t count, std::uint8_t* __restrict buffer) {
  std::uint8_t* out = buffer;
  for (; count >= kUtf8Group; count -= kUtf8Group, points += kUtf8Group) {
    const std::uint32_t bits = bits_in_group(points);
    if (bits < 0x80) {
      std::uint8_t bytes[kUtf8Group];
      std::copy_n(points, kUtf8Group, bytes);
      out = std::copy_n(bytes, kUtf8Group, out);
    } else if (bits < 0x800) {
      out = put_short_group(points, out);
    } else {
      for (std::size_t at = 0; at < kUtf8Group; ++at) out = put_utf8(points[at], out);
    }
  }
  for (std::size_t at = 0; at < count; ++at) out = put_utf8(points[at], out);
  return {buffer, static_cast<std::size_t>(out - buffer)};
}

}  // namespace atom_fast::atoms
