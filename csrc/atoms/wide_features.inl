// Feature rows made in registers, with the bits that features.inl gives. AVX-512 only.
//
// For each low nibble and each high one, a 32-bit lane marks the places in the packet that have it.
// A byte value's places are the AND of its two nibbles' lanes, so one population count gives 16
// columns of the histogram. There is no loop over bytes, and each line of a row is stored once.

struct NibblePlaces {
  __m512i low, high;
};

// For the 32 places from `first` on.
[[gnu::always_inline]] inline NibblePlaces nibble_places(__m512i bytes, std::uint64_t inside,
                                                         int first) {
  const __m512i nibbles = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const __m256i half = first ? _mm512_extracti64x4_epi64(bytes, 1) : _mm512_castsi512_si256(bytes);
  __m512i places[2] = {_mm512_set1_epi32(inside >> first), _mm512_set1_epi32(-1)};
#pragma GCC unroll 8
  for (int bit = 0; bit < 8; ++bit) {
    const __m512i have_it = _mm512_set1_epi32(_mm256_movemask_epi8(half << (7 - bit)));
    using Words = std::int32_t __attribute__((vector_size(64)));
    places[bit / 4] &= have_it ^ __m512i((Words(nibbles) >> bit % 4 & 1) - 1);
  }
  return {places[0], places[1]};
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

// Sums the entropy's weight a byte at a time, by how often the byte came before. False if one
// occurs more often than the tables of 32 allow for.
template <int kHalves>
[[gnu::always_inline]] inline bool sum_weight(__m512i bytes, std::uint64_t inside,
                                              const NibblePlaces* places, std::int64_t& weight) {
  const __m512i below_lane = _mm512_setr_epi32(0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 1023, 2047,
                                               4095, 8191, 16383, 32767);
  const __m512i earlier[2] = {below_lane,
                              _mm512_slli_epi32(below_lane, 16) | _mm512_set1_epi32(0xFFFF)};
  const __m128i quarters[4] = {_mm512_castsi512_si128(bytes), _mm512_extracti32x4_epi32(bytes, 1),
                               _mm512_extracti32x4_epi32(bytes, 2),
                               _mm512_extracti32x4_epi32(bytes, 3)};
  __m512i low{}, high{}, most{};
#pragma GCC unroll 4
  for (int quarter = 0; quarter < 2 * kHalves; ++quarter) {
    const __m512i some = _mm512_cvtepu8_epi32(quarters[quarter]);
    const __mmask16 present = inside >> 16 * quarter;
    __m512i before = _mm512_maskz_popcnt_epi32(
        present, places_of(some, places[quarter / 2]) & earlier[quarter % 2]);
    if (quarter >= 2) {
      before = _mm512_mask_add_epi32(before, present, before,
                                     _mm512_popcnt_epi32(places_of(some, places[0])));
    }
    most = _mm512_max_epi32(most, before);
    low = _mm512_add_epi32(low, look_up(kCountTables.step_low, before));
    high = _mm512_add_epi32(high, look_up(kCountTables.step_high, before));
  }
  // Neither half's sum outgrows 32 bits, so they are added up side by side.
  const std::uint64_t both = _mm512_reduce_add_epi64(
      _mm512_add_epi32(_mm512_unpacklo_epi32(low, high), _mm512_unpackhi_epi32(low, high)));
  weight = (both >> 32 << CountTables::kLowBits) + (both & UINT32_MAX);
  return !_mm512_cmpgt_epi32_mask(most, _mm512_set1_epi32(30));
}

template <bool kStreamed>
[[gnu::always_inline]] inline void store_line(float* to, __m512 line) {
  kStreamed ? _mm512_stream_ps(to, line) : _mm512_storeu_ps(to, line);
}

// Writes the 256 shares, of which only the first kLines lines of 16 can be other than zero.
// Returns their sums by low nibble.
template <bool kStreamed, int kHalves, int kLines>
[[gnu::always_inline]] inline __m512 write_shares(const NibblePlaces* places, std::size_t size,
                                                  float* row) {
  std::int32_t high[kHalves][16];
  for (int half = 0; half < kHalves; ++half) store(high[half], places[half].high);
  asm("" : "+m"(high));  // A broadcast from memory is free, and one from a register is not.
  __m512 parts[4];
#pragma GCC unroll 16
  for (int line = 0; line < 16; ++line) {
    __m512 shares{};
    if (line < kLines) {
      __m512i counts{};
      for (int half = 0; half < kHalves; ++half) {
        counts = _mm512_add_epi32(
            counts, _mm512_popcnt_epi32(places[half].low & _mm512_set1_epi32(high[half][line])));
      }
      shares = __m512(look_up(kCountTables.share[size], counts));
      parts[line % 4] = line < 4 ? shares : parts[line % 4] + shares;
    }
    store_line<kStreamed>(row + 16 * line, shares);
  }
  return ((parts[0] + parts[1]) + parts[2]) + parts[3];
}

// As histogram and nibble_shares. False, with nothing written, if sum_weight refuses.
template <bool kStreamed, int kHalves>
[[gnu::always_inline]] inline bool wide_histogram(__m512i bytes, std::uint64_t inside,
                                                  std::size_t size, float* row, float& entropy,
                                                  __m512& nibbles) {
  NibblePlaces places[kHalves];
  for (int half = 0; half < kHalves; ++half) places[half] = nibble_places(bytes, inside, 32 * half);
  std::int64_t weight;
  if (unlikely(!sum_weight<kHalves>(bytes, inside, places, weight))) return false;
  weight -= kCountTables.weight[size];
  entropy = -static_cast<float>(weight * kCountTables.entropy_scale[size]);
  nibbles = _mm512_movepi8_mask(bytes) ? write_shares<kStreamed, kHalves, 16>(places, size, row)
                                       : write_shares<kStreamed, kHalves, 8>(places, size, row);
  return true;
}

[[gnu::always_inline]] inline ClassCounts wide_class_counts(__m512i bytes, std::uint64_t inside) {
  const WideClasses classes(bytes);
  const auto count = [](std::uint64_t bits) -> std::size_t { return __builtin_popcountll(bits); };
  const std::uint64_t space = classes.bits(WideClasses::kIsSpace);
  const std::uint64_t digit = classes.bits(WideClasses::kIsDigit);
  const std::uint64_t letter = classes.bits(WideClasses::kIsLetter);
  const std::uint64_t mark = classes.bits(WideClasses::kIsMark);
  const std::uint64_t low = classes.bits(WideClasses::kIsBelow32) & inside, control = low & ~space;
  const std::uint64_t continuation = continuation_bits(bytes);
  const std::uint64_t ones = space | letter | control, twos = digit | letter | continuation;
  const std::uint64_t fours = mark | control | continuation;
  const std::uint64_t changes = (ones ^ ones >> 1) | (twos ^ twos >> 1) | (fours ^ fours >> 1);
  return {count(space),
          count(digit),
          count(letter),
          count(mark),
          count(low),
          count(changes & inside >> 1),
          _mm512_cmpeq_epi8_mask(bytes, _mm512_set1_epi8('\n')) != 0};
}

[[gnu::always_inline]] inline __m512 one_hot(unsigned lane) {
  return _mm512_maskz_mov_ps(1 << lane, _mm512_set1_ps(1));
}

// What a row's last two lines wait for. They are written a batch at a time, which keeps the long
// chain of a similarity, and the loads of freshly stored columns, out of the way of the next
// packet.
struct alignas(64) RowEnd {
  float columns[kContextColumns - kLengthColumn];
  Context nibbles;

  float& operator[](std::size_t column) { return columns[column - kLengthColumn]; }
};

// Any packet, by way of features.inl.
template <bool kStreamed>
[[gnu::noinline]] std::uint8_t start_any_row(Text packet, Boundary code, float* row, RowEnd& end) {
  alignas(64) float staged[kContextColumns] = {};
  const std::uint8_t level = write_own_columns(packet, code, packet.bytes + packet.size, staged);
  for (std::size_t at = 0; at < kLengthColumn; at += 16) {
    store_line<kStreamed>(row + at, load<__m512>(staged + at));
  }
  std::copy(staged + kLengthColumn, std::end(staged), end.columns);
  end.nibbles = nibble_shares(packet, staged);
  return level;
}

// As write_own_columns, but those from kLengthColumn on go to `end`.
template <bool kStreamed>
[[gnu::always_inline]] inline std::uint8_t start_row(Text packet, Boundary code, float* row,
                                                     RowEnd& end) {
  const std::size_t size = packet.size;
  if (unlikely(size > 64)) return start_any_row<kStreamed>(packet, code, row, end);
  const std::uint8_t first = packet.bytes[0], last = packet.bytes[size - 1];
  __m512 nibbles;
  ClassCounts counts;
  if (size == 1) {
    nibbles = one_hot(first % 16);
#pragma GCC unroll 16
    for (int line = 0; line < 16; ++line) {
      store_line<kStreamed>(row + 16 * line, _mm512_maskz_mov_ps(-(first / 16 == line), nibbles));
    }
    end[kEntropyColumn] = -0.0f;
    counts = count_classes({packet.bytes, 1}, nullptr);
  } else {
    const std::uint64_t inside = _bzhi_u64(-1, size);
    const __m512i bytes = _mm512_maskz_loadu_epi8(inside, packet.bytes);
    float& entropy = end[kEntropyColumn];
    if (!(size <= 32 ? wide_histogram<kStreamed, 1>(bytes, inside, size, row, entropy, nibbles)
                     : wide_histogram<kStreamed, 2>(bytes, inside, size, row, entropy, nibbles))) {
      return start_any_row<kStreamed>(packet, code, row, end);
    }
    counts = wide_class_counts(bytes, inside);
  }
  store_line<kStreamed>(row + kFirstNibbleColumns, one_hot(first / 16));
  store_line<kStreamed>(row + kLastNibbleColumns, one_hot(last / 16));
  store(&end.nibbles, nibbles);
  const float* share_of = kCountTables.share[size];
  end[kShareColumns] = share_of[counts.spaces];
  end[kShareColumns + 1] = share_of[counts.digits];
  end[kShareColumns + 2] = share_of[counts.letters];
  end[kShareColumns + 3] = share_of[counts.punctuation];
  end[kShareColumns + 4] = share_of[counts.below_32];
  end[kClassChangeColumn] = kCountTables.share[size - (size > 1)][counts.changes];
  end[kFirstByteColumn] = kCountTables.over_255[first];
  end[kLastByteColumn] = kCountTables.over_255[last];
  const std::uint8_t level = counts.level(code);
  end[kLevelColumn] = kCountTables.over_3[level];
  end[kBoundaryColumn] = kCountTables.over_7[code];
  return level;
}

constexpr std::size_t kRowBatch = 8;

// Lane i is the sum of parts[i], whose halves are a dot product's two vectors of four sums.
[[gnu::always_inline]] inline __m512d finish_dots(const __m512d* parts) {
  __m512d fours[4], twos[2];
  for (int i = 0; i < 4; ++i) {
    const __m512d a = parts[i % 2 + i / 2 * 4], b = parts[i % 2 + i / 2 * 4 + 2];
    fours[i] = _mm512_shuffle_f64x2(a, b, 0x44) + _mm512_shuffle_f64x2(a, b, 0xEE);
  }
  for (int i = 0; i < 2; ++i) {
    const __m512d a = fours[i], b = fours[i + 2];
    twos[i] = _mm512_shuffle_f64x2(a, b, 0x88) + _mm512_shuffle_f64x2(a, b, 0xDD);
  }
  return _mm512_unpacklo_pd(twos[0], twos[1]) + _mm512_unpackhi_pd(twos[0], twos[1]);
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

// As write_context_columns, for up to kRowBatch rows. Returns the context after them.
template <bool kStreamed>
[[gnu::always_inline]] inline __m512 finish_rows(const RowEnd* ends, std::size_t count,
                                                 __m512 context, float* rows) {
  __m512d nibble_squares[kRowBatch], context_squares[kRowBatch], products[kRowBatch];
#pragma GCC unroll 8
  for (std::size_t index = 0; index < kRowBatch; ++index) {
    nibble_squares[index] = context_squares[index] = products[index] = __m512d{};
    if (index >= count) continue;
    const __m512 nibbles = load<__m512>(&ends[index].nibbles);
    const WideDoubles own(nibbles), met(context);
    nibble_squares[index] = own.times(own);
    context_squares[index] = met.times(met);
    products[index] = own.times(met);
    store_line<kStreamed>(rows + index * kFeatureDim + kContextColumns, context);
    context = next_context(context, nibbles);
  }
  const __m512d squares = finish_dots(nibble_squares) * finish_dots(context_squares);
  const __mmask8 defined = _mm512_cmp_pd_mask(squares, _mm512_set1_pd(1e-24), _CMP_GT_OQ);
  const __m512d cosines =
      _mm512_maskz_div_pd(defined, finish_dots(products), _mm512_sqrt_pd(squares));
  const __m256 similarities = _mm512_cvtpd_ps((cosines + 1) / 2);
  for (std::size_t index = 0; index < count; ++index) {
    store_line<kStreamed>(rows + index * kFeatureDim + kLengthColumn,
                          _mm512_mask_mov_ps(load<__m512>(ends[index].columns),
                                             1 << (kSimilarityColumn - kLengthColumn),
                                             _mm512_set1_ps(similarities[index])));
  }
  return context;
}

template <bool kStreamed>
void write_batches(const Settings& settings, const Packets& packets, const Phases& phases,
                   Memory& memory, float* rows, std::uint8_t* __restrict levels) {
  const double max_span = static_cast<double>(settings.max_span);
  __m512 context = load<__m512>(&memory.context);
  std::int64_t length = memory.previous_length;
  float relative_length = static_cast<float>(length / max_span);
  RowEnd ends[kRowBatch];
  for (std::size_t first = 0; first < packets.count; first += kRowBatch) {
    const std::size_t count = std::min(kRowBatch, packets.count - first);
    for (std::size_t index = first; index < first + count; ++index) {
      const Text packet = packet_at(packets, index);
      float* row = rows + index * kFeatureDim;
      RowEnd& end = ends[index - first];
      if (!kStreamed && index + kLookAhead < packets.count)
        prefetch_row(row + kLookAhead * kFeatureDim);
      levels[index] = start_row<kStreamed>(packet, packets.codes[index], row, end);
      store(&end[kSineColumn], phases.wave(packets.position + (packet.bytes - packets.text.bytes)));
      end[kPreviousLengthColumn] = relative_length;
      length = packet.size;
      end[kLengthColumn] = relative_length = static_cast<float>(length / max_span);
    }
    context = finish_rows<kStreamed>(ends, count, context, rows + first * kFeatureDim);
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
