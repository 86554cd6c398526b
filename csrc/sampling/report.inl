// Log-probabilities and entropy: one pass of exponentials, and a top-k for the best tokens.
//
// With p = (score - best) * scale, mass = sum of 2^p and moment = sum of p 2^p, a token's
// log-probability is p ln 2 - ln mass, and the entropy is ln mass - ln 2 moment / mass.

constexpr double kLn2 = 0.6931471805599453;
constexpr float kLog2E = 1.44269504f;

struct Sums {
  double mass, moment;
};

// Powers count in units of 2^-23, so that their whole part lines up with a float's exponent.
constexpr float kUnit = 0x1p23f;
// A masked token has this power. All of them together add less than kNoEntropy.
constexpr float kLowestPower = -100 * kUnit;
constexpr double kNoEntropy = 1e-20;

// A constant times 2^power, within a relative 3.2e-6. The pass is bound by arithmetic, so this is
// the cheapest form that is close enough: a quartic in 1 + the power's fraction, as two factors.
inline Floats rough_weights(Uints power) {
  const Floats x = Floats((power & 0x007FFFFF) | 0x3F800000);
  const Floats quartic =
      ((x - 2.17796278f) * x + 14.1154671f) * ((x + 2.06889963f) * x + 2.68788767f);
  return Floats(Uints(quartic) + (power & 0xFF800000));
}

// `powers_of(index)` gives each of `count` words. A block of words is added in float, and the
// blocks in double, so a long tail is not lost. The order is the same for every width of vector.
template <typename PowersOf>
Sums sum_words(std::size_t count, const PowersOf powers_of) {
  constexpr std::size_t kBlock = 16;
  constexpr int kPositions = Total::kStride / kLanes;
  Total mass, moment;
  for (std::size_t first = 0; first < count; first += kBlock) {
    // As one loop, the chain of operations is too long for a core to overlap several.
    const std::size_t size = std::min(kBlock, count - first);
    Word powers[kBlock];
    for (std::size_t index = 0; index < size; ++index) {
      const Word word = powers_of(first + index);
      for (int part = 0; part < kParts; ++part) {
        powers[index].parts[part] = larger(word.parts[part], splat(kLowestPower));
      }
    }
    Floats masses[kPositions] = {}, moments[kPositions] = {};
#pragma GCC unroll 1
    for (std::size_t index = 0; index < size; ++index) {
      Word weights, products;
      for (int part = 0; part < kParts; ++part) {
        const Floats power = powers[index].parts[part];
        weights.parts[part] = rough_weights(Uints(__builtin_convertvector(power, Ints)));
        products.parts[part] = weights.parts[part] * power;
      }
      for (int at = 0; at < kPositions; ++at) {
        masses[at] += fold_vectors<kParts / kPositions>(weights.parts + at, Sum{}, kPositions);
        moments[at] += fold_vectors<kParts / kPositions>(products.parts + at, Sum{}, kPositions);
      }
    }
    for (int at = 0; at < kPositions; ++at) {
      mass.add(at * kLanes, masses[at]);
      moment.add(at * kLanes, moments[at]);
    }
  }
  const double one = rough_weights(Uints{})[0];
  return {mass.value() / one, moment.value() / one / kUnit};
}

// The same for any scale, where `load(index)` gives a word's scores.
template <typename Load>
Sums sum_scores(std::size_t count, const Weigher weigher, const Load load) {
  return sum_words(count, [=](std::size_t index) {
    Word word = load(index);
    for (Floats& part : word.parts) part = weigher.power(part) * kUnit;
    return word;
  });
}

// Lists the best tokens within the cut, each with its score in place of its log-probability.
inline void list_best(const Scores& scores, Words& words, Cut cut, Workspace& workspace,
                      Report& report) {
  float* const candidates = workspace.candidates.data();
  const float floor = top_k_floor(words, report.top, workspace);
  const std::size_t count = collect(scores, words, floor, report.top, candidates);
  const Cut last =
      cut_at(find_edge(candidates, count, report.top, Counter{}, workspace), scores, words);
  if (last.score > cut.score || (last.score == cut.score && last.token < cut.token)) cut = last;

  for (std::size_t index = 0; index < words.count; ++index) {
    const std::int32_t word = words.ids[index];
    const Word kept = scores.kept(word, cut);
    std::uint32_t bits = kept.allowed_bits();
    for (; bits && report.count < report.top; bits &= bits - 1) {
      const int place = __builtin_ctz(bits);
      report.listed[report.count++] = {word * kWord + place, kept.at(place)};
    }
  }
  std::sort(report.listed, report.listed + report.count, [](const auto& a, const auto& b) {
    return a.logprob > b.logprob || (a.logprob == b.logprob && a.token < b.token);
  });
}

