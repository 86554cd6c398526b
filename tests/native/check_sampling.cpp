// Checks the C++ step against a scalar oracle on every instruction set, with no Python, so that it
// runs under an emulator or a sanitizer. Every buffer has its exact size, for the sanitizer's sake.
//
//   c++ -std=c++17 -O2 -ffp-contract=off -pthread -Icsrc tests/native/check_sampling.cpp
//       csrc/sampling/*.cpp csrc/simd/isa.cpp
//
// The digest that it prints covers every token, share and entropy, and is the same on all machines.

#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <iterator>
#include <random>
#include <string>
#include <vector>

#include "sampling/step.h"
#include "sampling_histories.h"
#include "sampling_oracle.h"
#include "simd/isa.h"

namespace {

using namespace atom_fast;
using simd::FloatType;

constexpr int kTrials = 3000;
constexpr int kWalks = 40;
constexpr std::int32_t kFillToken = -7;

// The standard's distributions differ between libraries, so only its engine is used.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t bits() { return engine_(); }
  int below(std::size_t limit) { return bits() % limit; }
  bool one_in(int count) { return below(count) == 0; }
  float between(float low, float high) { return low + (high - low) * below(1 << 24) * 0x1p-24f; }

  template <typename Value>
  Value among(std::initializer_list<Value> values) {
    return values.begin()[below(values.size())];
  }

 private:
  std::mt19937_64 engine_;
};

struct Trial {
  std::size_t vocab_size;
  FloatType type;
  int stride;
  std::vector<float> logits;  // exact in `type`
  std::vector<char> stored;
  bool has_bitmask;
  std::vector<std::uint32_t> bitmask;
  std::vector<int> history;
  std::int64_t step;
  oracle::Params params;
  sampling::Mode mode;
  std::size_t top;
};

// Cuts `value` down to the type, and returns its bits there.
std::uint32_t narrow(float& value, FloatType type) {
  std::uint32_t bits;
  std::memcpy(&bits, &value, 4);
  if (type == FloatType::kFloat32) return bits;
  const std::uint32_t sign = bits >> 31 << 15;
  if (type == FloatType::kFloat16 && std::abs(value) < 0x1p-14f) {
    value = std::trunc(value * 0x1p24f) * 0x1p-24f;
    return sign | std::uint32_t(std::abs(value) * 0x1p24f);
  }
  bits &= type == FloatType::kFloat16 ? ~0x1FFFu : ~0xFFFFu;
  std::memcpy(&value, &bits, 4);
  if (type == FloatType::kBfloat16) return bits >> 16;
  const std::uint32_t exponent = std::isfinite(value) ? (bits >> 23 & 0xFF) - 112 : 31;
  return sign | exponent << 10 | (bits >> 13 & 0x3FF);
}

float make_logit(Random& random, int shape, float place) {
  const float noise = random.between(-4, 4);
  switch (shape) {
    case 0:
      return 1.5f;
    case 1:
      return random.among({0.0f, -0.0f, 1.0f, -2.0f});
    case 2:
      return 30 * place;
    case 3:
      return -30 * place;
    case 4:
      return random.one_in(20) ? noise : -INFINITY;
    case 5:
      return noise * 1e-5f;
    case 6:
      return random.one_in(100) ? 4 * noise : noise;
    default:
      return noise;
  }
}

void make_logits(Random& random, Trial& trial) {
  const int shape = random.below(8);
  for (std::size_t token = 0; token < trial.vocab_size; ++token) {
    trial.logits.push_back(make_logit(random, shape, float(token) / trial.vocab_size));
  }
  if (random.one_in(10)) {
    const float poison = random.among({NAN, -NAN, INFINITY});
    trial.logits[random.below(trial.vocab_size)] = poison;
  }
  const std::size_t bytes = simd::size_of(trial.type);
  trial.stored = std::vector<char>(((trial.vocab_size - 1) * trial.stride + 1) * bytes, '\xFF');
  for (std::size_t token = 0; token < trial.vocab_size; ++token) {
    const std::uint32_t bits = narrow(trial.logits[token], trial.type);
    std::memcpy(&trial.stored[token * trial.stride * bytes], &bits, bytes);
  }
}

