// One byte: the sampler's filters, weights, noise and races, and so the sampler's token.
//
// The sampler's own walk skips most of a long row, and on a row of eight words its branches cost
// more than they save. Here every word is weighed, and a race is settled in vectors.

namespace {

// clang-format off: each part needs those above it.
#include "simd/floats.inl"
#include "simd/compress.inl"
#include "simd/total.inl"
#include "sampling/scores.inl"
#include "sampling/weights.inl"
#include "sampling/select.inl"
#include "sampling/filters.inl"
#include "sampling/noise.inl"
#include "sampling/draw.inl"
// clang-format on

constexpr int kWords = kBytes / kWord;

struct Ids {
  std::int32_t values[kBytes];

  constexpr Ids() : values() {
    for (int id = 0; id < kBytes; ++id) values[id] = id;
  }
};

constexpr Ids kIds;

// Writes the scores and the best of each word. False if one is NaN.
template <simd::FloatType kType>
inline bool score(const char* logits, const float* biases, Word* scores, Floats* maxima) {
  Ints any_nan{};
  Floats lanes[kWords];
  for (int word = 0; word < kWords; ++word) {
    Word loaded = Scores::load_logits<kType>(logits + word * kWord * simd::size_of(kType));
#pragma GCC unroll 8
    for (int part = 0; part < kParts; ++part) {
      const Floats bias = load_lanes(biases + word * kWord + part * kLanes);
      loaded.parts[part] = choose(bias == -kInfinity, bias, loaded.parts[part] + bias);
      scores[word].parts[part] = loaded.parts[part];
    }
    lanes[word] = Scores::lane_maxima(loaded, any_nan);
  }
  for (int first = 0; first < kWords; first += kLanes) {
    maxima[first / kLanes] = fold_each(lanes + first, Largest{});
  }
  return !lane_bits(any_nan);
}

// The runner with the largest mass / wait. Some mass must be above 0.
//
// 1 / wait = 1/u - 1/2 - u/12 - rest, where rest is a series in u^2, u^3, ... whose coefficients
// are positive and add up to 5/12. That brackets each result, and mostly leaves one contender, so
// no logarithm is taken. The margins are room for rounding.
template <int kRunners>
inline int winner_of(const Floats* masses, const float* uniforms) {
  constexpr int kVectors = kRunners / kLanes;
  Floats most[kVectors], least[kVectors];
  for (int part = 0; part < kVectors; ++part) {
    const Floats u = load_lanes(uniforms + part * kLanes), inverse = 1.0f / u;
    const Floats start = 0.5f + u * (1.0f / 12);
    most[part] = masses[part] * (inverse * 1.0001f - start);
    least[part] = masses[part] * (inverse * 0.9999f - (start + u * u * (5.0f / 12)));
  }
  const float floor = fold_lanes(fold_vectors<kVectors>(least, Largest{}), Largest{});
  std::uint32_t contenders = 0;
  for (int part = 0; part < kVectors; ++part) {
    contenders |= lane_bits(most[part] >= floor) << part * kLanes;
  }
  if (!(contenders & (contenders - 1))) return __builtin_ctz(contenders);
  Winner winner;
  for (; contenders; contenders &= contenders - 1) {
    const int runner = __builtin_ctz(contenders);
    winner.challenge(runner, masses[runner / kLanes][runner % kLanes], uniforms[runner]);
  }
  return winner.id;
}

inline int draw_from(const Header& header, const Word* weights, const Floats* sums) {
  float uniforms[kWord];
  fill_uniforms(header, Level::kWords, kIds.values, kWords, uniforms);
  Floats masses[kWords / kLanes];
  for (int first = 0; first < kWords; first += kLanes) {
    masses[first / kLanes] = fold_each(sums + first, Sum{});
  }
  const int word = winner_of<kWords>(masses, uniforms);

  std::uint32_t runners = 0;
  for (int part = 0; part < kParts; ++part) {
    runners |= lane_bits(weights[word].parts[part] > 0.0f) << part * kLanes;
  }
  if (!(runners & (runners - 1))) return word * kWord + __builtin_ctz(runners);
  fill_uniforms(header, Level::kTokens, kIds.values + word * kWord, kWord, uniforms);
  return word * kWord + winner_of<kWord>(weights[word].parts, uniforms);
}

}  // namespace

Drawn draw_byte(const Header& header, const char* logits, simd::FloatType type, const float* biases,
                Workspace& workspace) {
  using Type = simd::FloatType;
  Word row[kWords];  // the scores, and then their weights
  Floats maxima[kWords / kLanes];
  const auto score_row = type == Type::kFloat32   ? score<Type::kFloat32>
                         : type == Type::kFloat16 ? score<Type::kFloat16>
                                                  : score<Type::kBfloat16>;
  if (!score_row(logits, biases, row, maxima)) return {Status::kNotFinite};
  const float best = fold_lanes(fold_vectors<kWords / kLanes>(maxima, Largest{}), Largest{});
  if (best == kInfinity) return {Status::kNotFinite};
  if (best == -kInfinity) return {Status::kNoAllowedToken};

  const Weigher weigher(best, header.scale);
  Floats sums[kWords];
  const auto weigh = [&](int word, const Word& scores) {
    Floats parts[kParts];
#pragma GCC unroll 8
    for (int part = 0; part < kParts; ++part) {
      row[word].parts[part] = parts[part] = weigher.weigh(scores.parts[part]);
    }
    sums[word] = fold_vectors<kParts>(parts, Sum{});
  };
  if (header.top_k == 0 && header.nucleus >= 1 && header.min_gap == -kInfinity) {
    for (int word = 0; word < kWords; ++word) weigh(word, row[word]);
  } else {
    const Logits biased(reinterpret_cast<const char*>(row), Type::kFloat32, 1, kBytes, workspace);
    const Scores scores(biased, workspace);
    Words words = scores.all_words(kBytes);
    std::copy_n(kIds.values, kWords, words.ids);
    std::memcpy(words.maxima, maxima, sizeof maxima);
    pad(words.maxima, kWords);
    const Cut cut = apply_filters(header, scores, best, words, workspace);
    if (header.top_k == 1) return {Status::kOk, cut.token};
    for (Floats& sum : sums) sum = Floats{};
    for (std::size_t index = 0; index < words.count; ++index) {
      weigh(words.ids[index], scores.kept(words.ids[index], cut));
    }
  }
  return {Status::kOk, draw_from(header, row, sums)};
}
