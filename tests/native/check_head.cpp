// The head's logits, bounds and screening on every instruction set, with no Python.
// Each matrix ends where its allocation does, so a sanitizer sees any access past it.
//
// The digest that it prints covers every logit and token, and is the same on all machines.
#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <iterator>
#include <random>
#include <vector>

#include "head/head.h"
#include "head/screen.h"
#include "head/table.h"
#include "simd/isa.h"

namespace {

using namespace atom_fast;
using Type = simd::FloatType;
using Random = std::mt19937;

constexpr int kTrials = 240, kScreenings = 12;
constexpr float kUnwritten = -12345;

// The table holds kBytes and kExtremes without loss, so their bounds leave no room for a wrong
// product. kExtremes are the bytes that saturate a sum of pairs, and kTiny are subnormal.
enum Shape { kNoise, kBytes, kExtremes, kTiny };

float noise(Random& random) { return (random() >> 8) * 0x1p-23f - 1; }

// Rows with gaps between them, which start at the second byte, so they are not aligned.
struct Rows {
  Rows(Random& random, Shape shape, Type type, std::size_t rows, std::size_t width)
      : shape(shape), size(simd::size_of(type)) {
    const std::size_t stride = (width + random() % 3) * size;
    bytes.assign(1 + (rows - 1) * stride + width * size, '\xFF');
    matrix = {&bytes[1], type, rows, width, std::ptrdiff_t(stride)};
    for (std::size_t row = 0; row < rows; ++row) {
      const std::size_t peak = random() % width;
      for (std::size_t column = 0; column < width; ++column) {
        const float sign = row % 3 == 0 || (row % 3 == 2 && random() % 2) ? 1 : -1;
        const bool is_extreme = shape == kExtremes || (shape == kBytes && column == peak);
        const float value = is_extreme        ? sign * 127 / 128
                            : shape == kBytes ? std::round(noise(random) * 127) / 128
                                              : noise(random) * (shape == kTiny ? 0x1p-127f : 1);
        const std::uint32_t bits = bits_of(value);
        std::memcpy(start(row) + column * size, &bits, size);
        values.push_back(simd::read_float(start(row) + column * size, type));
      }
    }
  }
  Rows(const Rows&) = delete;

  std::uint32_t bits_of(float value) const {
    const auto bits = simd::bit_cast<std::uint32_t>(value);
    if (matrix.type != Type::kFloat16) return bits >> (32 - 8 * size);
    return bits >> 31 << 15 | simd::bit_cast<std::uint32_t>(std::abs(value) * 0x1p-112f) >> 13;
  }
  char* start(std::size_t row) { return &bytes[1 + row * matrix.stride]; }
  const float* operator[](std::size_t row) const { return &values[row * matrix.width]; }

  const Shape shape;
  const std::size_t size;
  std::vector<char> bytes;
  std::vector<float> values;
  head::Matrix matrix;
};

struct Sizes {
  std::size_t vocab_size, width, queries;
};

// Sums of extreme bytes come nearest to overflow at the greatest width.
Sizes sizes_of(Random& random, int number) {
  constexpr std::size_t kWidths[] = {1, 3, 15, 16, 17, 63, 64, 65, 100, 129, 257};
  if (number == 8) return {2, head::kMaxWidth, 2};
  if (number % 60 == 0) return {1101, 257, 8};  // enough for threads
  if (number % 60 == 1) return {5, 3301, 21};   // more queries than one pass takes
  if (number % 60 == 2) return {37, 65, 19};
  return {1 + random() % 70, kWidths[random() % std::size(kWidths)], 1 + random() % 9};
}

struct Trial {
  Trial(int number, Sizes sizes, Shape of_weights, Shape of_states)
      : random(number),
        vocab_size(sizes.vocab_size),
        width(sizes.width),
        count(sizes.queries),
        threads(1 + random() % 3),
        weights(random, of_weights, Type(number / 12 % 3), vocab_size, width),
        states(random, of_states, Type(random() % 3), count, width),
        head{weights.matrix, nullptr, 1, 0},
        centring{std::vector<double>(width), std::vector<double>(width),
                 std::vector<double>(width, 1)} {
    if (random() % 2) {
      for (std::size_t token = 0; token < vocab_size; ++token) bias.push_back(noise(random));
      head.bias = reinterpret_cast<const char*>(bias.data());
    }
    if (random() % 2) head.scale = 1.25f + noise(random);
    if (random() % 3 == 0) head.softcap = random() % 2 ? 30 : 0.7f;
    for (std::size_t column = 0; of_weights == kNoise && column < width; ++column) {
      centring.mean_row[column] = noise(random) / 4;
      centring.typical_state[column] = noise(random) / 4;
      centring.column_scales[column] = 1 + noise(random) / 2;
    }
  }

  std::vector<float> blank() const { return std::vector<float>(count * vocab_size, kUnwritten); }

