// The byte classes of format.h, a vector at a time.

inline Bytes newlines(Bytes bytes) { return Bytes((bytes == '\n') | (bytes == '\r')); }
inline Bytes blanks(Bytes bytes) { return Bytes((bytes == ' ') | (bytes == '\t')); }
inline Bytes digits(Bytes bytes) { return in_range<'0', '9'>(bytes); }
inline Bytes letters(Bytes bytes) { return in_range<'a', 'z'>(bytes | 32); }
inline Bytes continuations(Bytes bytes) { return in_range<0x80, 0xBF>(bytes); }

inline Bytes punctuation(Bytes bytes) {
  return in_range<'!', '~'>(bytes) & ~(digits(bytes) | letters(bytes));
}

inline Bytes class_transitions(Bytes previous, Bytes bytes) {
  return (letters(previous) & digits(bytes)) | (digits(previous) & letters(bytes));
}
