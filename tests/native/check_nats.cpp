// token_nats and token_logprobs against plain sums in double, on every instruction set, with no
// Python. Each batch ends where its allocation does, so a sanitizer sees any access past it.
#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "nats/nats.h"
#include "nats/token_logprobs.h"
#include "simd/isa.h"

namespace {

using namespace atom_fast;
using Type = simd::FloatType;

constexpr int kTrials = 300;
constexpr int kRows = 4;

// By type: the bits of infinity and of 1, and the width of the fraction.
constexpr std::uint32_t kInfinityBits[] = {0x7F800000, 0x7C00, 0x7F80};
constexpr std::uint32_t kOneBits[] = {0x3F800000, 0x3C00, 0x3F80};
constexpr int kFractionBits[] = {23, 10, 7};

struct Trial {
  Type type;
  std::ptrdiff_t vocab_size, stride;
  std::vector<char> bytes;  // The logits start at the second, so they are not aligned.
  std::vector<std::int64_t> offsets, targets;

  std::size_t place(int row, std::ptrdiff_t token) const {
    return 1 + (offsets[row] + token * stride) * simd::size_of(type);
  }
  double at(int row, std::ptrdiff_t token) const {
    return simd::read_float(&bytes[place(row, token)], type);
  }
};

Trial make_trial(int number) {
  std::mt19937 random(number);
  const int type = number % 3;
  Trial trial{Type(type), 1, number % 4 ? 1 : 3, {}, {}, {}};
  // The first few are long enough for threads.
  trial.vocab_size = number < 3 ? 1'000'003 : 1 + random() % (number % 2 ? 200 : 7000);
  if (number % 7 == 6) trial.vocab_size = 2048 * (1 + number % 2);
  for (int row = 0; row < kRows; ++row) {
    trial.offsets.push_back(row * trial.vocab_size * trial.stride);
    trial.targets.push_back(random() % trial.vocab_size);
  }
  const std::size_t width = simd::size_of(trial.type);
  trial.bytes.resize(trial.place(kRows - 1, trial.vocab_size - 1) + width);
  const auto put = [&](int row, std::ptrdiff_t token, std::uint32_t bits) {
    std::memcpy(&trial.bytes[trial.place(row, token)], &bits, width);
  };
  const std::uint32_t sign = 1u << (8 * width - 1), infinity = kInfinityBits[type];
  for (int row = 0; row < kRows; ++row) {
    const std::uint32_t range = (1 + random() % 8) << kFractionBits[type];
    const std::ptrdiff_t masked = row == 1 ? random() % (trial.vocab_size + 1) : 0;
    for (std::ptrdiff_t token = 0; token < trial.vocab_size; ++token) {
      const std::uint32_t size = kOneBits[type] + random() % range;
      put(row, token, token < masked ? sign | infinity : size | (random() & sign));
    }
  }
  if (number % 5 == 4) put(2, random() % trial.vocab_size, infinity + number % 2);  // or a NaN
  if (number % 11 == 9) {
    trial.targets[0] = nats::kIgnored;
    trial.offsets[0] = std::int64_t{1} << 40;  // Reading this row would crash.
  }
  if (number % 11 == 10) trial.targets[0] = number % 2 ? -1 : trial.vocab_size;
  return trial;
}

double expected_of(const Trial& trial, int row) {
  const std::int64_t target = trial.targets[row];
  if (target == nats::kIgnored) return 0;
  if (target < 0 || target >= trial.vocab_size) return NAN;
  double best = -INFINITY, total = 0;
  for (int token = 0; token < trial.vocab_size; ++token)
    best = std::max(best, trial.at(row, token));
  for (int token = 0; token < trial.vocab_size; ++token) {
    total += std::exp(trial.at(row, token) - best);
  }
  return best - trial.at(row, target) + std::log(total);
}

double error_of(float found, double expected) {
  if (found == expected || (std::isnan(found) && std::isnan(expected))) return 0;
  return std::abs(found - expected) / std::max(1.0, std::abs(expected));
}

void absorb(std::uint64_t& digest, float value) {
  // The sign of a NaN is the processor's choice.
  digest =
      (digest ^ simd::bit_cast<std::uint32_t>(std::isnan(value) ? NAN : value)) * 0x100000001B3;
}

// Each token's log-probability, or one value for all if the row is ignored or has no target.
std::vector<double> logs_of(const Trial& trial, int row, double temperature) {
  const std::int64_t target = trial.targets[row];
  std::vector<double> logs(trial.vocab_size, target == nats::kIgnored ? 0 : NAN);
  if (target < 0 || target >= trial.vocab_size) return logs;
  for (int token = 0; token < trial.vocab_size; ++token)
    logs[token] = trial.at(row, token) / temperature;
  const double best = *std::max_element(logs.begin(), logs.end());
  double total = 0;
  for (const double log : logs) total += std::exp(log - best);
  const double log_total = std::log(total);
  for (double& log : logs) log = log - best - log_total;
  return logs;
}

// Returns how many of the results and of the gradient's items are wrong.
int check_logprobs(const Trial& trial, const nats::Batch& batch, double temperature,
                   std::size_t threads, std::uint64_t& digest) {
  constexpr float kByLogprob[kRows] = {1, -0.5f, 0, 0.75f}, kByEntropy[kRows] = {0, 0.25f, 1, -1};
  const float scale = 1 / (0.6931471805599453 * temperature);
  const std::size_t width = simd::size_of(trial.type);
  float logprobs[kRows], entropies[kRows];
  nats::Softmax softmaxes[kRows];
  std::vector<char> gradient(kRows * trial.vocab_size * width, 1);
  nats::token_logprobs(batch, scale, threads, logprobs, entropies, softmaxes);
  nats::token_logprobs_gradient(batch, scale, softmaxes, kByLogprob, kByEntropy, threads,
                                gradient.data());

  int faults = 0;
  const double rounding = std::ldexp(1, -1 - kFractionBits[int(trial.type)]);
  const auto compare = [&](float found, double expected, double allowed) {
    absorb(digest, found);
    faults += !(error_of(found, expected) <= allowed);
  };
  const auto surprise = [](double log) { return log == -INFINITY ? 0 : -log; };
  for (int row = 0; row < kRows; ++row) {
    const std::int64_t target = trial.targets[row];
    const std::vector<double> logs = logs_of(trial, row, temperature);
    double entropy = 0;
    for (const double log : logs) entropy += std::exp(log) * surprise(log);
    compare(logprobs[row], logs[std::clamp<std::int64_t>(target, 0, trial.vocab_size - 1)], 1e-5);
    compare(entropies[row], entropy, 1e-5);
    for (int token = 0; token < trial.vocab_size; ++token) {
      const double probability = std::exp(logs[token]);
      const double slope = kByLogprob[row] * ((token == target) - probability) +
                           kByEntropy[row] * probability * (surprise(logs[token]) - entropy);
      const double expected = target == nats::kIgnored ? 0 : slope / temperature;
      const char* const item = &gradient[(row * trial.vocab_size + token) * width];
      const double size = std::isnan(expected) ? 0 : std::min(1.0, std::abs(expected));
      compare(simd::read_float(item, trial.type), expected, (rounding + 1e-5) * size + 1e-6);
    }
  }
  return faults;
}

}  // namespace

