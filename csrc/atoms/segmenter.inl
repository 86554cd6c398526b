// The vector segmenter. It turns bytes into bitmaps, and then spends a few operations a span
// where the rules spend them a byte. What the bitmaps cannot decide goes to segment_bytewise.

void segment_single_bytes(const Settings& settings, Text text, Cursor& cursor, Cuts& cuts) {
  const std::size_t first = cursor.start;
  const std::size_t count = (text.size - first) / kVectorBytes * kVectorBytes;
  cuts.make_room(count);
  std::int64_t* ends = cuts.ends.data() + cuts.count;
  Boundary* codes = cuts.codes.data() + cuts.count;
  for (std::size_t span = 0; span < count; ++span) ends[span] = first + span + 1;
  // Linguistic mode ends no span on punctuation before its second byte.
  const signed char punctuation_step = settings.eager ? kMaxSpan - kPunctuation : 0;
  for (std::size_t span = 0; span < count; span += kVectorBytes) {
    const Bytes bytes = load<Bytes>(text.bytes + first + span);
    const Bytes steps = (newlines(bytes) & static_cast<signed char>(kMaxSpan - kNewline)) |
                        (punctuation(bytes) & punctuation_step);
    store(codes + span, static_cast<signed char>(kMaxSpan) - steps);
  }
  cuts.count += count;
  cursor = Cursor::empty_at(first + count);
}

void segment_vectors(const Settings& settings, Text text, Cursor& cursor, Cuts& cuts) {
  if (settings.max_span == 1) {
    segment_single_bytes(settings, text, cursor, cuts);
  } else if (settings.eager) {
    segment_eager(settings, text, cursor, cuts);
  } else if (settings.max_span <= LinguisticWalk::kLongestSpan) {
    LinguisticWalk(settings, text, cursor, cuts).run();
  }
}
