// DRY. A vector search finds where the window's last two tokens came before, and the Z-algorithm
// measures the matches there, so a history that loops costs its length and not the square of that.

inline bool is_breaker(const RowView& row, std::int32_t token) {
  const auto below = [](const Entry& entry, std::int32_t key) { return entry.key < key; };
  const Entry* found = std::lower_bound(row.breakers.begin(), row.breakers.end(), token, below);
  return found != row.breakers.end() && found->key == token;
}

// Lists each token that followed an earlier match of the window's end, with its longest match.
class RepeatFinder {
 public:
  RepeatFinder(const RowView& row, Workspace& workspace)
      : row_(row),
        workspace_(workspace),
        size_(row.history.last(row.header.dry_window).size),
        newest_(row.history.end() - 1),
        least_(row.header.dry_allowed_length),
        searched_(std::min<std::size_t>(least_, 2)),
        longest_(std::min<std::size_t>(row.header.dry_longest, size_)) {}

  void find() {
    workspace_.repeats.clear();
    if (size_ < 2 || least_ >= size_) return;
    if (workspace_.match_lengths.size() < size_) workspace_.match_lengths.resize(2 * size_);
    const std::int32_t last = back(0), before = back(1);
    std::size_t distance = 1;
    for (; searched_ && distance + kWord < size_; distance += kWord) {
      // Bit i is for the distance `distance + kWord - 1 - i`.
      const std::int32_t* const block = newest_ - distance - (kWord - 1);
      Ints found[kParts], any{};
      for (int part = 0; part < kParts; ++part) {
        any |= found[part] = load_lanes<Ints>(block + part * kLanes) == last;
      }
      if (!lane_bits(any)) continue;
      std::uint32_t bits = 0;
      for (int part = 0; part < kParts; ++part) {
        if (searched_ == 2) found[part] &= load_lanes<Ints>(block + part * kLanes - 1) == before;
        bits |= lane_bits(found[part]) << part * kLanes;
      }
      for (; bits; bits ^= 1u << (31 - __builtin_clz(bits)))
        measure(distance + __builtin_clz(bits));
    }
    for (; distance < size_; ++distance) measure(distance);
  }

 private:
  std::int32_t back(std::size_t distance) const { return *(newest_ - distance); }

  // Distances must ascend, and include all at which `searched_` tokens match.
  void measure(std::size_t distance) {
    std::uint32_t* const lengths = workspace_.match_lengths.data();
    // Inside the match that reaches furthest back, all is as it was at a shorter distance. That
    // one was measured if two tokens match.
    std::size_t length = 0;
    if (distance + 2 <= box_end_ && back(distance) == back(0) && back(distance + 1) == back(1)) {
      length = std::min<std::size_t>(lengths[distance - box_], box_end_ - distance);
    }
    while (distance + length < size_ && back(length) == back(distance + length) &&
           is_unbroken(length)) {
      ++length;
    }
    if (distance + length > box_end_) box_ = distance, box_end_ = distance + length;
    lengths[distance] = length;
    if (length >= least_) note(back(distance - 1), length);
  }

  // Whether a match may take in the token so far back. Each token is looked up once.
  bool is_unbroken(std::size_t place) {
    if (place < unbroken_) return true;
    if (place >= longest_) return false;
    if (is_breaker(row_, back(place))) longest_ = place;
    return (unbroken_ = std::min(place + 1, longest_)) > place;
  }

  void note(std::uint32_t token, std::uint32_t length) {
    if (!row_.has_token(token)) return;
    // A place counts only if the list agrees, so none is cleared beforehand.
    auto& repeats = workspace_.repeats;
    std::uint32_t& place = workspace_.repeat_places[token];
    if (place < repeats.size() && repeats[place].token == token) {
      repeats[place].length = std::max(repeats[place].length, length);
    } else {
      place = repeats.size();
      repeats.push_back({token, length});
    }
  }

  const RowView& row_;
  Workspace& workspace_;
  const std::size_t size_;
  const std::int32_t* const newest_;
  const std::size_t least_, searched_;
  std::size_t longest_, unbroken_ = 0, box_ = 0, box_end_ = 0;
};

// By repeated squaring, as in the reference.
inline float dry_loss(const Header& header, std::size_t length) {
  double loss = header.dry_multiplier, square = header.dry_base;
  for (std::size_t power = length - header.dry_allowed_length; power; power /= 2) {
    if (power % 2) loss *= square;
    square *= square;
  }
  return std::min(loss, 1e38);
}

// Expects every other score, and the maximum of every word.
inline void lower_repeats(const RowView& row, const Logits& logits, Workspace& workspace) {
  if (!row.header.dry_window || !row.history.size) return;
  RepeatFinder(row, workspace).find();
  for (const auto [token, length] : workspace.repeats) {
    const std::uint32_t word = token / kWord, bit = 1u << token % kWord;
    const bool is_plain = workspace.plain[word] & bit;
    if (!(is_plain || workspace.edited[word] & bit) || is_breaker(row, token)) continue;
    const float score = is_plain ? logits.at(token) : workspace.adjustments[token].score;
    workspace.adjustments[token].score = score - dry_loss(row.header, length);
    workspace.plain[word] &= ~bit;
    workspace.edited[word] |= bit;
    if (score == workspace.word_maxima[word]) {
      workspace.word_maxima[word] = Scores(logits, workspace).load(word).best();
    }
  }
}
