// One sampling step in the plainest scalar code. It shares no code with csrc/.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <numeric>
#include <vector>

namespace oracle {

struct Params {
  std::map<int, int> forced;
  std::map<int, float> bias;
  float repetition = 1, frequency = 0, presence = 0;
  std::size_t penalty_window = 0;  // 0 is off
  std::vector<int> forbidden, stops;
  std::vector<std::vector<int>> bad_words;
  std::size_t ban_window = 0, ngram = 0;
  std::int64_t min_tokens = 0;
  float temperature = 1;
  std::size_t top_k = 0;
  double nucleus = 1, min_gap = -INFINITY;
  bool min_p_first = false, nucleus_at_one = false;  // the dialects of vLLM and llama.cpp
  std::uint64_t seed = 0;
  std::uint32_t stream = 0;
};

struct Distribution {
  int failure = 0;
  std::vector<double> shares;
  bool near_edge = false;      // whether rounding may move top-p's edge
  std::vector<int> kept = {};  // best first
};

inline std::vector<float> scores_of(std::vector<float> scores, const Params& params,
                                    const std::vector<int>& history, std::int64_t step) {
  const std::size_t length = history.size();
  for (const auto& [token, bias] : params.bias) scores[token] += bias;
  std::map<int, int> counts;
  for (std::size_t age = 1; age <= std::min(params.penalty_window, length); ++age) {
    ++counts[history[length - age]];
  }
  for (const auto& [token, count] : counts) {
    float& score = scores[token];
    score = score > 0 ? score / params.repetition : score * params.repetition;
    score -= params.frequency * float(count);
    score -= params.presence;
  }

  std::vector<std::vector<int>> phrases = params.bad_words;
  for (int token : params.forbidden) phrases.push_back({token});
  for (int token : params.stops) {
    if (step < params.min_tokens) phrases.push_back({token});
  }
  for (std::size_t age = 1; age <= std::min(params.ban_window, length); ++age) {
    phrases.push_back({history[length - age]});
  }
  for (std::size_t start = 0; params.ngram && start + params.ngram <= length; ++start) {
    phrases.emplace_back(history.begin() + start, history.begin() + start + params.ngram);
  }
  for (const std::vector<int>& phrase : phrases) {
    const std::size_t opening = phrase.size() - 1;
    if (opening <= length && std::equal(history.end() - opening, history.end(), phrase.begin())) {
      scores[phrase.back()] = -INFINITY;
    }
  }
  return scores;
}

inline Distribution distribution_of(const std::vector<float>& scores, const Params& params) {
  Distribution result{0, std::vector<double>(scores.size())};
  std::vector<int> ranked;
  for (std::size_t token = 0; token < scores.size(); ++token) {
    if (!(scores[token] < INFINITY)) return {2, {}};
    if (scores[token] > -INFINITY) ranked.push_back(token);
  }
  if (ranked.empty()) return {1, {}};
  std::stable_sort(ranked.begin(), ranked.end(),
                   [&](int a, int b) { return scores[a] > scores[b]; });
  if (params.top_k && params.top_k < ranked.size()) ranked.resize(params.top_k);

  const double best = scores[ranked[0]];
  const auto weight = [&](int token, double temperature) {
    return std::exp((scores[token] - best) / temperature);
  };
  while (params.min_p_first && scores[ranked.back()] < best + params.min_gap) ranked.pop_back();
  const double judged_at = params.nucleus_at_one ? 1 : params.temperature;
  double total = 0, kept = 0, mass = 0;
  for (int token : ranked) total += weight(token, judged_at);
  for (int token : ranked) {
    if (params.nucleus < 1) {
      result.near_edge |= kept > 0 && std::abs(kept / total - params.nucleus) < 2e-7;
      if (kept >= params.nucleus * total) break;
    }
    if (scores[token] < best + params.min_gap) break;
    kept += weight(token, judged_at);
    mass += result.shares[token] = weight(token, params.temperature);
    result.kept.push_back(token);
  }
  for (double& share : result.shares) share /= mass;
  return result;
}

inline double wait_of(std::uint32_t runner, const Params& params, std::uint64_t step) {
  std::uint32_t words[4] = {runner, std::uint32_t(step), std::uint32_t(step >> 32), params.stream};
  std::uint32_t key[2] = {std::uint32_t(params.seed), std::uint32_t(params.seed >> 32)};
  for (int round = 0; round < 10; ++round, key[0] += 0x9E3779B9, key[1] += 0xBB67AE85) {
    const std::uint64_t left = words[0] * 0xD2511F53ull, right = words[2] * 0xCD9E8D57ull;
    words[0] = (right >> 32) ^ words[1] ^ key[0];
    words[2] = (left >> 32) ^ words[3] ^ key[1];
    words[1] = right;
    words[3] = left;
  }
  const float uniform = float(words[0] / 2) * 0x1p-31f + (float(words[1] / 2) + 0.5f) * 0x1p-62f;
  return -std::log1p(-double(std::min(uniform, 1 - 0x1p-24f)));
}

inline int draw(std::vector<double> shares, const Params& params, std::uint64_t step) {
  shares.resize((shares.size() + 31) / 32 * 32);
  std::vector<double> words, tokens;
  for (auto first = shares.begin(); first != shares.end(); first += 32) {
    words.push_back(std::accumulate(first, first + 32, 0.0) /
                    wait_of(2 * words.size(), params, step));
  }
  const int first = 32 * (std::max_element(words.begin(), words.end()) - words.begin());
  for (int token = first; token < first + 32; ++token) {
    tokens.push_back(shares[token] / wait_of(2 * token + 1, params, step));
  }
  return first + (std::max_element(tokens.begin(), tokens.end()) - tokens.begin());
}

}  // namespace oracle
