#include "atoms/features.h"

#include "atoms/kernels.h"

namespace atom_fast::atoms {
namespace {

// The format keeps denormals, which torch.set_flush_denormal or a library built with fast-math
// may have switched off in the calling thread.
class KeepDenormals {
 public:
  KeepDenormals() : saved_(read()) {
    if (saved_ & kFlushBits) write(saved_ & ~kFlushBits);
  }
  ~KeepDenormals() {
    if (saved_ & kFlushBits) write(saved_);
  }

 private:
#ifdef ATOM_FAST_X86
  static constexpr std::uint64_t kFlushBits = 0x8040;
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t control) { _mm_setcsr(control); }
#else
  static constexpr std::uint64_t kFlushBits = 1 << 24;
  static std::uint64_t read() {
    std::uint64_t control;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    return control;
  }
  static void write(std::uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control)); }
#endif
  std::uint64_t saved_;
};

// Calls with few packets share one table, made once they have asked for enough phases to repay it.
const Phases& kept_phases(double period, std::size_t lookups) {
  thread_local struct {
    Phases phases{1};
    std::size_t lookups = 0;
  } kept;
  if (kept.phases.period() != period) kept = {Phases(period)};
  kept.phases.tabulate_for(kept.lookups += lookups);
  return kept.phases;
}

constexpr double kLongestKeptPeriod = 65536;

}  // namespace

void write_features(const Settings& settings, const Packets& packets, Memory& memory, float* rows,
                    std::uint8_t* levels) {
  const double period = settings.phase_period;
  if (period <= kLongestKeptPeriod) {
    write_features(settings, packets, kept_phases(period, packets.count), memory, rows, levels);
  } else {
    write_features(settings, packets, Phases(period, packets.count), memory, rows, levels);
  }
}

void write_features(const Settings& settings, const Packets& packets, const Phases& phases,
                    Memory& memory, float* rows, std::uint8_t* levels) {
  const KeepDenormals guard;
  active_kernels().write_features(settings, packets, phases, memory, rows, levels);
}

void follow_context(const Packets& packets, Memory& memory, Context* contexts,
                    std::uint8_t* levels) {
  const KeepDenormals guard;
  active_kernels().follow_context(packets, memory, contexts, levels);
}

Phases::Phases(double period, std::size_t lookups)
    : period_(period),
      whole_period_(period < kExactInDouble && period == std::floor(period) ? period : 0) {
  tabulate_for(lookups);
}

void Phases::tabulate_for(std::size_t lookups) {
  if (!waves_.empty() || whole_period_ > lookups / 2) return;
  waves_.resize(whole_period_);
  for (std::size_t position = 0; position < whole_period_; ++position) {
    waves_[position] = compute_wave(position);
  }
}

double Phases::angle(std::int64_t position) const {
  const double offset = whole_period_ && position < kExactInDouble
                            ? static_cast<double>(remainder(position))
                            : std::fmod(static_cast<double>(position), period_);
  return 2 * M_PI * offset / period_;
}

Phases::Wave Phases::compute_wave(std::int64_t position) const {
  const double phase = angle(position);
  return {static_cast<float>(std::sin(phase)), static_cast<float>(std::cos(phase))};
}

CountTables::CountTables() : share(), weight(), entropy_scale() {
  for (std::size_t n = 1; n <= kLongest; ++n) {
    for (std::size_t count = 0; count <= n; ++count) {
      share[n][count] = static_cast<float>(count) / static_cast<float>(n);
    }
    weight[n] = std::llround(n * std::log2(static_cast<double>(n)) / kEntropyUnit);
    weight_step[n - 1] = weight[n] - weight[n - 1];
    entropy_scale[n] = kEntropyUnit / (8.0 * n);
  }
  for (std::size_t count = 0; count < std::size(step_low); ++count) {
    step_low[count] = weight_step[count] & ((1 << kLowBits) - 1);
    step_high[count] = weight_step[count] >> kLowBits;
  }
  for (int byte = 0; byte < 256; ++byte) over_255[byte] = static_cast<float>(byte / 255.0);
  for (int code = 0; code < 8; ++code) over_7[code] = static_cast<float>(code / 7.0);
  for (int level = 0; level < 4; ++level) over_3[level] = static_cast<float>(level / 3.0);
}

const CountTables kCountTables;

float histogram_of_long_packet(Text packet, float* shares) {
  std::size_t counts[256] = {};
  for (std::size_t at = 0; at < packet.size; ++at) ++counts[packet.bytes[at]];
  double sum = 0;
  for (int byte = 0; byte < 256; ++byte) {
    const float share = static_cast<float>(counts[byte]) / static_cast<float>(packet.size);
    shares[byte] = share;
    if (counts[byte]) sum += share * std::log2(static_cast<double>(share));
  }
  return static_cast<float>(-sum / 8);
}

}  // namespace atom_fast::atoms
