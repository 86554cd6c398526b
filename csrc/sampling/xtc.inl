// XTC. Each kept score is replaced by the base-2 logarithm of its final probability, so all that
// follows is a draw with no filter.

// The last in rank of the kept tokens that reach the threshold. All before it are top choices.
inline Cut last_likely(const Header& header, const Scores& scores, const Words words, float best,
                       Cut cut, Workspace& workspace) {
  const Weigher judge(best, header.nucleus_scale);
  const double least = header.xtc_threshold *
                       weigh_words<true>(scores, words, judge, cut, workspace.per_word.data());
  // If not even the best reaches it, then no token ranks before this one.
  Cut last{best, -1};
  if (least > judge.weigh_one(best)) return last;
  const float floor = round_up(std::min<double>(judge.score_of(least), best));
  for (std::size_t index = 0; index < words.count; ++index) {
    if (words.maxima[index] < floor) continue;
    const Word word = scores.kept(words.ids[index], cut);
    for (int place = 0; place < kWord; ++place) {
      const float score = word.at(place);
      if (score >= floor && score <= last.score) last = {score, words.ids[index] * kWord + place};
    }
  }
  return last;
}

inline Ints ranks_before(Floats scores, std::int32_t first_token, Cut last) {
  return (scores > last.score) |
         ((scores == last.score) & (kLaneNumbers + first_token < last.token));
}

// Returns the best of the new scores.
inline float reweight(const Header& header, const Scores& scores, Words& words, float best, Cut cut,
                      Workspace& workspace) {
  const Cut last = last_likely(header, scores, words, best, cut, workspace);
  // The others are weighed against their own best, beside which the top choices may overflow.
  const Weigher of_top(best, header.scale), of_rest(last.score, header.scale);
  Total top, rest;
  for (std::size_t index = 0; index < words.count; ++index) {
    const std::int32_t id = words.ids[index];
    Word word = scores.kept(id, cut);
    for (int part = 0; part < kParts; ++part) {
      const Floats lanes = word.parts[part];
      const Ints is_top = ranks_before(lanes, id * kWord + part * kLanes, last);
      const int position = part * kLanes % Total::kStride;
      if (lane_bits(is_top)) top.add(position, choose(is_top, of_top.weigh(lanes), Floats{}));
      rest.add(position, choose(is_top, Floats{}, of_rest.weigh(lanes)));
    }
  }
  const double chance = header.xtc_probability, unit = std::exp2(Weigher::kShift);
  const double step = std::exp2(of_top.exact_power(last.score)), rest_mass = rest.value() / unit;
  const double each = (1 - chance) / (top.value() / unit + step * rest_mass);
  const float top_lift = std::log2(each), rest_lift = std::log2(each * step + chance / rest_mass);
  for (std::size_t index = 0; index < words.count; ++index) {
    const std::int32_t id = words.ids[index];
    Word word = scores.kept(id, cut);
    for (int part = 0; part < kParts; ++part) {
      Floats& lanes = word.parts[part];
      lanes = choose(ranks_before(lanes, id * kWord + part * kLanes, last),
                     of_top.power(lanes) + top_lift, of_rest.power(lanes) + rest_lift);
      store_lanes(&workspace.adjustments[id * kWord + part * kLanes], lanes);
    }
    workspace.plain[id] = 0;
    workspace.edited[id] = ~0u;
    words.maxima[index] = word.best();
  }
  words.drop_below(kLowest);
  return largest(words.maxima, words.count);
}