oracle::Params make_params(Random& random, const Trial& trial, int alphabet) {
  const std::size_t vocab = trial.vocab_size;
  const auto few = [&] { return random.one_in(3) ? random.below(12) : 0; };
  oracle::Params params;
  if (random.one_in(10)) params.forced = {{1, int(vocab - 1)}, {3, 0}};
  for (int left = few(); left--;) {
    const float bias = random.between(-5, 9);
    params.bias[random.below(alphabet)] = bias;
  }
  if (random.one_in(2)) {
    params.penalty_window = random.among({1, 17, 1 << 28});
    params.repetition = random.among({1.0f, 1.3f, 0.7f});
    params.frequency = random.among({0.0f, 0.3f, -0.1f});
    params.presence = random.among({0.0f, 0.6f, -3.0f});
  }
  for (int left = few(); left--;) params.forbidden.push_back(random.below(vocab));
  for (int left = few(); left--;) params.stops.push_back(random.below(alphabet));
  for (int left = few(); left--;) {
    params.bad_words.emplace_back(2 + random.below(3));
    for (int& token : params.bad_words.back()) token = random.below(alphabet);
  }
  params.ban_window = few();
  params.ngram = few();
  params.min_tokens = random.below(6);
  params.temperature = random.among({1.0f, 0.25f, 1.15f, 3.0f});
  if (random.one_in(2))
    params.top_k = random.among({1, 2, 50, 150, 1 + random.below(vocab)}) % vocab;
  if (random.one_in(2)) params.nucleus = random.among({1e-9, 0.3, 0.9, 0.99}) * (1 - 0x1p-21);
  if (random.one_in(4)) params.min_gap = random.among({0.0, -1.0, -6.7});
  params.min_p_first = random.one_in(3);
  params.nucleus_at_one = random.one_in(3);
  params.seed = random.bits();
  params.stream = random.below(1 << 20);
  return params;
}

Trial make_trial(int number) {
  Random random(number);
  Trial trial;
  trial.vocab_size = number % 300 ? 1 + random.below(random.among({40, 600, 9000})) : 131'071;
  trial.type = random.among({FloatType::kFloat32, FloatType::kFloat16, FloatType::kBfloat16});
  trial.stride = random.among({1, 1, 1, 3});
  make_logits(random, trial);

  trial.has_bitmask = random.one_in(2);
  trial.bitmask =
      std::vector<std::uint32_t>(sampling::words_for(trial.vocab_size) + random.below(3) - 1);
  const int density = random.below(4);
  for (std::uint32_t& word : trial.bitmask) {
    const std::uint32_t noise = random.bits();
    word = density == 0 || random.one_in(20) ? noise : density == 1 ? 0 : ~0u;
  }
  // A small alphabet makes n-grams and bad words recur.
  const int alphabet = std::min<int>(trial.vocab_size, random.among({2, 5, 1 << 20}));
  trial.history.resize(random.below(random.among({4, 300})));
  for (int& token : trial.history) token = random.below(alphabet);
  trial.step = random.one_in(10) ? random.bits() >> 2 : random.below(6);
  trial.params = make_params(random, trial, alphabet);
  trial.mode = sampling::Mode(random.below(3));
  trial.top = random.among({0, 1, 5, 40, 1024});
  return trial;
}

oracle::Distribution expected_of(const Trial& trial) {
  if (trial.step < 6 && trial.params.forced.count(trial.step)) {
    oracle::Distribution forced{0, std::vector<double>(trial.vocab_size)};
    forced.shares[trial.params.forced.at(trial.step)] = 1;
    forced.kept = {trial.params.forced.at(trial.step)};
    return forced;
  }
  auto scores = oracle::scores_of(trial.logits, trial.params, trial.history, trial.step);
  for (std::size_t token = 0; trial.has_bitmask && token < scores.size(); ++token) {
    const bool allowed =
        token / 32 < trial.bitmask.size() && trial.bitmask[token / 32] >> token % 32 & 1;
    if (!allowed) scores[token] = -INFINITY;
  }
  return oracle::distribution_of(scores, trial.params);
}

// The distribution of the trial's mode. The processed one is `drawn_from`.
oracle::Distribution reported_of(const Trial& trial, const oracle::Distribution& drawn_from) {
  if (drawn_from.failure || trial.mode == sampling::Mode::kProcessed) return drawn_from;
  oracle::Params plain;
  if (trial.mode == sampling::Mode::kScaled) plain.temperature = trial.params.temperature;
  return oracle::distribution_of(trial.logits, plain);
}

