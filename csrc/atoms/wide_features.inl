// Feature rows made in registers, with the bits that features.inl gives. AVX-512 only.
//
// For each low nibble and each high one, a 32-bit lane marks the places in the packet that have it.
// A byte value's places are the AND of its two nibbles' lanes, so one population count gives 16
// columns of the histogram. There is no loop over bytes, and each line of a row is stored once.

//
// Rows are made in batches, in three short loops. In one long loop, each packet's chain of
// dependent steps would fill the processor's queues and keep the next packet waiting.

// Transposes each 8 bytes as a matrix of bits: bit j of byte i becomes bit 7 - i of byte j.
[[gnu::always_inline]] inline __m512i transpose_bits(__m512i bytes) {
  return _mm512_gf2p8affine_epi64_epi8(_mm512_set1_epi64(0x8040201008040201), bytes, 0);
}

// Place p of 32 is bit p ^ 7 of a lane, as transpose_bits leaves it.
struct NibblePlaces {
  __m512i low, high;
};

// For the first 32 places of a packet, or the second.
[[gnu::always_inline]] inline NibblePlaces nibble_places(__m512i bytes, std::uint64_t inside,
                                                         int half) {
  // One copy of the bytes turns nibbles 0-7 into a bit each, and the other nibbles 8-15.
  alignas(64) static constexpr auto kBitOf =
      byte_table([](std::uint8_t at) constexpr -> std::uint8_t {
        return at % 16 / 8 == at / 32 ? 1 << at % 8 : 0;
      });
  alignas(64) static constexpr auto kByNibble =
      byte_table([](std::uint8_t at) constexpr -> std::uint8_t {
        return at / 32 * 32 + at % 4 * 8 + at / 4 % 8;
      });
  const __m512i twice =
      half ? _mm512_shuffle_i64x2(bytes, bytes, 0xEE) : _mm512_shuffle_i64x2(bytes, bytes, 0x44);
  const auto places = [](__m512i nibbles, __mmask64 present) {
    const __m512i bits =
        _mm512_maskz_shuffle_epi8(present, load<__m512i>(&kBitOf), nibbles & _mm512_set1_epi8(15));
    return _mm512_permutexvar_epi8(load<__m512i>(&kByNibble), transpose_bits(bits));
  };
  const std::uint64_t present = static_cast<std::uint32_t>(inside >> 32 * half);
  return {places(twice, present << 32 | present), places(_mm512_srli_epi32(twice, 4), -1)};
}

// For 16 bytes, the places that hold the same byte.
[[gnu::always_inline]] inline __m512i places_of(__m512i bytes, const NibblePlaces& places) {
  return _mm512_permutexvar_epi32(bytes, places.low) &
         _mm512_permutexvar_epi32(_mm512_srli_epi32(bytes, 4), places.high);
}

[[gnu::always_inline]] inline __m512i look_up(const void* table_of_32, __m512i indices) {
  const char* table = static_cast<const char*>(table_of_32);
  return _mm512_permutex2var_epi32(load<__m512i>(table), indices, load<__m512i>(table + 64));
}

[[gnu::always_inline]] inline __m512 one_hot(unsigned lane) {
  alignas(64) static constexpr auto kRows =
      byte_table([](std::uint8_t at) constexpr -> float { return at / 16 == at % 16; });
  return load<__m512>(&kRows[16 * lane]);
}

// A row on its way from one loop to the next.
struct alignas(64) Draft {
  // How to get the shares. A kUnusual packet has them from features.inl, and no `places`.
  enum Shares { kUnusual, kOneByte, kAscii, kOneHalf, kTwoHalves };

  NibblePlaces places[2];
  __m512i weights;  // Parts of the entropy's weight: sums of step_low and step_high by turns.
  __m512 nibbles, context;
  float columns[kContextColumns - kLengthColumn];
  Text packet;
  Shares shares;

  float& operator[](std::size_t column) { return columns[column - kLengthColumn]; }
};