  Random random;
  const std::size_t vocab_size, width, count, threads;
  Rows weights, states;
  std::vector<float> bias;
  head::Head head;
  head::Centring centring;
};

// As in atom_fast/reference/head.py.
float logit_of(const Trial& trial, std::size_t query, std::size_t token) {
  float sums[16] = {};
  for (std::size_t column = 0; column < trial.width; ++column) {
    float& sum = sums[column % 16];
    sum = std::fma(trial.states[query][column], trial.weights[token][column], sum);
  }
  for (int half = 8; half; half /= 2) {
    for (int each = 0; each < half; ++each) sums[each] += sums[each + half];
  }
  const float logit = (trial.head.bias ? sums[0] + trial.bias[token] : sums[0]) * trial.head.scale;
  if (!trial.head.softcap) return logit;
  const float y = std::clamp(logit / trial.head.softcap, -10.0f, 10.0f) / 16, square = y * y;
  float t = y * ((square + 105) * square + 945) / ((15 * square + 420) * square + 945);
  for (int doubling = 0; doubling < 4; ++doubling) t = (t + t) / (t * t + 1);
  return t * trial.head.softcap;
}

// How far a bound may be above its logit, in table.h's terms: twice what rounding to bytes can
// leave, and a little for rounding to floats.
double room_of(const Trial& trial, std::size_t query, std::size_t token, int planes) {
  const head::Centring& centring = trial.centring;
  double row_peak = 0, state_peak = 0;
  for (std::size_t column = 0; column < trial.width; ++column) {
    const double w = trial.weights[token][column] - centring.mean_row[column];
    const double x = trial.states[query][column] - centring.typical_state[column];
    row_peak = std::max(row_peak, std::abs(w * centring.column_scales[column]));
    state_peak = std::max(state_peak, std::abs(x / centring.column_scales[column]));
  }
  const bool is_plain = trial.weights.shape != kNoise;
  const bool has_whole_state =
      is_plain && (trial.states.shape == kBytes || trial.states.shape == kExtremes);
  const double error = is_plain ? 0 : 1.0 / 254;
  const double residue = has_whole_state ? 0 : planes == 1 ? 1.0 / 254 : 1.0 / 254 / 254;
  const double bytes = 2 * (error + residue) * row_peak * state_peak;
  const double floats = 0x1p-16 + trial.width * 0x1p-26;
  return (bytes + floats) * trial.width * trial.head.scale + trial.head.softcap * 0x1p-16;
}

// As torch.set_flush_denormal does.
void toggle_flushing() {
#ifdef ATOM_FAST_X86
  _mm_setcsr(_mm_getcsr() ^ 0x8040);
#else
  std::uint64_t bits;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  asm volatile("msr fpcr, %0" : : "r"(bits ^ 1 << 24) : "memory");
#endif
}

void absorb(std::uint64_t& digest, std::uint32_t bits) { digest = (digest ^ bits) * 0x100000001B3; }

const char* fault_in_logits(const Trial& trial, head::Tokens tokens,
                            const std::vector<float>& expected, std::uint64_t& digest) {
  std::vector<float> logits = trial.blank();
  const head::Queries queries(trial.states.matrix, logits.data(), trial.vocab_size);
  toggle_flushing();
  head::multiply(trial.head, queries.all(), tokens, trial.threads);
  toggle_flushing();
  for (float logit : logits) absorb(digest, simd::bit_cast<std::uint32_t>(logit));
  return std::memcmp(logits.data(), expected.data(), 4 * logits.size()) ? "a wrong logit" : nullptr;
}

const char* fault_in_table(Trial& trial, head::Tokens tokens, const std::vector<float>& expected) {
  const head::Table table(trial.head.weights, trial.centring, trial.threads);
  std::vector<float> bounds = trial.blank();
  const head::Queries queries(trial.states.matrix, bounds.data(), trial.vocab_size);
  std::vector<head::Probe> probes;
  for (int planes : {1, 2}) {
    std::fill(bounds.begin(), bounds.end(), kUnwritten);
    probes.clear();
    for (head::Query query : queries.all()) {
      std::optional<head::Probe> probe = table.probe(query, planes);
      if (!probe) return "no probe";
      probes.push_back(std::move(*probe));
    }
    table.bound(trial.head, probes, planes, tokens, trial.threads);
    for (std::size_t each = 0; each < bounds.size(); ++each) {
      const std::size_t query = each / trial.vocab_size, token = each % trial.vocab_size;
      const double room = expected[each] == kUnwritten ? 0 : room_of(trial, query, token, planes);
      if (!(bounds[each] >= expected[each])) return "a bound below its logit";
      if (bounds[each] > expected[each] + room) return "a loose bound";
    }
  }
  return nullptr;
}

// Returns each row's token and the bits of its log-probability.
std::vector<std::int64_t> step(const sampling::Tables& tables, sampling::Request request,
                               const std::vector<float>& logits) {
  std::vector<std::int64_t> drawn(2 * request.rows);
  std::vector<std::int32_t> status(tables.rows + 1);
  request.logits = logits.data();
  request.tokens = {&drawn[0], 1};
  request.logprobs = {&drawn[request.rows], 2};
  request.status = status.data();
  return sampling::run(tables, request) ? std::vector<std::int64_t>{} : drawn;
}

// Adds one to `saving` if most logits stayed bounds.
const char* fault_in_screening(int number, int& saving, std::uint64_t& digest) {
  Trial trial(13 * number, {2003, 97, std::size_t(1 + number % 6)}, kNoise, kNoise);
  const std::size_t words = sampling::words_for(trial.vocab_size);
  std::vector<sampling::Header> headers(trial.count);
  for (sampling::Header& header : headers) {
    header.seed = trial.random();
    header.repetition_penalty = 1;
    header.scale = header.nucleus_scale = 2;
    header.top_k = trial.random() % 3 * 5;
    header.min_gap = header.top_k ? -INFINITY : -0x1p-10;
    header.nucleus = header.top_k == 10 ? 0.9 : 1;
  }
  std::vector<std::uint32_t> bitmask(trial.count * words), permitted(bitmask.size(), ~0u);
  for (std::uint32_t& word : bitmask) word = trial.random() | trial.random();
  std::vector<std::int32_t> history(2 * trial.count);  // A draw needs room for its token.
  const sampling::Tables tables{trial.count,    trial.vocab_size,
                                headers.data(), permitted.data(),
                                history.data(), 2,
                                nullptr,        0};
  sampling::Request request;
  request.rows = trial.count;
  request.row_stride = trial.vocab_size;
  request.threads = trial.threads;
  if (number % 4 == 3) {
    request.bitmask = bitmask.data();
    request.bitmask_stride = request.bitmask_words = words;
  }

  std::vector<float> plain = trial.blank(), mixed = trial.blank();
  const head::Queries for_plain(trial.states.matrix, plain.data(), trial.vocab_size);
  const head::Queries for_mixed(trial.states.matrix, mixed.data(), trial.vocab_size);
  head::multiply(trial.head, for_plain.all(), {nullptr, 0, trial.vocab_size}, trial.threads);
  const head::Table table(trial.head.weights, trial.centring, trial.threads);
  const head::Screened screened =
      head::screen(trial.head, &table, for_mixed.all(), tables, request);
  saving += screened.exact < screened.bounded / 2;
  const std::vector<std::int64_t> drawn = step(tables, request, mixed);
  for (std::int64_t value : drawn) absorb(digest, value);
  return drawn.empty() || drawn != step(tables, request, plain) ? "a wrong draw" : nullptr;
}

}  // namespace

