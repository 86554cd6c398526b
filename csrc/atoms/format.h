// The constants of atomizer-v1-byte-span: byte classes, boundary codes and settings.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

namespace atom_fast::atoms {

enum Boundary : std::uint8_t {
  kNoBoundary,
  kWhitespace,
  kPunctuation,
  kNewline,
  kClassTransition,
  kMaxSpan,
  kEos,
  kGenerated,
};

enum class ByteClass : std::uint8_t {
  kSpace,
  kDigit,
  kAlpha,
  kControl,
  kPunctuation,
  kContinuation,
  kOther,
};

constexpr bool is_newline(std::uint8_t byte) { return byte == '\n' || byte == '\r'; }
constexpr bool is_blank(std::uint8_t byte) { return byte == ' ' || byte == '\t'; }
constexpr bool is_continuation(std::uint8_t byte) { return (byte & 0xC0) == 0x80; }

template <typename Rule>
constexpr auto byte_table(Rule rule) {
  std::array<decltype(rule(0)), 256> table{};
  for (int byte = 0; byte < 256; ++byte) table[byte] = rule(byte);
  return table;
}

inline constexpr auto kClassOf = byte_table([](std::uint8_t byte) {
  if (is_newline(byte) || is_blank(byte)) return ByteClass::kSpace;
  if (byte >= '0' && byte <= '9') return ByteClass::kDigit;
  if ((byte | 32) >= 'a' && (byte | 32) <= 'z') return ByteClass::kAlpha;
  if (byte < 32) return ByteClass::kControl;
  if (byte < 127) return ByteClass::kPunctuation;
  return is_continuation(byte) ? ByteClass::kContinuation : ByteClass::kOther;
});

// The label of a span by its last byte, `otherwise` for a byte that names none.
constexpr auto label_table(Boundary otherwise) {
  return byte_table([otherwise](std::uint8_t byte) {
    if (is_newline(byte)) return kNewline;
    if (is_blank(byte)) return kWhitespace;
    return kClassOf[byte] == ByteClass::kPunctuation ? kPunctuation : otherwise;
  });
}

// Indexed by whether the span ended for a reason of its own, and then by its last byte.
inline constexpr std::array<std::array<Boundary, 256>, 2> kLabelOf = {
    label_table(kMaxSpan), label_table(kClassTransition)};

// Whether a byte can be a reason to end a span only if it is not the span's first.
inline constexpr auto kNeedsEarlierByte = byte_table([](std::uint8_t byte) -> std::uint8_t {
  return kLabelOf[true][byte] == kWhitespace || kLabelOf[true][byte] == kClassTransition;
});

// How many continuation bytes should follow a byte.
inline constexpr auto kContinuationsWanted = byte_table([](std::uint8_t byte) -> std::uint8_t {
  if (byte < 0xC2 || byte > 0xF4) return 0;
  return byte < 0xE0 ? 1 : byte < 0xF0 ? 2 : 3;
});

struct Settings {
  std::size_t max_span = 32;
  double phase_period = 256.0;
  bool eager = false;

  // max(2, floor(3k / 4)), written so that it cannot overflow.
  std::size_t soft_span() const { return std::max<std::size_t>(2, max_span - (max_span + 3) / 4); }
};

struct Text {
  const std::uint8_t* bytes = nullptr;
  std::size_t size = 0;
};

}  // namespace atom_fast::atoms
