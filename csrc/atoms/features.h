// The 320 features of a packet, and the context that runs from one packet to the next.
#pragma once

#include <vector>

#include "atoms/format.h"

namespace atom_fast::atoms {

constexpr std::size_t kFeatureDim = 320;

// So many rows, 21 MB, would not stay in the cache. AVX-512 stores them past it, which saves
// reading each line before it is written.
constexpr std::size_t kFewestStreamedRows = 16384;

enum FeatureColumn : std::size_t {
  kFirstNibbleColumns = 256,
  kLastNibbleColumns = 272,
  kLengthColumn = 288,
  kShareColumns = 289,
  kEntropyColumn = 294,
  kClassChangeColumn,
  kFirstByteColumn,
  kLastByteColumn,
  kSineColumn,
  kCosineColumn,
  kPreviousLengthColumn,
  kSimilarityColumn,
  kBoundaryColumn,
  kLevelColumn,
  kContextColumns,
};

using Context = std::array<float, 16>;

// All that a packet's features take from the packets before it.
struct Memory {
  Context context{};
  std::int64_t previous_length = 0;
};

// Packets that lie back to back from the start of a text.
struct Packets {
  Text text;
  const std::int64_t* ends;  // Offsets into the text.
  const Boundary* codes;
  std::size_t count;
  std::int64_t position;  // Of the text's first byte in the stream.
};

// Writes a row and a level for each packet, and moves `memory` past them.
void write_features(const Settings& settings, const Packets& packets, Memory& memory, float* rows,
                    std::uint8_t* levels);

// Moves `memory` past the packets. Notes the context that each one met, and its level, unless
// `contexts` is null.
void follow_context(const Packets& packets, Memory& memory, Context* contexts,
                    std::uint8_t* levels);

// The phase of a stream position.
class Phases {
 public:
  struct Wave {
    float sine, cosine;
  };

  explicit Phases(double period, std::size_t lookups = 0);

  // Tabulates a whole period if that is less work than `lookups` calls of wave().
  void tabulate_for(std::size_t lookups);

  double period() const { return period_; }
  double angle(std::int64_t position) const;

  Wave wave(std::int64_t position) const {
    if (waves_.empty() || position >= kExactInDouble) return compute_wave(position);
    return waves_[remainder(position)];
  }

 private:
  static constexpr std::int64_t kExactInDouble = std::int64_t{1} << 53;

  Wave compute_wave(std::int64_t position) const;

  std::uint64_t remainder(std::uint64_t position) const {
    const std::uint64_t below = whole_period_ - 1;
    return whole_period_ & below ? position % whole_period_ : position & below;
  }

  double period_;
  std::uint64_t whole_period_;  // 0 unless the period is a whole number.
  std::vector<Wave> waves_;
};

// write_features with phases of the settings' period, for many calls to share their table.
void write_features(const Settings& settings, const Packets& packets, const Phases& phases,
                    Memory& memory, float* rows, std::uint8_t* levels);

// Arithmetic on the counts in packets of up to kLongest bytes, done ahead of time.
struct CountTables {
  static constexpr std::size_t kLongest = 64;
  static constexpr double kEntropyUnit = 1.0 / (std::int64_t{1} << 48);

  CountTables();

  // [n][count] is count / n. Each n starts a cache line.
  alignas(64) float share[kLongest + 1][kLongest + 16];
  // count * log2(count) in kEntropyUnits. Integers add up to the same in any order, and cancel
  // exactly in a packet of one repeated byte.
  std::int64_t weight[kLongest + 1];
  std::int64_t weight_step[kLongest];  // weight[count + 1] - weight[count]
  // The first weight_steps in two parts, for lanes of 32 bits.
  static constexpr int kLowBits = 26;
  alignas(64) std::uint32_t step_low[32], step_high[32];
  double entropy_scale[kLongest + 1];  // [n] is kEntropyUnit / (8 * n).
  float over_255[256], over_7[8], over_3[4];
};

extern const CountTables kCountTables;

// Fills the 256 byte shares of a packet of any length, and returns its entropy column.
float histogram_of_long_packet(Text packet, float* shares);

}  // namespace atom_fast::atoms
