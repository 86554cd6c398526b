// The byte classes of format.h, a vector at a time.

inline Bytes newlines(Bytes bytes) { return any_of<'\n', '\r'>(bytes); }
inline Bytes blanks(Bytes bytes) { return any_of<' ', '\t'>(bytes); }
inline Bytes spaces(Bytes bytes) { return any_of<'\n', '\r', ' ', '\t'>(bytes); }
inline Bytes digits(Bytes bytes) { return in_range<'0', '9'>(bytes); }
inline Bytes letters(Bytes bytes) { return in_range<'a', 'z'>(bytes | 32); }
inline Bytes continuations(Bytes bytes) { return in_range<0x80, 0xBF>(bytes); }

inline Bytes punctuation(Bytes bytes) {
  return in_range<'!', '~'>(bytes) & ~(digits(bytes) | letters(bytes));
}

inline Bytes breaks(Bytes bytes) { return spaces(bytes) | punctuation(bytes); }

// 1 for a letter, -1 for a digit, else 0: a letter-digit pair has opposite signs.
inline Bytes alphanumeric_signs(Bytes bytes) { return digits(bytes) - letters(bytes); }
