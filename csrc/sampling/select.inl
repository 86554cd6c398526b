// Selection without sorting: where a best-first walk over some scores reaches a count or a mass.

// The walk takes every score above this one, and `ties` of those equal to it.
struct Edge {
  float score;
  std::size_t ties;
};

// Stands in for a Weigher where tokens are counted.
struct Counter {
  double weigh_one(float) const { return 1; }
  double weigh_all(const float*, std::size_t count) const { return count; }
};

// Hashed places, so that no natural order of the scores makes bad pivots.
inline float pivot_of(const float* scores, std::uint64_t count, std::uint32_t& state) {
  float picks[3];
  for (float& pick : picks) {
    state = state * 1664525 + 1013904223;
    pick = scores[state * count >> 32];
  }
  return std::max(std::min(picks[0], picks[1]), std::min(std::max(picks[0], picks[1]), picks[2]));
}

// Quickselect with three-way splits, so ties cost nothing. If all the scores fall short of the
// goal, the walk takes them all. `scores` is padded, and is left as it is.
template <typename Measure>
Edge find_edge(const float* scores, std::size_t count, double goal, const Measure measure,
               Workspace& workspace) {
  float *const above = workspace.above.data(), *const below = workspace.below.data();
  Edge edge{kLowest, 0};
  std::uint32_t state = 0;
  // Three times the usual work. Past it, true medians keep the worst case from being quadratic.
  std::ptrdiff_t patience = 8 * count;
  while (count) {
    float pivot = pivot_of(scores, count, state);
    if ((patience -= count) < 0) {
      float* const spare = scores == above ? below : above;
      std::nth_element(spare, spare + count / 2, std::copy_n(scores, count, spare));
      pivot = spare[count / 2];
    }
    // One side may overwrite `scores`, but never ahead of the reading.
    std::size_t above_count = 0, below_count = 0;
    for (std::size_t index = 0; index < count; index += kLanes) {
      const Floats lanes = load_lanes(scores + index);
      above_count += append_lanes(above + above_count, lanes, lane_bits(lanes > pivot));
      below_count += append_lanes(below + below_count, lanes, lane_bits(lanes < pivot));
    }
    pad(above, above_count);
    pad(below, below_count);

    const std::size_t ties = count - above_count - below_count;
    const double rest = goal - measure.weigh_all(above, above_count);
    edge = {pivot, ties};
    if (rest <= 0 && above_count) {
      scores = above;
      count = above_count;
      continue;
    }
    const double each = measure.weigh_one(pivot);
    goal = rest - each * ties;
    if (goal <= 0) return {pivot, rest > each ? std::size_t(std::ceil(rest / each)) : 1};
    scores = below;
    count = below_count;
  }
  return edge;
}
