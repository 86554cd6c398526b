// The operations in which a row of the output depends on one row of each input.

// Calls work(index, row, spare) to change each of the input's rows in place. `spare` has two rows.
template <typename Work>
inline void map_rows(const Tensor& in, const Tensor& out, std::size_t threads, const Work& work) {
  constexpr std::size_t kEffortOfItem = 8;
  for_runs(in.rows(), in.width() * kEffortOfItem, threads, [&](std::size_t first, std::size_t end) {
    const FloatRows floats(3, in.width());
    for (std::size_t index = first; index < end; ++index) {
      work(index, floats.read(2, in.row(index), in.type), floats);
      floats.write(2, out.data + index * out.width() * simd::size_of(out.type), out.type);
    }
  });
}

void apply(Function function, const Tensor& in, const Tensor& out, std::size_t threads) {
  map_rows(in, out, threads, [&](std::size_t, float* row, const FloatRows&) {
    apply_to_row(function, row, in.width());
  });
}

// As torch's own sum or product, at a fraction of the cost of a call.
void combine(const Tensor& a, const Tensor& b, bool multiplies, const Tensor& out,
             std::size_t threads) {
  map_rows(a, out, threads, [&](std::size_t index, float* row, const FloatRows& spare) {
    const float* const other = spare.read(0, b.row(index), b.type);
    for (std::size_t at = 0; at < spare.width; at += kLanes) {
      const Floats left = load_lanes(row + at), right = load_lanes(other + at);
      store_lanes(row + at, multiplies ? left * right : left + right);
    }
  });
}

void normalize(const Tensor& in, const Norm& norm, const Tensor& out, std::size_t threads) {
  const std::size_t width = in.width(), whole = in_sixteens(width);
  const FloatRows learned(2, width);
  float *const weight = learned[0], *const bias = learned[1];
  std::fill(weight, bias, 1.0f);
  std::fill(bias, learned[2], 0.0f);
  if (norm.weight) learned.read(0, norm.weight->data, norm.weight->type);
  if (norm.bias) learned.read(1, norm.bias->data, norm.bias->type);
  map_rows(in, out, threads, [&](std::size_t, float* row, const FloatRows&) {
    const double mean =
        norm.centres ? sum_of(whole, [=](std::size_t at) { return row[at]; }) / width : 0;
    // The padding's deviation is then the rounding of the mean, as if it were a value's.
    std::fill(row + width, row + whole, float(mean));
    const auto square = [=](std::size_t at) { return (row[at] - mean) * (row[at] - mean); };
    const double scale = 1 / std::sqrt(sum_of(whole, square) / width + norm.epsilon);
    for (std::size_t at = 0; at < width; at += kDoubles) {
      const Doubles unit = (load_doubles(row + at) - mean) * scale;
      store_doubles(row + at,
                    unit * (load_doubles(weight + at) + norm.offset) + load_doubles(bias + at));
    }
  });
}

// `in` is [rows, heads, positions, size], and the angles are [1, rows or 1, positions, turned].
// Item i turns with item i + turned / 2, and those from `turned` on stay.
void rotate(const Tensor& in, const Tensor& cos, const Tensor& sin, const Tensor& out,
            std::size_t threads) {
  const std::size_t heads = in.shape[1], positions = in.shape[2], half = cos.width() / 2;
  const auto work = [&](std::size_t first, std::size_t end) {
    const FloatRows angles(2, cos.width()), floats(1, in.width());
    for (std::size_t index = first; index < end; ++index) {
      const std::size_t row = index / positions, position = index % positions;
      const float* __restrict const c = angles.read(0, cos.at(0, row, position), cos.type);
      const float* __restrict const s = angles.read(1, sin.at(0, row, position), sin.type);
      for (std::size_t head = 0; head < heads; ++head) {
        float* __restrict const x = floats.read(0, in.at(row, head, position), in.type);
        for (std::size_t at = 0; at < half; ++at) {
          const double low = x[at], high = x[at + half];
          x[at] = low * c[at] - high * s[at];
          x[at + half] = high * c[at + half] + low * s[at + half];
        }
        floats.write(0, out.at(row, head, position), out.type);
      }
    }
  };
  for_runs(in.shape[0] * positions, 8 * heads * in.width(), threads, work);
}
