// Fills the table's rows, in double. table.h names the quantities.

using Doubles = double __attribute__((vector_size(4 * kLanes)));
constexpr int kDoubleLanes = kLanes / 2;

inline double total_of(Doubles lanes) {
  double total = 0;
  for (int lane = 0; lane < kDoubleLanes; ++lane) total += lanes[lane];
  return total;
}

template <simd::FloatType kType>
inline void widen_row(const char* from, std::size_t width, double* to) {
  std::size_t column = 0;
  for (; column + kLanes <= width; column += kLanes) {
    const Floats lanes = load_widened<kType>(from + column * simd::size_of(kType));
    for (int lane = 0; lane < kLanes; ++lane) to[column + lane] = lanes[lane];
  }
  for (; column < width; ++column) {
    to[column] = simd::read_float(from + column * simd::size_of(kType), kType);
  }
}

void fill_part(const Matrix& weights, Table& table, Tokens tokens) {
  using Type = simd::FloatType;
  const std::size_t width = padded(weights.width);
  const double* const mean_row = table.centring.mean_row.data();
  const double* const typical_state = table.centring.typical_state.data();
  const double* const column_scales = table.centring.column_scales.data();
  std::vector<double> buffer(width);
  double* __restrict const row = buffer.data();
  for (std::size_t index = 0; index < tokens.count; ++index) {
    const std::size_t token = tokens[index];
    const char* const from = weights.row(token);
    if (weights.type == Type::kFloat32) widen_row<Type::kFloat32>(from, weights.width, row);
    if (weights.type == Type::kFloat16) widen_row<Type::kFloat16>(from, weights.width, row);
    if (weights.type == Type::kBfloat16) widen_row<Type::kBfloat16>(from, weights.width, row);
    std::fill(row + weights.width, row + width, 0.0);

    Doubles offset{}, norm{}, peaks{};
    for (std::size_t column = 0; column < width; column += kDoubleLanes) {
      const Doubles w = load_lanes<Doubles>(row + column);
      const Doubles centred = (w - load_lanes<Doubles>(mean_row + column)) *
                              load_lanes<Doubles>(column_scales + column);
      offset += w * load_lanes<Doubles>(typical_state + column);
      norm += w * w;
      const Doubles square = centred * centred;
      peaks = square > peaks ? square : peaks;
      store_lanes(row + column, centred);
    }
    double peak = 0;
    for (int lane = 0; lane < kDoubleLanes; ++lane) peak = std::max(peak, double{peaks[lane]});
    const float step = table.steps[token] = raised(std::sqrt(peak) / 127);

    // Adding this rounds to a whole number q, and leaves q + 128 in the low byte.
    constexpr double kRounder = 0x1.8p52 + 128;
    const double inverse = 1 / double{step};
    Doubles error{}, size{};
    for (std::size_t column = 0; column < width; column += kDoubleLanes) {
      const Doubles centred = load_lanes<Doubles>(row + column);
      const Doubles rounded = centred * inverse + kRounder;
      const Doubles kept = (rounded - kRounder) * double{step}, lost = centred - kept;
      error += lost * lost;
      size += kept * kept;
      store_lanes(row + column, rounded);
    }
    std::uint8_t* __restrict const bytes = table.row(token);
    for (std::size_t column = 0; column < width; ++column) {
      bytes[column] = simd::bit_cast<std::uint64_t>(row[column]);
    }
    table.offsets[token] = raised(total_of(offset));
    table.norms[token] = raised(std::sqrt(total_of(norm)));
    table.sizes[token] = raised(std::sqrt(total_of(size)));
    table.errors[token] = raised(std::sqrt(total_of(error)) + table.sizes[token] * kDoubleSlack);
  }
}