inline void fill_report(const Scores& scores, Words& words, const Weigher& weigher, Cut cut,
                        Sums sums, std::int32_t token, Workspace& workspace, Report& report) {
  const double log_mass = std::log(sums.mass);
  const auto logprob_of = [&](float score) { return weigher.exact_power(score) * kLn2 - log_mass; };
  report.logprob = logprob_of(scores.load(token / kWord).at(token % kWord));
  const double entropy = log_mass - kLn2 * sums.moment / sums.mass;
  report.entropy = entropy < kNoEntropy ? 0 : entropy;
  if (report.top) list_best(scores, words, cut, workspace, report);
  for (std::size_t index = 0; index < report.count; ++index) {
    report.listed[index].logprob = logprob_of(report.listed[index].logprob);
  }
}

// The processed mode, from what the filters left.
inline void report_kept(const Scores& scores, Words& words, const Weigher& weigher, Cut cut,
                        std::int32_t token, Workspace& workspace, Report& report) {
  const auto whole = [&](std::size_t index) { return scores.load(words.ids[index]); };
  const auto kept = [&](std::size_t index) { return scores.kept(words.ids[index], cut); };
  const bool is_cut = cut.score > kLowest || cut.token != INT32_MAX;
  const Sums sums =
      is_cut ? sum_scores(words.count, weigher, kept) : sum_scores(words.count, weigher, whole);
  fill_report(scores, words, weigher, cut, sums, token, workspace, report);
}

template <simd::FloatType kType>
Sums sum_whole_words(const Logits& logits, float best, float scale) {
  return sum_words(logits.whole_words(), [=, first = logits.word(0)](std::size_t index) {
    Word word = Scores::load_logits<kType>(first + index * kWord * simd::size_of(kType));
    for (Floats& part : word.parts) part = (part - best) * (scale * kUnit);
    return word;
  });
}

inline Sums sum_logits(const Scores& scores, const Logits& logits, std::size_t words, float best,
                       float scale) {
  using Type = simd::FloatType;
  const auto sum = logits.type() == Type::kFloat32   ? sum_whole_words<Type::kFloat32>
                   : logits.type() == Type::kFloat16 ? sum_whole_words<Type::kFloat16>
                                                     : sum_whole_words<Type::kBfloat16>;
  // At an extreme scale, the short way to a power could overflow.
  const std::size_t done = scale > 1e-30f && scale < 1e30f ? logits.whole_words() : 0;
  const Sums most = done ? sum(logits, best, scale) : Sums{};
  const Sums rest = sum_scores(words - done, Weigher(best, scale),
                               [&](std::size_t index) { return scores.load(done + index); });
  return {most.mass + rest.mass, most.moment + rest.moment};
}

// Takes every mask and edit away, so that the scores are the logits.
inline void unmask(std::size_t vocab_size, Workspace& workspace) {
  const std::size_t last = words_for(vocab_size) - 1;
  std::fill_n(workspace.plain.data(), last, ~0u);
  workspace.plain[last] = ~0u >> (-vocab_size % kWord);
  workspace.edited[last] = 0;
}

// The raw and scaled modes. `words` is all of them, with the maxima of the unmasked logits.
inline void report_logits(const RowView& row, const Logits& logits, Words words, std::int32_t token,
                          Workspace& workspace, Report& report) {
  const float best = largest(words.maxima, words.count);
  if (std::isinf(best)) return;
  const Scores scores(logits, workspace);
  const float scale = report.mode == Mode::kRaw ? kLog2E : row.header.scale;
  const Sums sums = sum_logits(scores, logits, words.count, best, scale);
  fill_report(scores, words, Weigher(best, scale), {kLowest}, sums, token, workspace, report);
}

// Copies the words of the step's own pass, before the filters drop some.
inline Words set_aside(const Words& words, Workspace& workspace) {
  const Words copy{workspace.logit_word_ids.data(), workspace.logit_maxima.data(), words.count};
  std::copy_n(words.ids, words.count, copy.ids);
  std::copy_n(words.maxima, words.count, copy.maxima);
  pad(copy.maxima, copy.count);
  return copy;
}

// Reads again only the words that had a mask or an edit. False if one holds a NaN.
inline bool unmask_maxima(const Scores& scores, Words words, std::size_t vocab_size,
                          Workspace& workspace) {
  std::int32_t* const touched = workspace.word_ids.data();
  std::size_t count = 0, first = 0;
  for (; first + kLanes <= words.count; first += kLanes) {
    if (const unsigned bits = lane_bits(load_lanes<Ints>(&workspace.plain[first]) != -1)) {
      count += append_lanes(touched + count, kLaneNumbers + std::int32_t(first), bits);
    }
  }
  while (first < words.count) touched[count++] = first++;
  unmask(vocab_size, workspace);
  // The full pass is quicker for each word.
  if (3 * count > words.count) return scores.find_maxima(words);
  Ints any_nan{};
  for (std::size_t index = 0; index < count; ++index) {
    const Floats lanes = Scores::lane_maxima(scores.load(touched[index]), any_nan);
    words.maxima[touched[index]] = fold_lanes(lanes, Largest{});
  }
  return !lane_bits(any_nan);
}
