// A row's scores, a word at a time: logits with the adjustments and masks laid over them.

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr int kParts = kWord / kLanes;

struct Word {
  Floats parts[kParts];

  float at(int place) const { return parts[place / kLanes][place % kLanes]; }
  float best() const { return fold_lanes(fold_vectors<kParts>(parts, Largest{}), Largest{}); }

  std::uint32_t allowed_bits() const {
    std::uint32_t bits = 0;
    for (int part = 0; part < kParts; ++part)
      bits |= lane_bits(parts[part] > -kInfinity) << part * kLanes;
    return bits;
  }
};

// Ranking is by score and then by id, so what any filter keeps is told by its last token.
struct Cut {
  float score;
  std::int32_t token = INT32_MAX;
};

// Lists of scores end with a vector or two of NaN. It fails every comparison and weighs nothing.
inline void pad(float* list, std::size_t count) {
  for (int index = 0; index < 16; index += kLanes) store_lanes(list + count + index, splat(NAN));
}

inline float largest(const float* list, std::size_t count) {
  Floats even = splat(-kInfinity), odd = even;
  for (std::size_t index = 0; index < count; index += 2 * kLanes) {
    even = larger(load_lanes(list + index), even);
    odd = larger(load_lanes(list + index + kLanes), odd);
  }
  return fold_lanes(larger(even, odd), Largest{});
}

// The words still in play, in order.
struct Words {
  std::int32_t* ids;
  float* maxima;
  std::size_t count;

  void drop_below(float floor) {
    const Words from = *this;
    std::size_t kept = 0;
    for (std::size_t index = 0; index < from.count; index += kLanes) {
      const Floats lanes = load_lanes(from.maxima + index);
      const unsigned bits = lane_bits(lanes >= floor);
      if (kLanes == 4 && !bits) continue;
      append_lanes(from.ids + kept, load_lanes<Ints>(from.ids + index), bits);
      kept += append_lanes(from.maxima + kept, lanes, bits);
    }
    pad(maxima, count = kept);
  }
};

class Scores {
 public:
  using Type = simd::FloatType;

  Scores(const Logits& logits, const Workspace& workspace)
      : logits_(logits), workspace_(workspace) {}

  // A masked token has -inf.
  __attribute__((always_inline)) Word load(std::size_t word) const {
    Word scores = load_logits(logits_.word(word));
    const std::uint32_t plain = workspace_.plain[word];
    if (plain == ~0u) return scores;
    mask(scores, plain);
    if (const std::uint32_t edited = workspace_.edited[word]) {
      for (int part = 0; part < kParts; ++part) {
        const Floats changed = load_lanes(&workspace_.adjustments[word * kWord + part * kLanes]);
        scores.parts[part] = where_bits(edited, part * kLanes, changed, scores.parts[part]);
      }
    }
    return scores;
  }

  // The same, with the tokens past the cut masked too.
  __attribute__((always_inline)) Word kept(std::size_t word, Cut cut) const {
    Word scores = load(word);
    Ints tokens = kLaneNumbers + std::int32_t(word * kWord);
    for (Floats& part : scores.parts) {
      const Ints stays = (part > cut.score) | ((part == cut.score) & (tokens <= cut.token));
      part = choose(stays, part, splat(-kInfinity));
      tokens += kLanes;
    }
    return scores;
  }

  Words all_words(std::size_t vocab_size) const {
    return {workspace_.word_ids.data(), workspace_.word_maxima.data(), words_for(vocab_size)};
  }

  // The pass over the logits: lists every word with its best plain score. False if one is NaN.
  bool find_maxima(Words words) const {
    if (logits_.type() == Type::kFloat32) return find_maxima<Type::kFloat32>(words);
    if (logits_.type() == Type::kFloat16) return find_maxima<Type::kFloat16>(words);
    return find_maxima<Type::kBfloat16>(words);
  }

  template <Type kType>
  static Word load_logits(const char* from) {
    Word logits;
    for (int part = 0; part < kParts; ++part) {
      logits.parts[part] = load_widened<kType>(from + part * kLanes * simd::size_of(kType));
    }
    return logits;
  }

  static Floats lane_maxima(const Word& word, Ints& any_nan) {
    for (int part = 0; part < kParts; part += 2) {
      any_nan |= either_nan(word.parts[part], word.parts[part + 1]);
    }
    return fold_vectors<kParts>(word.parts, Largest{});
  }

 private:
  __attribute__((always_inline)) Word load_logits(const char* from) const {
    if (logits_.type() == Type::kFloat32) return load_logits<Type::kFloat32>(from);
    if (logits_.type() == Type::kFloat16) return load_logits<Type::kFloat16>(from);
    return load_logits<Type::kBfloat16>(from);
  }

  static void mask(Word& word, std::uint32_t bits) {
    for (int part = 0; part < kParts; ++part) {
      word.parts[part] = where_bits(bits, part * kLanes, word.parts[part], splat(-kInfinity));
    }
  }

  // The maxima of as many words as a vector has lanes.
  template <Type kType, bool kMasked>
  __attribute__((always_inline)) static Floats group_maxima(const char* from,
                                                            const std::uint32_t* plain,
                                                            Ints& any_nan) {
    Floats maxima[kLanes];
#pragma GCC unroll 8
    for (int index = 0; index < kLanes; ++index) {
      Word word = load_logits<kType>(from + index * kWord * simd::size_of(kType));
      if (kMasked) mask(word, plain[index]);
      maxima[index] = lane_maxima(word, any_nan);
    }
    return fold_each(maxima, Largest{});
  }

  template <Type kType>
  bool find_maxima(Words words) const {
    const std::uint32_t* const plain = workspace_.plain.data();
    const std::size_t whole_words = logits_.whole_words();
    const char* from = logits_.word(0);
    Ints any_nan{};
    std::size_t first = 0;
    for (; first + kLanes <= whole_words; first += kLanes) {
      const Ints bits = load_lanes<Ints>(plain + first);
      Floats maxima = splat(-kInfinity);
      if (!lane_bits(bits != -1)) {
        maxima = group_maxima<kType, false>(from, plain + first, any_nan);
      } else if (lane_bits(bits != 0)) {
        maxima = group_maxima<kType, true>(from, plain + first, any_nan);
      }
      store_lanes(words.maxima + first, maxima);
      store_lanes(words.ids + first, kLaneNumbers + std::int32_t(first));
      from += kLanes * kWord * simd::size_of(kType);
    }
    for (; first < words.count; ++first) {
      Word word = load_logits<kType>(logits_.word(first));
      mask(word, plain[first]);
      words.maxima[first] = fold_lanes(lane_maxima(word, any_nan), Largest{});
      words.ids[first] = first;
    }
    pad(words.maxima, words.count);
    return !lane_bits(any_nan);
  }

  const Logits& logits_;
  const Workspace& workspace_;
};