int main() {
  const std::vector<simd::Isa> isas = simd::available_isas();
  std::vector<std::uint64_t> digests(isas.size());
  int faults = 0;
  double worst = 0;
  for (int number = 0; number < kTrials; ++number) {
    const Trial trial = make_trial(number);
    const nats::Batch batch{&trial.bytes[1],     trial.type, trial.vocab_size,
                            trial.stride,        kRows,      trial.offsets.data(),
                            trial.targets.data()};
    for (std::size_t index = 0; index < isas.size(); ++index) {
      const std::string isa = simd::isa_name(isas[index]);
      simd::set_isa(isa);
      float found[kRows];
      nats::token_nats(batch, 2 + index, found);
      for (int row = 0; row < kRows; ++row) {
        const double error = error_of(found[row], expected_of(trial, row));
        worst = std::max(worst, error);
        absorb(digests[index], found[row]);
        if (error <= 1e-5) continue;
        std::printf("nats, %s: trial %d is wrong in row %d\n", isa.c_str(), number, row);
        ++faults;
      }
      const double temperature = 0.5 + 0.3 * (number % 13);
      if (const int wrong = check_logprobs(trial, batch, temperature, 2 + index, digests[index])) {
        std::printf("logprobs, %s: trial %d has %d wrong values\n", isa.c_str(), number, wrong);
        ++faults;
      }
    }
  }
  for (std::size_t index = 0; index < isas.size(); ++index) {
    faults += digests[index] != digests[0];
    std::printf("nats, %s: %d trials, digest %016" PRIx64 "\n", simd::isa_name(isas[index]).c_str(),
                kTrials, digests[index]);
  }
  std::printf("nats: %d faults, worst error %.2g\n", faults, worst);
  return faults != 0;
}