int main() {
  const std::vector<simd::Isa> isas = simd::available_isas();
  std::vector<std::uint64_t> digests(isas.size());
  int faults = 0;
  const auto note = [&](const char* kind, int number, const char* fault) {
    if (!fault) return;
    std::printf("head, %s: %s %d has %s\n", simd::isa_name(simd::active_isa()).c_str(), kind,
                number, fault);
    ++faults;
  };
  for (int number = 0; number < kTrials; ++number) {
    Random random(~number);
    Trial trial(number, sizes_of(random, number), Shape(number % 3), Shape(number / 3 % 4));
    // Lists are sparse, or have runs that fill a vector.
    std::vector<std::int32_t> listed;
    const int kind = trial.vocab_size < 6 ? 0 : random() % 4;
    for (std::size_t token = 0; token < trial.vocab_size; ++token) {
      if (kind < 2 || !token || random() % (kind == 2 ? 2 : 30)) listed.push_back(token);
    }
    const std::size_t first = kind ? random() % (listed.size() / 4 + 1) : 0;
    const head::Tokens tokens{kind < 2 ? nullptr : listed.data(), first, listed.size() - first};
    std::vector<float> expected = trial.blank();
    for (std::size_t query = 0; query < trial.count; ++query) {
      for (std::size_t index = 0; index < tokens.count; ++index) {
        expected[query * trial.vocab_size + tokens[index]] = logit_of(trial, query, tokens[index]);
      }
    }
    for (std::size_t index = 0; index < isas.size(); ++index) {
      simd::set_isa(simd::isa_name(isas[index]));
      note("trial", number, fault_in_logits(trial, tokens, expected, digests[index]));
      note("trial", number, fault_in_table(trial, tokens, expected));
    }
  }
  for (std::size_t index = 0; index < isas.size(); ++index) {
    simd::set_isa(simd::isa_name(isas[index]));
    int saving = 0;
    for (int number = 0; number < kScreenings; ++number) {
      note("screening", number, fault_in_screening(number, saving, digests[index]));
    }
    // Screenings that fall back to the whole product would prove nothing.
    faults += !saving || digests[index] != digests[0];
    std::printf("head, %s: %d trials, %d screenings (%d saved work), digest %016" PRIx64 "\n",
                simd::isa_name(isas[index]).c_str(), kTrials, kScreenings, saving, digests[index]);
  }
  std::printf("head: %d faults\n", faults);
  return faults != 0;
}