// Sums the entropy's weight a byte at a time, by how often the byte came before. False if one
// occurs more often than the tables of 32 allow for.
template <int kHalves>
[[gnu::always_inline]] inline bool sum_weight(__m512i bytes, std::uint64_t inside, Draft& draft) {
  alignas(64) static constexpr auto kEarlier = byte_table([](std::uint8_t place) constexpr {
    std::uint32_t earlier = 0;
    for (int other = 0; other < place % 32; ++other) earlier |= 1u << (other ^ 7);
    return earlier;
  });
  alignas(64) static constexpr auto kCounting =
      byte_table([](std::uint8_t place) constexpr -> std::uint32_t { return place; });
  const NibblePlaces* places = draft.places;
  __m512i low{}, high{}, most{};
#pragma GCC unroll 4
  for (int first = 0; first < 32 * kHalves; first += 16) {
    const __m512i some = _mm512_permutexvar_epi8(load<__m512i>(&kCounting[first]), bytes);
    const __mmask16 present = inside >> first;
    __m512i before = _mm512_maskz_popcnt_epi32(
        present, places_of(some, places[first / 32]) & load<__m512i>(&kEarlier[first]));
    if (first >= 32) {
      before = _mm512_mask_add_epi32(before, present, before,
                                     _mm512_popcnt_epi32(places_of(some, places[0])));
    }
    most = first ? _mm512_max_epi32(most, before) : before;
    low = _mm512_add_epi32(low, look_up(kCountTables.step_low, before));
    high = _mm512_add_epi32(high, look_up(kCountTables.step_high, before));
  }
  // Neither half's sum outgrows 32 bits, so they are added up side by side.
  draft.weights =
      _mm512_add_epi32(_mm512_unpacklo_epi32(low, high), _mm512_unpackhi_epi32(low, high));
  return !_mm512_cmpgt_epi32_mask(most, _mm512_set1_epi32(30));
}

// Bits 1 to 5 are counted straight into their columns.
enum ClassFlag : std::uint8_t {
  kControl = 1,
  kSpace = 2,
  kDigit = 4,
  kLetter = 8,
  kMark = 16,
  kBelow32 = 32,
  kContinuation = 64,
  kLineFeed = 128,
};

alignas(
    64) constexpr auto kClassFlags = byte_table([](std::uint8_t byte) constexpr -> std::uint8_t {
  constexpr std::uint8_t kOfClass[] = {kSpace, kDigit, kLetter, kControl, kMark, kContinuation, 0};
  return kOfClass[int(kClassOf[byte])] | (byte < 32) * kBelow32 | (byte == '\n') * kLineFeed;
});

// As count_classes and write_class_shares, with scraps in the length and entropy columns. Returns
// the level.
[[gnu::always_inline]] inline std::uint8_t draft_class_shares(__m512i bytes, std::uint64_t inside,
                                                              Boundary code, Draft& draft) {
  alignas(64) static constexpr auto kNext =
      byte_table([](std::uint8_t at) constexpr -> std::uint8_t { return at + 1; });
  alignas(64) static constexpr auto kByFlag =
      byte_table([](std::uint8_t at) constexpr -> std::uint8_t { return at % 8 * 8 + at / 8; });
  const __m512i flags =
      _mm512_mask_mov_epi8(look_up_ascii(kClassFlags.data(), bytes, inside),
                           continuation_bits(bytes), _mm512_set1_epi8(kContinuation));
  const __m512i counts =
      _mm512_popcnt_epi64(_mm512_permutexvar_epi8(load<__m512i>(&kByFlag), transpose_bits(flags)));
  const std::size_t size = draft.packet.size;
  store(draft.columns, _mm512_cvtepi64_ps(counts) / static_cast<float>(static_cast<int>(size)));
  const std::uint64_t changes =
      _mm512_test_epi8_mask(flags ^ _mm512_permutexvar_epi8(load<__m512i>(&kNext), flags),
                            _mm512_set1_epi8(0x7F ^ kBelow32));
  draft[kClassChangeColumn] =
      kCountTables.share[size - 1][__builtin_popcountll(changes & inside >> 1)];
  const unsigned met = _mm512_test_epi64_mask(counts, counts);
  return level_of(code, met & kMark, met & kLineFeed);
}

// Fills in what the shares and the entropy come from, and how.
[[gnu::always_inline]] inline Draft::Shares draft_places(__m512i bytes, std::uint64_t inside,
                                                         Draft& draft) {
  const std::size_t size = draft.packet.size;
  draft.places[0] = nibble_places(bytes, inside, 0);
  if (size <= 32) {
    if (unlikely(!sum_weight<1>(bytes, inside, draft))) return Draft::kUnusual;
    return _mm512_movepi8_mask(bytes) ? Draft::kOneHalf : Draft::kAscii;
  }
  draft.places[1] = nibble_places(bytes, inside, 1);
  return sum_weight<2>(bytes, inside, draft) && size <= 64 ? Draft::kTwoHalves : Draft::kUnusual;
}

