// Linear layers, with the sums of the output head: sixteen by column, folded in halves.

// Adds the bias to the products for the outputs from `first` on, and stores them.
template <FloatType kType>
inline void finish(const Projection& layer, std::size_t row, std::size_t first, Floats products) {
  const std::size_t outputs = layer.out.width();
  if (const std::optional<Tensor>& bias = layer.bias) {
    with_type(bias->type, [&](auto type) {
      products += load_some<type>(bias->data + first * simd::size_of(type), outputs - first);
    });
  }
  char* const to = layer.out.data + (row * outputs + first) * simd::size_of(kType);
  store_some<kType>(to, outputs - first, products);
}

// Calls work(layer, first, end) on runs of outputs that start at multiples of `size`. The layers
// share one start of the threads. `effort` is one output's.
template <typename Work>
void for_outputs(const std::vector<Projection>& layers, std::size_t size, std::size_t effort,
                 std::size_t threads, const Work& work) {
  std::size_t parts = 0;
  for (const Projection& layer : layers) parts += parts_of(layer.out.width(), size);
  for_runs(parts, size * effort, threads, [&](std::size_t first, std::size_t end) {
    for (const Projection& layer : layers) {
      const std::size_t outputs = layer.out.width(), own = parts_of(outputs, size);
      if (first < std::min(end, own)) work(layer, first * size, std::min(end * size, outputs));
      first -= std::min(first, own);
      end -= std::min(end, own);
    }
  });
}

void project_few(const Tensor& in, const std::vector<Projection>& layers, std::size_t threads) {
  const FloatRows floats(in.rows(), in.width());
  std::vector<const char*> states;
  for (std::size_t row = 0; row < in.rows(); ++row) {
    states.push_back(reinterpret_cast<const char*>(floats.read(row, in.row(row), in.type)));
  }
  const auto multiply = [&](const Projection& layer, std::size_t first, std::size_t end) {
    const Tensor& weight = layer.weight;
    with_type(weight.type, [&](auto type) {
      for (std::size_t start = first; start < end; start += kLanes) {
        const auto take = [&](std::size_t row, std::size_t count, const Floats* products) {
          with_type(layer.out.type, [&](auto out) {
            for (std::size_t each = 0; each < count; ++each) {
              finish<out>(layer, row + each, start, products[each]);
            }
          });
        };
        const Block block({nullptr, 0, layer.out.width()}, start, weight.data, weight.strides[2]);
        multiply_groups<FloatArithmetic<type>>(block, states, weight.width(), take);
      }
    });
  };
  for_outputs(layers, kLanes, in.rows() * in.width(), threads, multiply);
}

// The outputs from `first` on, `width` of them. Their sums stay in memory.
void project_strip(const Projection& layer, const FloatRows& factors, std::size_t first,
                   std::size_t width) {
  constexpr std::size_t kDepth = 8;  // More rows a sixteenth apart would share a set of the cache.
  const Tensor& weight = layer.weight;
  const std::size_t rows = layer.out.rows(), inputs = weight.shape[2];
  const std::size_t per_sum = parts_of(inputs, 16);
  const FloatRows sums(16 * rows, width);
  std::fill(sums[0], sums[16 * rows], 0.0f);
  for (std::size_t start = 0; start < per_sum; start += kDepth) {
    for (std::size_t sum = 0; sum < 16; ++sum) {
      const char* some[kDepth];
      std::size_t count = 0;
      for (std::size_t at = 16 * start + sum; at < inputs && count < kDepth; at += 16) {
        some[count++] = weight.at(0, 0, at) + first * simd::size_of(weight.type);
      }
      add_rows({some, count, width, factors[0] + sum * per_sum + start, factors.stride,
                sums[sum * rows], sums.stride, weight.strides[2]},
               weight.type, rows);
    }
  }
  for (std::size_t row = 0; row < rows; ++row) {
    for (std::size_t at = 0; at < width; at += kLanes) {
      Floats parts[16];
      for (int sum = 0; sum < 16; ++sum) parts[sum] = load_lanes(sums[sum * rows + row] + at);
      with_type(layer.out.type, [&](auto type) {
        finish<type>(layer, row, first + at, fold_vectors<16>(parts, Sum()));
      });
    }
  }
}

void project_few_transposed(const Tensor& in, const std::vector<Projection>& layers,
                            std::size_t threads) {
  const std::size_t rows = in.rows(), inputs = in.width(), per_sum = parts_of(inputs, 16);
  const FloatRows factors(rows, 16 * per_sum), floats(1, inputs);
  for (std::size_t row = 0; row < rows; ++row) {
    const float* const from = floats.read(0, in.row(row), in.type);
    // Those of each running sum are adjacent.
    for (std::size_t at = 0; at < inputs; ++at)
      factors[row][at % 16 * per_sum + at / 16] = from[at];
  }
  // Each thread has a strip, whose sums fit the second-level cache.
  const std::size_t size = padded(std::min(parts_of(layers[0].out.width(), threads), 3072 / rows));
  const auto multiply = [&](const Projection& layer, std::size_t first, std::size_t end) {
    for (; first < end; first += size) {
      project_strip(layer, factors, first, std::min(size, end - first));
    }
  };
  for_outputs(layers, size, rows * inputs, threads, multiply);
}
