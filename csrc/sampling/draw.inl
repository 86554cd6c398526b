// Stage 9: a race among the words, then among the winner's tokens. The largest mass / wait wins.
//
// A wait is at least its uniform, and a word's mass is at most 32 times its best token's weight.
// So ceiling / uniform bounds a runner's result, and only those whose bound passes the leader are
// weighed and given a logarithm: a few dozen words in a row of any length.

struct Winner {
  std::int32_t id = -1;
  float mass = 0;
  double result = 0;

  void challenge(std::int32_t runner, float runner_mass, float uniform) {
    if (!(runner_mass > 0 && runner_mass >= result * uniform)) return;
    const double runner_result = runner_mass / wait_from(uniform);
    if (runner_result > result || (runner_result == result && runner < id)) {
      *this = {runner, runner_mass, runner_result};
    }
  }
};

// Runners say `ceiling(first)`, a vector of bounds on their masses, and `mass(index)`.
struct WordRunners {
  const Scores& scores;
  const Words words;
  const Weigher weigher;
  const Cut cut;

  // The 33rd part is room for rounding.
  Floats ceiling(std::size_t first) const {
    return weigher.weigh(load_lanes(words.maxima + first)) * float(kWord + 1);
  }

  float mass(std::size_t index) const {
    const Word weights = weigher.weigh(scores.kept(words.ids[index], cut));
    return fold_lanes(fold_vectors<kParts>(weights.parts, Sum{}), Sum{});
  }
};

struct TokenRunners {
  const Word weights;

  Floats ceiling(std::size_t first) const { return weights.parts[first / kLanes] * 1.001f; }
  float mass(std::size_t index) const { return weights.at(index); }
};

template <typename Runners>
Winner race(const Runners& runners, const std::int32_t* ids, std::size_t count,
            const Workspace& workspace) {
  const float* const uniforms = workspace.uniforms.data();
  float* const bounds = workspace.per_word.data();
  for (std::size_t first = 0; first < count; first += kLanes) {
    store_lanes(bounds + first, runners.ceiling(first) / load_lanes(uniforms + first));
  }
  pad(bounds, count);

  // The favourite runs first, or rising scores would make each runner in turn the leader.
  Winner winner;
  const float favourite = largest(bounds, count);
  for (const bool others : {false, true}) {
    for (std::size_t first = 0; first < count; first += kLanes) {
      const Floats lanes = load_lanes(bounds + first);
      unsigned bits = lane_bits(others ? (lanes > float(winner.result)) & (lanes < favourite)
                                       : lanes == favourite);
      for (; bits; bits &= bits - 1) {
        const std::size_t index = first + __builtin_ctz(bits);
        winner.challenge(ids[index], runners.mass(index), uniforms[index]);
      }
    }
  }
  return winner;
}

inline Winner draw(const Header& header, const Scores& scores, const Words& words,
                   const Weigher& weigher, Cut cut, const Workspace& workspace) {
  if (header.top_k == 1 && cut.token != INT32_MAX) {
    return {cut.token, float(weigher.weigh_one(cut.score))};
  }
  std::int32_t word = words.ids[0];
  if (words.count > 1) {
    fill_uniforms(header, Level::kWords, words.ids, words.count, workspace.uniforms.data());
    word = race(WordRunners{scores, words, weigher, cut}, words.ids, words.count, workspace).id;
    if (word < 0) return {};
  }
  std::int32_t tokens[kWord];
  for (int index = 0; index < kWord; ++index) tokens[index] = word * kWord + index;
  fill_uniforms(header, Level::kTokens, tokens, kWord, workspace.uniforms.data());
  return race(TokenRunners{weigher.weigh(scores.kept(word, cut))}, tokens, kWord, workspace);
}