// The first loop. It calls nothing, so its constants can stay in registers.
[[gnu::noinline]] void draft_rows(const Packets packets, std::size_t first, std::size_t count,
                                  Draft* __restrict drafts, std::uint8_t* __restrict levels) {
  for (std::size_t index = first; index < first + count; ++index) {
    Draft& draft = drafts[index - first];
    const Text packet = draft.packet = packet_at(packets, index);
    __builtin_prefetch(packet.bytes + 1024);
    const Boundary code = packets.codes[index];
    std::uint8_t level;
    if (packet.size == 1) {
      const std::uint8_t flags = kClassFlags[packet.bytes[0]];
      draft.shares = Draft::kOneByte;
      draft.weights = __m512i{};
      store(draft.columns, _mm256_maskz_mov_ps(flags & ~kLineFeed, _mm256_set1_ps(1)));
      level = level_of(code, flags & kMark, flags & kLineFeed);
    } else {
      const std::uint64_t inside = _bzhi_u64(-1, packet.size);
      const __m512i bytes = _mm512_maskz_loadu_epi8(inside, packet.bytes);
      draft.shares = draft_places(bytes, inside, draft);
      if (unlikely(draft.shares == Draft::kUnusual)) continue;
      level = draft_class_shares(bytes, inside, code, draft);
    }
    levels[index - first] = level;
    draft[kFirstByteColumn] = kCountTables.over_255[packet.bytes[0]];
    draft[kLastByteColumn] = kCountTables.over_255[packet.bytes[packet.size - 1]];
    draft[kLevelColumn] = kCountTables.over_3[level];
    draft[kBoundaryColumn] = kCountTables.over_7[code];
  }
}

template <bool kStreamed>
[[gnu::always_inline]] inline void store_line(float* to, __m512 line) {
  kStreamed ? _mm512_stream_ps(to, line) : _mm512_storeu_ps(to, line);
}

// Writes the 256 shares, of which only the first kLines lines of 16 can be other than zero.
// Returns their sums by low nibble.
template <bool kStreamed, int kHalves, int kLines>
[[gnu::always_inline]] inline __m512 write_lines(const Draft& draft, float* row) {
  const float* share_of = kCountTables.share[draft.packet.size];
  const __m512 few = load<__m512>(share_of), many = load<__m512>(share_of + 16);
  __m512i low[kHalves];
  for (int half = 0; half < kHalves; ++half) low[half] = draft.places[half].low;
  __m512 parts[4];
#pragma GCC unroll 16
  for (int line = 0; line < 16; ++line) {
    __m512 shares{};
    if (line < kLines) {
      __m512i counts{};
      for (int half = 0; half < kHalves; ++half) {
        const auto high =
            load<std::int32_t>(reinterpret_cast<const char*>(&draft.places[half].high) + 4 * line);
        counts = _mm512_add_epi32(counts, _mm512_popcnt_epi32(low[half] & _mm512_set1_epi32(high)));
      }
      shares = _mm512_permutex2var_ps(few, counts, many);
      parts[line % 4] = line < 4 ? shares : parts[line % 4] + shares;
    }
    store_line<kStreamed>(row + 16 * line, shares);
  }
  return ((parts[0] + parts[1]) + parts[2]) + parts[3];
}

// As histogram and nibble_shares.
template <bool kStreamed>
[[gnu::always_inline]] inline __m512 write_shares(const Draft& draft, float* row) {
  if (draft.shares == Draft::kAscii) return write_lines<kStreamed, 1, 8>(draft, row);
  if (draft.shares == Draft::kOneHalf) return write_lines<kStreamed, 1, 16>(draft, row);
  if (draft.shares == Draft::kTwoHalves) return write_lines<kStreamed, 2, 16>(draft, row);
  if (draft.shares == Draft::kUnusual) return draft.nibbles;
  const std::uint8_t byte = draft.packet.bytes[0];
  const __m512 nibbles = one_hot(byte % 16);
#pragma GCC unroll 16
  for (int line = 0; line < 16; ++line) {
    store_line<kStreamed>(row + 16 * line, _mm512_maskz_mov_ps(-(byte / 16 == line), nibbles));
  }
  return nibbles;
}

// Writes the shares too. Returns the level.
template <bool kStreamed>
[[gnu::noinline]] std::uint8_t draft_unusual_row(Boundary code, float* row, Draft& draft) {
  const Text packet = draft.packet;
  alignas(64) float staged[kContextColumns] = {};
  const std::uint8_t level = write_own_columns(packet, code, packet.bytes + packet.size, staged);
  for (std::size_t at = 0; at < kFirstNibbleColumns; at += 16) {
    store_line<kStreamed>(row + at, load<__m512>(staged + at));
  }
  std::copy(staged + kLengthColumn, std::end(staged), draft.columns);
  store(&draft.nibbles, nibble_shares(packet, staged));
  draft.weights = __m512i{};
  return level;
}

