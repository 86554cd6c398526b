// Feature rows. Every sum has one fixed order, whatever the vector width, so that all instruction
// sets give the same bits.

using Floats = float __attribute__((vector_size(kVectorBytes)));
using FloatBits = std::uint32_t __attribute__((vector_size(kVectorBytes)));
using FourDoubles = double __attribute__((vector_size(32)));
constexpr std::size_t kFloatLanes = kVectorBytes / sizeof(float);

inline void clear(float* floats, std::size_t count) {
  Floats zeros{};
  asm("" : "+m"(zeros));  // Or the compiler swaps these stores for a slower string instruction.
#pragma GCC unroll 72
  for (std::size_t at = 0; at < count; at += kFloatLanes) store(floats + at, zeros);
}

// n * entropy = n log n - sum(count log count). Negated last, so that zero comes out as -0.
inline float entropy_of(std::int64_t weight, std::size_t size) {
  weight -= kCountTables.weight[size];
  return -static_cast<float>(weight * kCountTables.entropy_scale[size]);
}

// Writes the share of each byte that occurs into zeroed `shares`, and returns the entropy column.
// A byte's share is stored each time it is met, and the last store is the right one: that is
// cheaper than 256 divisions, most of them of zero.
inline float histogram(Text packet, float* shares) {
  if (packet.size == 1) {
    shares[packet.bytes[0]] = 1;
    return -0.0f;
  }
  if (packet.size > CountTables::kLongest) return histogram_of_long_packet(packet, shares);
  alignas(kVectorBytes) std::uint8_t counts[256];
  clear(reinterpret_cast<float*>(counts), sizeof counts / sizeof(float));
  const float* share_of = kCountTables.share[packet.size];
  std::int64_t weight = 0;
  for (std::size_t at = 0; at < packet.size; ++at) {
    const std::size_t byte = packet.bytes[at];
    const std::size_t count = counts[byte];
    counts[byte] = count + 1;
    shares[byte] = share_of[count + 1];
    weight += kCountTables.weight_step[count];
  }
  return entropy_of(weight, packet.size);
}

// The shares summed by low nibble.
inline Context nibble_shares(Text packet, const float* shares) {
  Context sums;
  if (packet.size == 1) {
    static constexpr float kSlidingOne[31] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1};
    for (std::size_t lane = 0; lane < 16; lane += kFloatLanes) {
      store(&sums[lane], load<Floats>(kSlidingOne + 15 - packet.bytes[0] % 16 + lane));
    }
    return sums;
  }
  for (std::size_t lane = 0; lane < 16; lane += kFloatLanes) {
    Floats parts[4];
    for (std::size_t part = 0; part < 4; ++part) {
      const float* from = shares + 16 * part + lane;
      parts[part] = ((load<Floats>(from) + load<Floats>(from + 64)) + load<Floats>(from + 128)) +
                    load<Floats>(from + 192);
    }
    store(&sums[lane], ((parts[0] + parts[1]) + parts[2]) + parts[3]);
  }
  return sums;
}

inline void update_context(Context& context, const Context& nibbles) {
  for (std::size_t lane = 0; lane < 16; lane += kFloatLanes) {
    // An unused nibble decays to 3, 2 or 1 times the smallest float, which 0.85 rounds back to
    // itself. Such lanes skip the multiplication: on denormals it can take a hundred cycles.
    const FloatBits old = load<FloatBits>(&context[lane]);
    const FloatBits settled = old & FloatBits((old >> 2) == 0);
    const FloatBits decayed = FloatBits(Floats(old ^ settled) * 0.85f) | settled;
    store(&context[lane], Floats(decayed) + 0.15f * load<Floats>(&nibbles[lane]));
  }
}

