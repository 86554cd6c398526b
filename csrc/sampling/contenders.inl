// The body of contenders.h.

static float floor_of(const Header& header, const Scores& scores,
                      const std::vector<std::int32_t>& exact, Workspace& workspace) {
  float* const known = workspace.candidates.data();
  const std::size_t count = exact.size(), k = header.top_k;
  for (std::size_t index = 0; index < count; ++index) {
    known[index] = scores.load(exact[index] / kWord).at(exact[index] % kWord);
  }
  pad(known, count);
  const float floor =
      has_min_p_floor(header) ? round_up(largest(known, count) + header.min_gap) : kLowest;
  if (k == 0 || count < k) return floor;
  return std::max(floor, find_edge(known, count, k, Counter{}, workspace).score);
}

Listed list_contenders(const RowView& row, const Logits& logits,
                       const std::vector<std::int32_t>& exact, std::size_t most,
                       Workspace& workspace, std::vector<std::int32_t>& contenders) {
  const Scores scores(logits, workspace);
  Words words = scores.all_words(row.vocab_size);
  if (!scores.find_maxima(words) || !score_all_edited(row, logits, workspace)) {
    return Listed::kNotFinite;
  }
  const float floor = floor_of(row.header, scores, exact, workspace);
  const std::size_t places = exact.size() + most;
  float* const candidates = workspace.candidates.data();
  float lowest = std::max(floor, top_k_floor(words, places, workspace));
  if (const std::size_t count = collect(scores, words, lowest, places, candidates);
      count > places) {
    lowest = find_edge(candidates, count, places, Counter{}, workspace).score;
    words.drop_below(lowest);
  }

  contenders.clear();
  auto known = exact.begin();
  for (std::size_t index = 0; index < words.count; ++index) {
    const Word word = scores.load(words.ids[index]);
    std::uint32_t bits = 0;
    for (int part = 0; part < kParts; ++part) {
      bits |= lane_bits(word.parts[part] >= lowest) << part * kLanes;
    }
    for (; bits; bits &= bits - 1) {
      const std::int32_t token = words.ids[index] * kWord + __builtin_ctz(bits);
      while (known != exact.end() && *known < token) ++known;
      if (known == exact.end() || *known != token) contenders.push_back(token);
    }
  }
  return lowest > floor ? Listed::kTheBest : Listed::kAll;
}