constexpr std::size_t kRowBatch = 8;

// Lane i is the sum of the lanes of parts[i], in the order of dot if they are from WideDoubles.
template <typename Vector>
[[gnu::always_inline]] inline Vector sum_each(const Vector* parts) {
  __m512d fours[4], twos[2];
  const auto add = [](__m512d a, __m512d b) { return __m512d(Vector(a) + Vector(b)); };
  for (int i = 0; i < 4; ++i) {
    const __m512d a = __m512d(parts[i % 2 + i / 2 * 4]), b = __m512d(parts[i % 2 + i / 2 * 4 + 2]);
    fours[i] = add(_mm512_shuffle_f64x2(a, b, 0x44), _mm512_shuffle_f64x2(a, b, 0xEE));
  }
  for (int i = 0; i < 2; ++i) {
    const __m512d a = fours[i], b = fours[i + 2];
    twos[i] = add(_mm512_shuffle_f64x2(a, b, 0x88), _mm512_shuffle_f64x2(a, b, 0xDD));
  }
  return Vector(add(_mm512_unpacklo_pd(twos[0], twos[1]), _mm512_unpackhi_pd(twos[0], twos[1])));
}

// Sixteen floats as doubles, paired so that adding the two vectors adds them in dot's order.
struct WideDoubles {
  __m512d even, odd;

  explicit WideDoubles(__m512 floats) {
    const __m512 sorted = _mm512_shuffle_f32x4(floats, floats, 0xD8);
    even = _mm512_cvtps_pd(_mm512_castps512_ps256(sorted));
    odd = _mm512_cvtps_pd(_mm512_extractf32x8_ps(sorted, 1));
  }

  // A product of two floats is exact in double, so fusing it changes nothing.
  __m512d times(const WideDoubles& other) const {
    return _mm512_fmadd_pd(even, other.even, odd * other.odd);
  }
};

// As update_context.
[[gnu::always_inline]] inline __m512 next_context(__m512 context, __m512 nibbles) {
  const __mmask16 moving = _mm512_test_epi32_mask(__m512i(context), _mm512_set1_epi32(~3));
  return _mm512_mask_mul_ps(context, moving, context, _mm512_set1_ps(0.85f)) + 0.15f * nibbles;
}

// The second loop's share: every line but that of draft.columns. Returns the next context.
template <bool kStreamed>
[[gnu::always_inline]] inline __m512 write_row(Draft& draft, __m512 context, float* row) {
  const Text packet = draft.packet;
  const __m512 nibbles = write_shares<kStreamed>(draft, row);
  store_line<kStreamed>(row + kFirstNibbleColumns, one_hot(packet.bytes[0] / 16));
  store_line<kStreamed>(row + kLastNibbleColumns, one_hot(packet.bytes[packet.size - 1] / 16));
  store_line<kStreamed>(row + kContextColumns, context);
  draft.nibbles = nibbles;
  draft.context = context;
  return next_context(context, nibbles);
}

[[gnu::always_inline]] inline __m512 with_column(__m512 line, FeatureColumn column, float value) {
  return _mm512_mask_mov_ps(line, 1 << column % 16, _mm512_set1_ps(value));
}

// The third loop. Entropies and similarities are sums across lanes, which cost least for kRowBatch
// rows at once.
template <bool kStreamed>
[[gnu::always_inline]] inline void finish_rows(const Draft* drafts, std::size_t count,
                                               float* rows) {
  using Words = std::uint64_t __attribute__((vector_size(64)));
  __m512d nibble_squares[kRowBatch], context_squares[kRowBatch], products[kRowBatch];
  Words weights[kRowBatch];
#pragma GCC unroll 8
  for (std::size_t index = 0; index < kRowBatch; ++index) {
    nibble_squares[index] = context_squares[index] = products[index] = __m512d{};
    weights[index] = Words{};
    if (index >= count) continue;
    const Draft& draft = drafts[index];
    const WideDoubles own(draft.nibbles), met(draft.context);
    nibble_squares[index] = own.times(own);
    context_squares[index] = met.times(met);
    products[index] = own.times(met);
    weights[index] = Words(draft.weights);
  }
  const __m512d squares = sum_each(nibble_squares) * sum_each(context_squares);
  const __mmask8 defined = _mm512_cmp_pd_mask(squares, _mm512_set1_pd(1e-24), _CMP_GT_OQ);
  const __m512d cosines = _mm512_maskz_div_pd(defined, sum_each(products), _mm512_sqrt_pd(squares));
  const __m256 similarities = _mm512_cvtpd_ps((cosines + 1) / 2);
  const Words both = sum_each(weights);
  const Words weight = (both >> 32 << CountTables::kLowBits) + (both & UINT32_MAX);
  for (std::size_t index = 0; index < count; ++index) {
    const Draft& draft = drafts[index];
    __m512 line = load<__m512>(draft.columns);
    if (draft.shares != Draft::kUnusual) {
      line = with_column(line, kEntropyColumn, entropy_of(weight[index], draft.packet.size));
    }
    store_line<kStreamed>(rows + index * kFeatureDim + kLengthColumn,
                          with_column(line, kSimilarityColumn, similarities[index]));
  }
}

