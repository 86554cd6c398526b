// Spans to ids.

// Sixteen bytes to as many ids.
inline void widen(const std::uint8_t* from, Id* to) {
#if ATOM_FAST_VECTOR_BYTES == 32
  store(to, _mm256_cvtepu8_epi16(load<__m128i>(from)));
#else
  using Wide = Id __attribute__((vector_size(32)));
  store(to, __builtin_convertvector(load<UnsignedBytes>(from), Wide));
#endif
}

// Copies kStep bytes whatever a span's length, so that few spans take the branch. The marker and
// the next span overwrite the surplus.
template <std::size_t kStep>
void write_spans(const std::uint8_t* bytes, std::size_t start, const std::int64_t* ends,
                 const Boundary* codes, std::size_t count, Id* out) {
  static_assert(kStep <= kIdSlack);
  for (std::size_t span = 0; span < count; ++span) {
    const std::size_t length = ends[span] - start;
    std::size_t at = 0;
    do {
      for (std::size_t part = 0; part < kStep; part += 16) {
        widen(bytes + start + at + part, out + at + part);
      }
    } while (unlikely((at += kStep) < length));
    out[length] = marker_of(codes[span]);
    out += length + 1;
    start += length;
  }
}

void write_ids(const std::uint8_t* bytes, const Cuts& cuts, std::size_t first, std::size_t last,
               Id* __restrict out) {
  const std::size_t start = cuts.start_of(first), count = last - first;
  const std::size_t size = cuts.start_of(last) - start;
  const Boundary* codes = cuts.codes.data() + first;
  if (size == count) {
    for (std::size_t span = 0; span < count; ++span) {
      out[2 * span] = bytes[start + span];
      out[2 * span + 1] = marker_of(codes[span]);
    }
  } else if (size < 8 * count) {
    write_spans<16>(bytes, start, cuts.ends.data() + first, codes, count, out);
  } else {
    write_spans<32>(bytes, start, cuts.ends.data() + first, codes, count, out);
  }
}

// A pass for each code, since adding to a counter for each span would wait on the last addition.
void count_markers(const Cuts& cuts, MarkerCounts& counts) {
  const Boundary* codes = cuts.codes.data();
  const std::size_t whole = cuts.count / kVectorBytes * kVectorBytes;
  for (signed char code = kWhitespace; code <= kEos; ++code) {
    std::size_t found = std::count(codes + whole, codes + cuts.count, code);
    for (std::size_t at = 0; at < whole; at += kVectorBytes) {
      found += count_bits(lane_bits(Bytes(load<Bytes>(codes + at) == code)));
    }
    counts[code - kWhitespace] += found;
  }
}