// The tables of a sampler whose one row is the trial's.
struct PackedRow {
  explicit PackedRow(const Trial& trial)
      : permitted(sampling::words_for(trial.vocab_size), ~0u), history(trial.history.size() + 2) {
    const oracle::Params& params = trial.params;
    std::copy(trial.history.begin(), trial.history.end(), history.begin());
    for (int token : params.forbidden) permitted[token / 32] &= ~(1u << token % 32);
    for (const auto& [token, bias] : params.bias) {
      entries.push_back({token, simd::bit_cast<std::int32_t>(bias)});
    }
    header.bias_end = entries.size();
    for (const auto& [step, token] : params.forced) entries.push_back({step, token});
    header.forced_end = entries.size();
    for (int token : params.stops) entries.push_back({token, 0});
    header.stop_end = entries.size();
    for (const std::vector<int>& word : params.bad_words) {
      for (int token : word) entries.push_back({token, 0});
      entries.back().value = word.size();
    }
    header.bad_words_end = entries.size();
    entries.shrink_to_fit();

    header.length = trial.history.size();
    header.step = trial.step;
    header.seed = params.seed;
    header.stream = params.stream;
    header.repetition_penalty = params.repetition;
    header.frequency_penalty = params.frequency;
    header.presence_penalty = params.presence;
    header.penalty_window = params.penalty_window;
    header.ban_window = params.ban_window;
    header.no_repeat_ngram = params.ngram;
    header.min_tokens = params.min_tokens;
    header.has_permitted = !params.forbidden.empty();
    header.top_k = params.top_k;
    header.scale = float(M_LOG2E / params.temperature);
    header.nucleus = params.nucleus;
    header.min_gap = params.min_gap;
    header.min_p_first = params.min_p_first;
    header.nucleus_scale = params.nucleus_at_one ? float(M_LOG2E) : header.scale;
  }

  sampling::Header header{};
  std::vector<std::uint32_t> permitted;
  std::vector<std::int32_t> history;
  std::vector<sampling::Entry> entries;
};

struct Outcome {
  std::vector<float> shares;
  std::int64_t token;
  float logprob;
  std::int32_t status[2];
  bool failed, recorded;

  // From a step with a report.
  std::int64_t reported_token = 0;
  float reported_logprob = 0, entropy = 0;
  std::vector<std::int64_t> top_tokens = {};
  std::vector<float> top_logprobs = {};
};

Outcome run(const Trial& trial, PackedRow row) {
  const sampling::Tables tables{1,
                                trial.vocab_size,
                                &row.header,
                                row.permitted.data(),
                                row.history.data(),
                                row.history.size(),
                                row.entries.data(),
                                row.entries.size()};
  Outcome outcome{std::vector<float>(trial.vocab_size, NAN), 0, 0, {}, false, false};
  sampling::Request request;
  request.rows = 1;
  request.logits = trial.stored.data();
  request.type = trial.type;
  request.token_stride = trial.stride;
  request.bitmask = trial.bitmask.data();
  request.bitmask_words = trial.has_bitmask ? std::ptrdiff_t(trial.bitmask.size()) : -1;
  request.status = outcome.status;
  request.fill_token = kFillToken;
  sampling::Request for_shares = request;
  for_shares.probabilities = outcome.shares.data();
  sampling::run(tables, for_shares);
  sampling::Request for_report = request;
  outcome.top_tokens.resize(trial.top);
  outcome.top_logprobs.resize(trial.top);
  for_report.tokens = {&outcome.reported_token, 1};
  for_report.reports = {trial.mode,
                        trial.top,
                        &outcome.reported_logprob,
                        &outcome.entropy,
                        outcome.top_tokens.data(),
                        outcome.top_logprobs.data()};
  sampling::run(tables, for_report);
  request.tokens = {&outcome.token, 1};
  request.logprobs = {&outcome.logprob, 1};
  request.record = true;
  outcome.failed = sampling::run(tables, request);
  outcome.recorded = row.header.step == trial.step + 1 &&
                     row.header.length == std::int64_t(trial.history.size() + 1) &&
                     row.history[trial.history.size()] == outcome.token;
  return outcome;
}

// What is wrong with the outcome, or null.
const char* fault_in(const Outcome& found, const oracle::Distribution& expected,
                     const Trial& trial) {
  if (found.status[0] != expected.failure || found.failed != (expected.failure != 0))
    return "status";
  if (found.recorded == found.failed) return "history";
  if (found.failed)
    return found.token == kFillToken && std::isnan(found.logprob) ? nullptr : "fill";

  // Where the edge is too close to call, the draw is checked against the step's own distribution.
  const std::vector<double> shares =
      expected.near_edge ? std::vector<double>(found.shares.begin(), found.shares.end())
                         : expected.shares;
  for (std::size_t token = 0; token < shares.size(); ++token) {
    const double margin = shares[token] ? 3e-5 * shares[token] + 1e-44 : 0;
    if (!(std::abs(found.shares[token] - shares[token]) <= margin)) return "probabilities";
  }
  if (found.token != oracle::draw(shares, trial.params, trial.step)) return "token";
  return std::abs(found.logprob - std::log(shares[found.token])) < 1e-5 ? nullptr : "logprob";
}

