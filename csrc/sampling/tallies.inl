// The penalties of a long history: its distinct tokens, a vector at a time, in the order of their
// ids. The operations are those of score_edited.

template <simd::FloatType kType, bool kCounted>
bool score_tally(const Header& header, const Logits& logits, const Tallied& tallied,
                 Workspace& workspace) {
  const float repetition = header.repetition_penalty;
  const float frequency = header.frequency_penalty;
  const float presence = header.presence_penalty;
  const char* const row = logits.word(0);
  const std::uint32_t* const bits = tallied.bits.data();
  Adjustment* const adjustments = workspace.adjustments.data();
  float* const maxima = workspace.word_maxima.data();
  Ints any_nan{};

  const auto score = [&](const std::int32_t* tokens,
                         const std::int32_t* counts) __attribute__((always_inline)) {
    constexpr std::size_t kBytes = simd::size_of(kType);
    char gathered[kLanes * kBytes];
    Uints words;
    for (int lane = 0; lane < kLanes; ++lane) {
      const std::size_t token = std::uint32_t(tokens[lane]);
      std::memcpy(gathered + lane * kBytes, row + token * kBytes, kBytes);
      words[lane] = bits[token / kWord];
    }
    Floats scores = load_widened<kType>(gathered);
    if (repetition != 1) scores = choose(scores > 0, scores / repetition, scores * repetition);
    if (kCounted) {
      const Floats times = __builtin_convertvector(load_lanes<Ints>(counts), Floats);
      scores = scores - frequency * times - presence;
    }
    const Ints is_ours = (words >> (load_lanes<Uints>(tokens) & (kWord - 1)) & 1) != 0;
    scores = choose(is_ours, scores, splat(-kInfinity));
    any_nan |= either_nan(scores, scores);
    for (int lane = 0; lane < kLanes; ++lane) {
      const std::size_t token = std::uint32_t(tokens[lane]);
      adjustments[token].score = scores[lane];
      maxima[token / kWord] = std::max(scores[lane], maxima[token / kWord]);
    }
  };

  const std::int32_t* const tokens = tallied.tally->tokens().data();
  const std::int32_t* const counts = tallied.tally->counts().data();
  const std::size_t size = tallied.tally->tokens().size();
  std::size_t first = 0;
  for (; first + kLanes <= size; first += kLanes) score(tokens + first, counts + first);
  if (first < size) {
    // Scoring a token twice does no harm, so the last one fills the vector.
    std::int32_t last_tokens[kLanes], last_counts[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      last_tokens[lane] = tokens[std::min(first + lane, size - 1)];
      last_counts[lane] = counts[std::min(first + lane, size - 1)];
    }
    score(last_tokens, last_counts);
  }
  return !lane_bits(any_nan);
}

template <bool kCounted>
bool score_tally(const Header& header, const Logits& logits, const Tallied& tallied,
                 Workspace& workspace) {
  using Type = simd::FloatType;
  if (!tallied.tally) return true;
  const auto score = logits.type() == Type::kFloat32   ? score_tally<Type::kFloat32, kCounted>
                     : logits.type() == Type::kFloat16 ? score_tally<Type::kFloat16, kCounted>
                                                       : score_tally<Type::kBfloat16, kCounted>;
  return score(header, logits, tallied, workspace);
}

// Gives every edited token its score, and raises the maxima of their words. False if one is NaN.
//
// A tally writes the adjustments of all its tokens, also of those that a later part scores.
inline bool score_all_edited(const RowView& row, const Logits& logits, Workspace& workspace) {
  return score_tally<false>(row.header, logits, workspace.seen, workspace) &&
         score_tally<true>(row.header, logits, workspace.counted, workspace) &&
         score_edited(row, logits, workspace);
}
