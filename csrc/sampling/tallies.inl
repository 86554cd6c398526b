// The penalties of a long history: its distinct tokens, a block at a time, in the order of their
// ids. The operations are those of score_edited.

class TallyBlock {
 public:
  static constexpr std::size_t kTokens = 256;

  TallyBlock(const Tally& tally, std::size_t first)
      : tokens_(tally.tokens().data() + first),
        size_(std::min(kTokens, tally.tokens().size() - first)) {
    std::copy_n(tally.counts().data() + first, size_, counts_);
    std::fill_n(counts_ + size_, kLanes, 0);
  }

  template <simd::FloatType kType>
  void gather(const Logits& logits) {
    constexpr std::size_t kBytes = simd::size_of(kType);
    const char* const row = logits.word(0);
    const std::int32_t* const tokens = tokens_;
    const std::size_t size = size_;
    std::size_t first = 0;
    for (; first + kLanes <= size; first += kLanes) {
      char lanes[kLanes * kBytes];
      for (int lane = 0; lane < kLanes; ++lane) {
        std::memcpy(lanes + lane * kBytes, row + tokens[first + lane] * kBytes, kBytes);
      }
      store_lanes(scores_ + first, load_widened<kType>(lanes));
    }
    for (; first < size; ++first) scores_[first] = logits.at(token(first));
    std::fill_n(scores_ + size_, kLanes, 0.0f);
  }

  void penalize(const Header& header, bool is_counted) {
    const float repetition = header.repetition_penalty;
    const float frequency = header.frequency_penalty;
    const float presence = header.presence_penalty;
    for (std::size_t first = 0; first < size_; first += kLanes) {
      Floats scores = load_lanes(scores_ + first);
      if (repetition != 1) scores = choose(scores > 0, scores / repetition, scores * repetition);
      if (is_counted) {
        const Floats times = __builtin_convertvector(load_lanes<Ints>(counts_ + first), Floats);
        scores = scores - frequency * times - presence;
      }
      store_lanes(scores_ + first, scores);
    }
  }

  // Gives -inf to the tokens that are masked or scored elsewhere. Most blocks have none.
  void keep_only(const Tallied& tallied) {
    const std::uint32_t *const all = tallied.tally->bits(), *const kept = tallied.bits.data();
    const std::size_t first = token(0) / kWord, end = token(size_ - 1) / kWord + 1;
    if (std::equal(all + first, all + end, kept + first)) return;
    for (std::size_t at = 0; at < size_; ++at) {
      const float choices[] = {-kInfinity, scores_[at]};
      scores_[at] = choices[kept[token(at) / kWord] >> token(at) % kWord & 1];
    }
  }

  bool has_nan() const {
    Ints any{};
    for (std::size_t first = 0; first < size_; first += kLanes) {
      any |= either_nan(load_lanes(scores_ + first), Floats{});
    }
    return lane_bits(any);
  }

  void scatter(Workspace& workspace) const {
    Adjustment* const adjustments = workspace.adjustments.data();
    float* const maxima = workspace.word_maxima.data();
    const std::int32_t* const tokens = tokens_;
    const auto put = [&](std::size_t at) {
      const std::size_t token = std::uint32_t(tokens[at]);
      const float score = scores_[at], best = maxima[token / kWord];
      adjustments[token].score = score;
      maxima[token / kWord] = score > best ? score : best;
    };
    if (size_ < kTokens) {
      for (std::size_t at = 0; at < size_; ++at) put(at);
      return;
    }
    // Neighbours wait for each other at their word's maximum, so the block's eighths take turns.
    for (std::size_t at = 0; at < kTokens / 8; ++at) {
      for (std::size_t eighth = 0; eighth < 8; ++eighth) put(at + eighth * (kTokens / 8));
    }
  }

 private:
  std::size_t token(std::size_t at) const { return std::uint32_t(tokens_[at]); }

  const std::int32_t* const tokens_;
  const std::size_t size_;
  std::int32_t counts_[kTokens + kLanes];
  float scores_[kTokens + kLanes];
};

inline bool score_tally(const Header& header, const Logits& logits, const Tallied& tallied,
                        bool is_counted, Workspace& workspace) {
  using Type = simd::FloatType;
  const std::size_t size = tallied.tally ? tallied.tally->tokens().size() : 0;
  for (std::size_t first = 0; first < size; first += TallyBlock::kTokens) {
    TallyBlock block(*tallied.tally, first);
    if (logits.type() == Type::kFloat32) block.gather<Type::kFloat32>(logits);
    if (logits.type() == Type::kFloat16) block.gather<Type::kFloat16>(logits);
    if (logits.type() == Type::kBfloat16) block.gather<Type::kBfloat16>(logits);
    block.penalize(header, is_counted);
    block.keep_only(tallied);
    if (block.has_nan()) return false;
    block.scatter(workspace);
  }
  return true;
}

// Gives every edited token its score, and raises the maxima of their words. False if one is NaN.
//
// A tally writes the adjustments of all its tokens, also of those that a later part scores.
inline bool score_all_edited(const RowView& row, const Logits& logits, Workspace& workspace) {
  const bool are_numbers = score_tally(row.header, logits, workspace.seen, false, workspace) &&
                           score_tally(row.header, logits, workspace.counted, true, workspace) &&
                           score_edited(row, logits, workspace);
  if (are_numbers) lower_repeats(row, logits, workspace);
  return are_numbers;
}