bool is_close(float found, double expected) {
  if (std::isnan(expected)) return std::isnan(found);
  if (std::isinf(expected)) return found == expected;
  return std::abs(found - expected) <= 1e-5 * std::max(1.0, std::abs(expected));
}

const char* fault_in_report(const Outcome& found, const oracle::Distribution& expected) {
  if (found.reported_token != found.token) return "token beside its report";
  if (expected.near_edge) return nullptr;
  const auto logprob = [&](std::int64_t token) {
    return expected.failure ? NAN : token < 0 ? -INFINITY : std::log(expected.shares[token]);
  };
  double entropy = expected.failure ? NAN : 0;
  for (int token : expected.kept) entropy -= expected.shares[token] * logprob(token);
  if (!is_close(found.entropy, entropy)) return "entropy";
  if (!is_close(found.reported_logprob, logprob(found.token))) return "reported logprob";
  for (std::size_t place = 0; place < found.top_tokens.size(); ++place) {
    const int token = place < expected.kept.size() ? expected.kept[place] : kFillToken;
    if (found.top_tokens[place] != token) return "top tokens";
    if (!is_close(found.top_logprobs[place], logprob(token))) return "top logprobs";
  }
  return nullptr;
}

// What a thread racing with the step could leave in the tables. Any result will do but a crash.
void run_on_garbage(const Trial& trial, int number) {
  Random random(~number);
  PackedRow row(trial);
  for (int left = 3; left--;) {
    const std::int64_t value = std::int64_t(random.bits()) >> random.below(64);
    std::memcpy(reinterpret_cast<char*>(&row.header) + 8 * random.below(sizeof row.header / 8),
                &value, 8);
    row.history[random.below(row.history.size())] = value;
    if (!row.entries.empty())
      std::memcpy(&row.entries[random.below(row.entries.size())], &value, 8);
  }
  run(trial, row);
}

std::uint64_t digest_of(const Outcome& outcome, std::uint64_t digest) {
  const auto mix = [&](std::uint64_t value) { digest = (digest ^ value) * 0x100000001B3; };
  mix(outcome.token);
  for (float share : outcome.shares) mix(simd::bit_cast<std::uint32_t>(share));
  if (!std::isnan(outcome.entropy)) mix(simd::bit_cast<std::uint32_t>(outcome.entropy));
  return digest;
}

}  // namespace

int main() {
  const std::vector<simd::Isa> isas = simd::available_isas();
  std::vector<std::uint64_t> digests(isas.size());
  int faults = 0, failed_rows = 0, near_edges = 0;
  for (int number = 0; number < kTrials; ++number) {
    const Trial trial = make_trial(number);
    const oracle::Distribution expected = expected_of(trial);
    const oracle::Distribution reported = reported_of(trial, expected);
    failed_rows += expected.failure != 0;
    near_edges += expected.near_edge;
    for (std::size_t index = 0; index < isas.size(); ++index) {
      const std::string isa = simd::isa_name(isas[index]);
      simd::set_isa(isa);
      const Outcome outcome = run(trial, PackedRow(trial));
      digests[index] = digest_of(outcome, digests[index]);
      const char* fault = fault_in(outcome, expected, trial);
      if (!fault) fault = fault_in_report(outcome, reported);
      if (fault) {
        std::printf("sampling, %s: trial %d has the wrong %s\n", isa.c_str(), number, fault);
        ++faults;
      }
      run_on_garbage(trial, number);
    }
  }
  for (std::size_t index = 0; index < isas.size(); ++index) {
    faults += digests[index] != digests[0];
    std::printf(
        "sampling, %s: %d trials (%d failing rows, %d near top-p's edge), digest %016" PRIx64 "\n",
        simd::isa_name(isas[index]).c_str(), kTrials, failed_rows, near_edges, digests[index]);
  }
  for (int number = 0; number < kWalks; ++number) {
    simd::set_isa(simd::isa_name(isas[number % isas.size()]));
    if (histories::walk_is_right(number)) continue;
    std::printf("sampling: walk %d left an index or a history wrong\n", number);
    ++faults;
  }
  std::printf("sampling: %d faults\n", faults);
  return faults != 0;
}
