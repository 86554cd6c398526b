// Plain text: ASCII letters, digits and blanks, and all other scripts, as UTF-8 that may stop
// inside a character. Most tokens are plain, and most wide-open places in a grammar take all plain
// text.
#pragma once

#include <cstdint>

namespace atom_fast::grammar {

// Where a reader of UTF-8 is. After E0, ED, F0 and F4 the next byte has a narrower range.
enum Spelling : std::uint8_t {
  kBetween,
  kOneMore,
  kTwoMore,
  kThreeMore,
  kE0,
  kED,
  kF0,
  kF4,
  kNotPlain
};

constexpr Spelling spell(Spelling before, std::uint8_t byte) {
  const auto within = [byte](int first, int last, Spelling after) {
    return first <= byte && byte <= last ? after : kNotPlain;
  };
  switch (before) {
    case kBetween:
      if (byte == ' ' || (byte >= '0' && byte <= '9')) return kBetween;
      if (byte < 0xC2) return (byte | 32) >= 'a' && (byte | 32) <= 'z' ? kBetween : kNotPlain;
      if (byte < 0xE0) return kOneMore;
      if (byte < 0xF0) return byte == 0xE0 ? kE0 : byte == 0xED ? kED : kTwoMore;
      return byte == 0xF0 ? kF0 : byte == 0xF4 ? kF4 : within(0xF1, 0xF3, kThreeMore);
    case kOneMore:
      return within(0x80, 0xBF, kBetween);
    case kTwoMore:
      return within(0x80, 0xBF, kOneMore);
    case kThreeMore:
      return within(0x80, 0xBF, kTwoMore);
    case kE0:
      return within(0xA0, 0xBF, kOneMore);
    case kED:
      return within(0x80, 0x9F, kOneMore);
    case kF0:
      return within(0x90, 0xBF, kTwoMore);
    case kF4:
      return within(0x80, 0x8F, kTwoMore);
    default:
      return kNotPlain;
  }
}

}  // namespace atom_fast::grammar
