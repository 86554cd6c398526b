// The same sums for many rows. Both sides are first copied so that the columns of each running sum
// are adjacent. A tile of outputs then stays in registers while both stream past it.

constexpr std::size_t kPanelWidth = 2 * kLanes, kTileRows = 6;

// From `count` rows to [16 sums, columns of each, kCount], with zeros for the rows beyond.
template <std::size_t kCount, typename RowAt>
inline void interleave(const RowAt& row_at, std::size_t count, std::size_t width, FloatType type,
                       float* to) {
  const std::size_t per_sum = parts_of(width, 16);
  const char* rows[kCount];
  for (std::size_t row = 0; row < count; ++row) rows[row] = row_at(row);
  float some[kCount][16] = {};
  for (std::size_t first = 0; first < width; first += 16) {
    with_type(type, [&](auto type) {
      for (std::size_t row = 0; row < count; ++row) {
        for (std::size_t at = first; at < first + 16; at += kLanes) {
          const char* const from = rows[row] + at * simd::size_of(type);
          store_lanes(some[row] + at % 16, load_some<type>(from, width - std::min(at, width)));
        }
      }
    });
    for (std::size_t sum = 0; sum < 16; ++sum) {
      float* const line = to + (sum * per_sum + first / 16) * kCount;
      for (std::size_t row = 0; row < kCount; ++row) line[row] = some[row][sum];
    }
  }
}

// The weights of the outputs from `first` on, in that layout.
inline void fill_panel(const Projection& layer, bool transposed, std::size_t first, float* panel) {
  const Tensor& weight = layer.weight;
  const std::size_t count = std::min(kPanelWidth, layer.out.width() - first);
  if (!transposed) {
    const auto row_at = [&](std::size_t row) { return weight.at(0, 0, first + row); };
    return interleave<kPanelWidth>(row_at, count, weight.width(), weight.type, panel);
  }
  const std::size_t inputs = weight.shape[2], per_sum = parts_of(inputs, 16);
  with_type(weight.type, [&](auto type) {
    for (std::size_t input = 0; input < 16 * per_sum; ++input) {
      for (std::size_t at = 0; at < kPanelWidth; at += kLanes) {
        const char* const from = weight.at(0, 0, input) + (first + at) * simd::size_of(type);
        __builtin_prefetch(from + 16 * weight.strides[2]);
        store_lanes(panel + (input % 16 * per_sum + input / 16) * kPanelWidth + at,
                    input < inputs && at < count ? load_some<type>(from, count - at) : Floats{});
      }
    }
  });
}

// products[2 * row + half] is for one half of the panel.
__attribute__((noinline)) void multiply_tile(const float* panel, const float* tile,
                                             std::size_t per_sum, Floats* products) {
  Floats all[2 * kTileRows][16];
  for (int sum = 0; sum < 16; ++sum) {
    Floats sums[2 * kTileRows] = {};
    for (std::size_t step = 0; step < per_sum; ++step, panel += kPanelWidth, tile += kTileRows) {
      const Floats low = load_lanes(panel), high = load_lanes(panel + kLanes);
      __builtin_prefetch(tile + 256);
#pragma GCC unroll 6
      for (std::size_t row = 0; row < kTileRows; ++row) {
        const Floats factor = splat(tile[row]);
        sums[2 * row] = fused(low, factor, sums[2 * row]);
        sums[2 * row + 1] = fused(high, factor, sums[2 * row + 1]);
      }
    }
#pragma GCC unroll 12
    for (std::size_t each = 0; each < 2 * kTileRows; ++each) all[each][sum] = sums[each];
  }
  for (std::size_t each = 0; each < 2 * kTileRows; ++each) {
    products[each] = fold_vectors<16>(all[each], Sum());
  }
}

void project_panel(const Projection& layer, const float* panel, std::size_t first_output,
                   const FloatRows& tiles, std::size_t first_row, std::size_t rows) {
  const std::size_t halves = first_output + kLanes < layer.out.width() ? 2 : 1;
  for (std::size_t start = 0; start < rows; start += kTileRows) {
    Floats products[2 * kTileRows];
    multiply_tile(panel, tiles[start / kTileRows], tiles.width / kTileRows / 16, products);
    with_type(layer.out.type, [&](auto type) {
      for (std::size_t row = 0; row < std::min(kTileRows, rows - start); ++row) {
        for (std::size_t half = 0; half < halves; ++half) {
          finish<type>(layer, first_row + start + row, first_output + half * kLanes,
                       products[2 * row + half]);
        }
      }
    });
  }
}

void project_many(const Tensor& in, const std::vector<Projection>& layers, bool transposed,
                  std::size_t threads) {
  const std::size_t width = in_sixteens(in.width());
  // So many rows stay in the last cache while the panels take turns.
  const std::size_t blocks = parts_of(in.rows(), std::max<std::size_t>(256, (1 << 20) / width));
  const std::size_t most = parts_of(parts_of(in.rows(), blocks), kTileRows);
  const FloatRows tiles(most, kTileRows * width);
  for (std::size_t first_row = 0; first_row < in.rows(); first_row += most * kTileRows) {
    const std::size_t rows = std::min(most * kTileRows, in.rows() - first_row);
    const auto copy = [&](std::size_t first, std::size_t end) {
      for (std::size_t row = first * kTileRows; row < end * kTileRows; row += kTileRows) {
        const auto row_at = [&](std::size_t each) { return in.row(first_row + row + each); };
        interleave<kTileRows>(row_at, std::min(kTileRows, rows - row), in.width(), in.type,
                              tiles[row / kTileRows]);
      }
    };
    for_runs(parts_of(rows, kTileRows), 8 * tiles.width, threads, copy);
    const auto multiply = [&](const Projection& layer, std::size_t first, std::size_t end) {
      const FloatRows panel(1, kPanelWidth * width);
      for (std::size_t output = first; output < end; output += kPanelWidth) {
        fill_panel(layer, transposed, output, panel[0]);
        project_panel(layer, panel[0], output, tiles, first_row, rows);
      }
    };
    for_outputs(layers, kPanelWidth, rows * width, threads, multiply);
  }
}

void project(const Tensor& in, const std::vector<Projection>& layers, bool transposed,
             std::size_t threads) {
  // A transposed weight is the cheaper one to copy, and the dearer one to read in place.
  if (in.rows() >= (transposed ? 16 : 64)) return project_many(in, layers, transposed, threads);
  (transposed ? project_few_transposed : project_few)(in, layers, threads);
}