[[gnu::always_inline]] inline double dot(const Context& left, const Context& right) {
  FourDoubles products[4];
  for (std::size_t part = 0; part < 4; ++part) {
    const float *a = &left[4 * part], *b = &right[4 * part];
    products[part] = FourDoubles{a[0], a[1], a[2], a[3]} * FourDoubles{b[0], b[1], b[2], b[3]};
  }
  const FourDoubles sums = (products[0] + products[1]) + (products[2] + products[3]);
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

inline float similarity(const Context& nibbles, const Context& context) {
  const double squares = dot(nibbles, nibbles) * dot(context, context);
  if (!(squares > 1e-24)) return 0.5f;
  return static_cast<float>((dot(nibbles, context) / std::sqrt(squares) + 1) / 2);
}

inline std::uint8_t level_of(Boundary code, bool has_punctuation, bool has_line_feed) {
  const int for_punctuation = 1 + ((code == kPunctuation) | has_punctuation);
  return for_punctuation | 3 * ((code == kNewline) | has_line_feed);
}

struct ClassCounts {
  std::size_t spaces = 0, digits = 0, letters = 0, punctuation = 0, below_32 = 0;
  std::size_t changes = 0;  // Adjacent bytes of different class.
  bool has_line_feed = false;

  std::uint8_t level(Boundary code) const { return level_of(code, punctuation, has_line_feed); }
};

// `text_end` says how far it is safe to read past the packet.
[[gnu::always_inline]] inline ClassCounts count_classes(Text packet, const std::uint8_t* text_end) {
  if (packet.size == 1) {
    const std::uint8_t byte = packet.bytes[0];
    const ByteClass kind = kClassOf[byte];
    return {kind == ByteClass::kSpace,
            kind == ByteClass::kDigit,
            kind == ByteClass::kAlpha,
            kind == ByteClass::kPunctuation,
            byte < 32,
            0,
            byte == '\n'};
  }
  ClassCounts counts;
  for (std::size_t at = 0; at < packet.size; at += kVectorBytes) {
    const std::uint8_t* from = packet.bytes + at;
    const std::size_t width = std::min(kVectorBytes, packet.size - at);
    std::uint8_t padded[kVectorBytes];
    if (unlikely(text_end - from < static_cast<std::ptrdiff_t>(kVectorBytes))) {
      store(padded, Bytes{});
      from = static_cast<const std::uint8_t*>(std::memcpy(padded, from, width));
    }
    const Bytes bytes = load<Bytes>(from);
    const LaneBits inside = low_bits(width);
    const LaneBits space = lane_bits(spaces(bytes)) & inside;
    const LaneBits digit = lane_bits(digits(bytes)) & inside;
    const LaneBits letter = lane_bits(letters(bytes)) & inside;
    const LaneBits mark = lane_bits(punctuation(bytes)) & inside;
    const LaneBits low = lane_bits(in_range<0, 31>(bytes)) & inside;
    const LaneBits control = low & ~space;
    const LaneBits continuation = lane_bits(continuations(bytes));
    counts.spaces += count_bits(space);
    counts.digits += count_bits(digit);
    counts.letters += count_bits(letter);
    counts.punctuation += count_bits(mark);
    counts.below_32 += count_bits(low);
    counts.has_line_feed |= (lane_bits(Bytes(bytes == '\n')) & inside) != 0;
    // Three bits number the seven classes. The class changes where any of them does.
    const LaneBits ones = space | letter | control;
    const LaneBits twos = digit | letter | continuation;
    const LaneBits fours = mark | control | continuation;
    const LaneBits changes = (ones ^ ones >> 1) | (twos ^ twos >> 1) | (fours ^ fours >> 1);
    counts.changes += count_bits(changes & inside >> 1);
    if (at) counts.changes += kClassOf[packet.bytes[at - 1]] != kClassOf[packet.bytes[at]];
  }
  return counts;
}

// Rounding a quotient of small integers to double and then to float gives the float quotient.
inline float ratio(std::size_t count, std::size_t of) {
  if (of <= CountTables::kLongest) return kCountTables.share[of][count];
  return static_cast<float>(static_cast<double>(count) / static_cast<double>(of));
}

inline void write_class_shares(const ClassCounts& counts, std::size_t length, float* row) {
  row[kShareColumns] = ratio(counts.spaces, length);
  row[kShareColumns + 1] = ratio(counts.digits, length);
  row[kShareColumns + 2] = ratio(counts.letters, length);
  row[kShareColumns + 3] = ratio(counts.punctuation, length);
  row[kShareColumns + 4] = ratio(counts.below_32, length);
  row[kClassChangeColumn] = ratio(counts.changes, length - (length > 1));
}

inline void write_outer_bytes(Text packet, float* row) {
  const std::uint8_t first = packet.bytes[0], last = packet.bytes[packet.size - 1];
  row[kFirstNibbleColumns + first / 16] = 1;
  row[kLastNibbleColumns + last / 16] = 1;
  row[kFirstByteColumn] = kCountTables.over_255[first];
  row[kLastByteColumn] = kCountTables.over_255[last];
}

inline Text packet_at(const Packets& packets, std::size_t index) {
  const std::size_t start = index ? packets.ends[index - 1] : 0;
  return {packets.text.bytes + start, packets.ends[index] - start};
}

// The columns that depend on the packet alone. Returns its level.
inline std::uint8_t write_own_columns(Text packet, Boundary code, const std::uint8_t* text_end,
                                      float* row) {
  clear(row, kLengthColumn);
  row[kEntropyColumn] = histogram(packet, row);
  const ClassCounts counts = count_classes(packet, text_end);
  write_class_shares(counts, packet.size, row);
  write_outer_bytes(packet, row);
  const std::uint8_t level = counts.level(code);
  row[kLevelColumn] = kCountTables.over_3[level];
  row[kBoundaryColumn] = kCountTables.over_7[code];
  return level;
}

inline void write_context_columns(Text packet, Context& context, float* row) {
  const Context nibbles = nibble_shares(packet, row);
  row[kSimilarityColumn] = similarity(nibbles, context);
  for (std::size_t lane = 0; lane < 16; lane += kFloatLanes) {
    store(row + kContextColumns + lane, load<Floats>(&context[lane]));
  }
  update_context(context, nibbles);
}

// Rows are fetched this far ahead, so that waiting for memory overlaps the work.
constexpr std::size_t kLookAhead = 4;

[[gnu::always_inline]] inline void prefetch_row(const float* row) {
#pragma GCC unroll 20
  for (std::size_t at = 0; at < kFeatureDim; at += 16) __builtin_prefetch(row + at, 1);
}

// A vector load that covers a recent small store waits for it to reach the cache. So shares are
// summed by nibble this many packets after they were written.
constexpr std::size_t kLag = 2;

[[maybe_unused]] void write_rows(const Settings& settings, const Packets& packets,
                                 const Phases& phases, Memory& memory, float* rows,
                                 std::uint8_t* levels) {
  const std::uint8_t* text_end = packets.text.bytes + packets.text.size;
  const double max_span = static_cast<double>(settings.max_span);
  Context context = memory.context;
  std::int64_t length = memory.previous_length;
  float relative_length = static_cast<float>(length / max_span);
  for (std::size_t index = 0; index < packets.count + kLag; ++index) {
    if (index >= kLag) {
      const std::size_t earlier = index - kLag;
      write_context_columns(packet_at(packets, earlier), context, rows + earlier * kFeatureDim);
    }
    if (index >= packets.count) continue;
    const Text packet = packet_at(packets, index);
    float* row = rows + index * kFeatureDim;
    if (index + kLookAhead < packets.count) prefetch_row(row + kLookAhead * kFeatureDim);
    levels[index] = write_own_columns(packet, packets.codes[index], text_end, row);
    store(row + kSineColumn, phases.wave(packets.position + (packet.bytes - packets.text.bytes)));
    row[kPreviousLengthColumn] = relative_length;
    length = packet.size;
    row[kLengthColumn] = relative_length = static_cast<float>(length / max_span);
  }
  memory = {context, length};
}

void follow_contexts(const Packets& packets, Memory& memory, Context* contexts,
                     std::uint8_t* levels) {
  const std::uint8_t* text_end = packets.text.bytes + packets.text.size;
  Memory running = memory;
  for (std::size_t index = 0; index < packets.count; ++index) {
    const Text packet = packet_at(packets, index);
    alignas(64) float shares[256];
    clear(shares, 256);
    histogram(packet, shares);
    if (contexts) {
      contexts[index] = running.context;
      levels[index] = count_classes(packet, text_end).level(packets.codes[index]);
    }
    update_context(running.context, nibble_shares(packet, shares));
    running.previous_length = packet.size;
  }
  memory = running;
}
