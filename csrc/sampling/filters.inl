// Stages 5 to 8. Each filter finds a floor that its edge cannot lie below, collects the scores
// that reach the floor, and selects among those.

inline float round_up(double score) {
  if (!(score > kLowest)) return kLowest;
  const float rounded = score;
  return rounded < score ? std::nextafter(rounded, kInfinity) : rounded;
}

// Copies the scores that reach the floor, in order, and returns their number. Once it has
// `enough`, a later tie with the floor ranks below them all, and is left out.
inline std::size_t collect(const Scores& scores, Words& words, float floor, std::size_t enough,
                           float* candidates) {
  words.drop_below(floor);
  const Words listed = words;
  std::size_t count = 0;
  for (std::size_t index = 0; index < listed.count; ++index) {
    if (count >= enough) {
      floor = std::nextafter(floor, kInfinity);
      enough = SIZE_MAX;
    }
    if (listed.maxima[index] < floor) continue;
    const Word word = scores.load(listed.ids[index]);
    for (Floats part : word.parts) {
      count += append_lanes(candidates + count, part, lane_bits(part >= floor));
    }
  }
  pad(candidates, count);
  return count;
}

// Of any disjoint sets of tokens, the k-th best maximum is at most the k-th best score. About 3k
// sets make that bound tight. A set is words far apart, since a model's best tokens cluster.
inline float top_k_floor(const Words words, std::size_t k, Workspace& workspace) {
  if (k > words.count) return kLowest;
  const float* maxima = words.maxima;
  std::size_t sets = (3 * k + 63) / 32 * 32;
  if (sets < words.count) {
    float* const merged = workspace.per_word.data();
    std::copy_n(maxima, sets, merged);
    for (std::size_t first = sets; first < words.count; first += sets) {
      const std::size_t size = std::min(sets, words.count - first);
      for (std::size_t set = 0; set < size; set += kLanes) {
        store_lanes(merged + set,
                    larger(load_lanes(maxima + first + set), load_lanes(merged + set)));
      }
    }
    pad(merged, sets);
    maxima = merged;
  } else {
    sets = words.count;
  }
  return std::max(find_edge(maxima, sets, k, Counter{}, workspace).score, kLowest);
}

// The tokens lighter than w weigh at most min(mass, 32 w) in each word. Doubles w while those
// together fit in what top-p leaves out.
inline float top_p_floor(const float* masses, std::size_t count, double left_out,
                         const Weigher& weigher) {
  float cap = left_out / count;
  for (int round = 0; round < 20; ++round, cap *= 2) {
    Total lighter;
    for (std::size_t first = 0; first < count; first += Total::kStride) {
      for (int position = 0; position < Total::kStride; position += kLanes) {
        const Floats lanes = load_lanes(masses + first + position);
        lighter.add(position, choose(lanes < 2 * cap, lanes, splat(2 * cap)));
      }
    }
    if (lighter.value() >= left_out) break;
  }
  // The 33rd part is room for rounding.
  return round_up(std::min<double>(weigher.score_of(cap / (kWord + 1)), weigher.best()));
}

// Drops the candidates past the edge, and returns the number left.
inline std::size_t keep_until(Edge edge, float* candidates, std::size_t count) {
  std::size_t kept = 0;
  for (std::size_t index = 0; index < count; index += kLanes) {
    const Floats lanes = load_lanes(candidates + index);
    kept += append_lanes(candidates + kept, lanes, lane_bits(lanes > edge.score));
  }
  const std::size_t ties = std::min(edge.ties, count - kept);
  std::fill_n(candidates + kept, ties, edge.score);
  pad(candidates, kept + ties);
  return kept + ties;
}

// Ties go to the lower ids: finds the last one that the edge takes. Words left empty are dropped.
inline Cut cut_at(Edge edge, const Scores& scores, Words& words) {
  words.drop_below(edge.score);
  for (std::size_t index = 0; index < words.count; ++index) {
    const Word word = scores.load(words.ids[index]);
    std::uint32_t tied = 0;
    for (int part = 0; part < kParts; ++part) {
      tied |= lane_bits(word.parts[part] == edge.score) << part * kLanes;
    }
    for (; tied; tied &= tied - 1) {
      if (--edge.ties) continue;
      Words later{words.ids + index + 1, words.maxima + index + 1, words.count - index - 1};
      later.drop_below(std::nextafter(edge.score, kInfinity));
      words.count = index + 1 + later.count;
      return {edge.score, words.ids[index] * kWord + __builtin_ctz(tied)};
    }
  }
  return {edge.score};
}

// No kept score lies below `last`. Top-p takes its share of what reaches `first`.
struct Floors {
  float first, last;
};

inline Edge top_k_edge(const Header& header, Floors floors, const Scores& scores,
                       const Weigher& weigher, Words& words, Workspace& workspace) {
  const std::size_t k = header.top_k;
  float* const candidates = workspace.candidates.data();
  const float floor = std::max(top_k_floor(words, k, workspace), floors.first);
  std::size_t count = collect(scores, words, floor, k, candidates);
  const Edge edge = find_edge(candidates, count, k, Counter{}, workspace);
  if (header.nucleus >= 1) return edge;
  count = keep_until(edge, candidates, count);
  const double goal = header.nucleus * weigher.weigh_all(candidates, count);
  return find_edge(candidates, count, goal, weigher, workspace);
}

inline Edge top_p_edge(const Header& header, Floors floors, const Scores& scores,
                       const Weigher& weigher, Words& words, Workspace& workspace) {
  float *const masses = workspace.per_word.data(), *const candidates = workspace.candidates.data();
  const double nucleus = header.nucleus;
  words.drop_below(floors.first);
  const double total = floors.first > kLowest
                           ? weigh_words<true>(scores, words, weigher, {floors.first}, masses)
                           : weigh_words<false>(scores, words, weigher, {}, masses);
  const float floor = top_p_floor(masses, words.count, (1 - nucleus) * total, weigher);
  const std::size_t count =
      collect(scores, words, std::max(floor, floors.last), SIZE_MAX, candidates);
  return find_edge(candidates, count, nucleus * total, weigher, workspace);
}

// Returns what the filters keep, and leaves in play only words that reach the cut's score.
inline Cut apply_filters(const Header& header, const Scores& scores, float best, Words& words,
                         Workspace& workspace) {
  if (header.top_k == 1) return cut_at({best, 1}, scores, words);
  const float min_p_floor = round_up(best + header.min_gap);
  Floors floors{header.min_p_first ? min_p_floor : kLowest, min_p_floor};
  if (header.top_n_sigma > 0) {
    const float floor = round_up(sigma_floor(header.top_n_sigma, scores, words, best));
    floors = {std::max(floors.first, floor), std::max(floors.last, floor)};
  }
  if (header.top_k > 0 || header.nucleus < 1) {
    const Weigher weigher(best, header.nucleus_scale);
    const Edge edge = header.top_k > 0
                          ? top_k_edge(header, floors, scores, weigher, words, workspace)
                          : top_p_edge(header, floors, scores, weigher, words, workspace);
    if (edge.score >= floors.last) return cut_at(edge, scores, words);
  }
  words.drop_below(floors.last);
  return {floors.last};
}