template <bool kStreamed>
void write_batches(const Settings& settings, const Packets& packets, const Phases& phases,
                   Memory& memory, float* rows, std::uint8_t* __restrict levels) {
  const double max_span = static_cast<double>(settings.max_span);
  __m512 context = load<__m512>(&memory.context);
  std::int64_t length = memory.previous_length;
  float relative_length = static_cast<float>(length / max_span);
  Draft drafts[kRowBatch];
  for (std::size_t first = 0; first < packets.count; first += kRowBatch) {
    const std::size_t count = std::min(kRowBatch, packets.count - first);
    __builtin_prefetch(packets.ends + first + 64);
    __builtin_prefetch(packets.codes + first + 128);
    draft_rows(packets, first, count, drafts, levels + first);
    for (std::size_t index = first; index < first + count; ++index) {
      float* row = rows + index * kFeatureDim;
      Draft& draft = drafts[index - first];
      const Text packet = draft.packet;
      if (!kStreamed && index + kLookAhead < packets.count)
        prefetch_row(row + kLookAhead * kFeatureDim);
      if (unlikely(draft.shares == Draft::kUnusual)) {
        levels[index] = draft_unusual_row<kStreamed>(packets.codes[index], row, draft);
      }
      store(&draft[kSineColumn],
            phases.wave(packets.position + (packet.bytes - packets.text.bytes)));
      draft[kPreviousLengthColumn] = relative_length;
      length = packet.size;
      draft[kLengthColumn] = relative_length = static_cast<float>(length / max_span);
      context = write_row<kStreamed>(draft, context, row);
    }
    finish_rows<kStreamed>(drafts, count, rows + first * kFeatureDim);
  }
  store(&memory.context, context);
  memory.previous_length = length;
}

void write_wide_rows(const Settings& settings, const Packets& packets, const Phases& phases,
                     Memory& memory, float* rows, std::uint8_t* levels) {
  if (packets.count < kFewestStreamedRows || reinterpret_cast<std::uintptr_t>(rows) % 64) {
    return write_batches<false>(settings, packets, phases, memory, rows, levels);
  }
  write_batches<true>(settings, packets, phases, memory, rows, levels);
  _mm_sfence();
}

void follow_wide_contexts(const Packets& packets, Memory& memory, Context* contexts,
                          std::uint8_t* levels) {
  // A few packets, or single bytes, are quicker without drafts.
  if (packets.count < kRowBatch ||
      std::size_t(packets.ends[packets.count - 1]) < 2 * packets.count) {
    return follow_contexts(packets, memory, contexts, levels);
  }
  __m512 context = load<__m512>(&memory.context);
  Draft drafts[kRowBatch];
  std::uint8_t some_levels[kRowBatch];
  alignas(64) float row[256];
  for (std::size_t first = 0; first < packets.count; first += kRowBatch) {
    const std::size_t count = std::min(kRowBatch, packets.count - first);
    draft_rows(packets, first, count, drafts, some_levels);
    for (std::size_t index = 0; index < count; ++index) {
      Draft& draft = drafts[index];
      if (unlikely(draft.shares == Draft::kUnusual)) {
        some_levels[index] = draft_unusual_row<false>(packets.codes[first + index], row, draft);
      }
      if (contexts) {
        store(&contexts[first + index], context);
        levels[first + index] = some_levels[index];
      }
      context = next_context(context, write_shares<false>(draft, row));
    }
    memory.previous_length = drafts[count - 1].packet.size;
  }
  store(&memory.context, context);
}
