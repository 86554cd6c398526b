// A model's operations give the same bits on every instruction set and number of threads, with no
// Python. Each tensor ends where its allocation does, so a sanitizer sees any access past it.
#include <cinttypes>
#include <cstdio>
#include <deque>
#include <random>

#include "invariance/kernels.h"

namespace {

using namespace atom_fast;
using namespace invariance;

// Of x86, whose results the Python tests hold to the reference.
constexpr std::uint64_t kRecorded = 0x9A3D7E2356743858;

class Trial {
 public:
  explicit Trial(int number) : random_(number), type_(FloatType(number % 3)) {}

  std::size_t size(std::size_t most) { return 1 + random_() % most; }

  // Unaligned, with values of either sign from 1/4 to 4.
  Tensor tensor(std::array<std::size_t, 4> shape) {
    constexpr std::uint32_t kQuarter[] = {0x3E800000, 0x3400, 0x3E80},
                            kFractionBits[] = {23, 10, 7};
    const std::size_t bytes = simd::size_of(type_), type = int(type_);
    Tensor made{nullptr, type_, shape, {}};
    std::vector<char>& memory = memories_.emplace_back(1 + made.rows() * made.width() * bytes);
    for (std::size_t at = 1; at < memory.size(); at += bytes) {
      std::uint32_t bits = kQuarter[type] + random_() % (4 << kFractionBits[type]);
      bits |= random_() % 2 << (8 * bytes - 1);
      std::memcpy(&memory[at], &bits, bytes);
    }
    made.data = &memory[1];
    for (std::size_t at = 3, step = bytes; at-- > 0;) {
      step *= shape[at + 1];
      made.strides[at] = shape[at] > 1 ? step : 0;
    }
    return made;
  }

  void add_to(std::uint64_t& digest) const {
    for (const std::vector<char>& memory : memories_) {
      for (unsigned char byte : memory) digest = (digest ^ byte) * 0x100000001B3;
    }
  }

 private:
  std::mt19937 random_;
  const FloatType type_;
  std::deque<std::vector<char>> memories_;
};

void run(Trial& trial, int number, std::size_t threads) {
  const Kernels& kernels = active_kernels();
  const std::size_t rows = trial.size(number % 4 ? 20 : 90), inputs = trial.size(150);
  const std::size_t outputs = trial.size(100);
  const Tensor in = trial.tensor({1, 1, rows, inputs});
  const auto like = [&](const Tensor& other) { return trial.tensor(other.shape); };
  const auto row = [&](std::size_t width) { return trial.tensor({1, 1, 1, width}); };
  for (const bool transposed : {false, true}) {
    const Tensor weight =
        trial.tensor({1, 1, transposed ? inputs : outputs, transposed ? outputs : inputs});
    kernels.project(in, {{weight, row(outputs), trial.tensor({1, 1, rows, outputs})}}, transposed,
                    threads);
  }
  const Norm norm{row(inputs), row(inputs), 1e-5, 1, number % 2 == 0};
  kernels.normalize(in, norm, like(in), threads);
  kernels.apply(Function(number % 7), in, like(in), threads);
  const Tensor other = like(in);
  kernels.combine(in, other, number % 2, like(in), threads);

  const std::size_t heads = trial.size(4), length = trial.size(9), size = 2 * trial.size(40);
  const Tensor queries = trial.tensor({2, 2 * heads, length, size});
  const Tensor keys = trial.tensor({2, 2, trial.size(80), size}), values = like(keys);
  const Tensor cos = trial.tensor({1, 2, length, 2 * trial.size(size / 2)}), sin = like(cos);
  kernels.rotate(queries, cos, sin, like(queries), threads);
  Attention attention{queries, keys, values, {}, false, true, 0.05, number % 5 ? 0.0 : 3.0};
  if (number % 2) attention.mask = trial.tensor({2, 1, length, keys.shape[2]});
  kernels.attend(attention, trial.tensor({2, length, 2 * heads, size}), threads);
}

}  // namespace

int main() {
  for (const simd::Isa isa : simd::available_isas()) {
    simd::set_isa(simd::isa_name(isa));
    for (const std::size_t threads : {1, 3}) {
      std::uint64_t digest = 0;
      for (int number = 0; number < 126; ++number) {
        Trial trial(number);
        run(trial, number, threads);
        trial.add_to(digest);
      }
      std::printf("invariance, %s, %zu threads: %016" PRIx64 "\n", simd::isa_name(isa).c_str(),
                  threads, digest);
      if (digest != kRecorded) return 1;
    }
  }
}
