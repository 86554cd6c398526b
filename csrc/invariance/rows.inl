// Moves rows between a tensor's type and floats.

// Calls work(type), with the type as a constant.
template <typename Work>
inline void with_type(FloatType type, const Work& work) {
  using Type = FloatType;
  if (type == Type::kFloat32) work(std::integral_constant<Type, Type::kFloat32>());
  if (type == Type::kFloat16) work(std::integral_constant<Type, Type::kFloat16>());
  if (type == Type::kBfloat16) work(std::integral_constant<Type, Type::kBfloat16>());
}

// The lanes from `count` on are zeros, and their memory is not touched.
template <FloatType kType>
inline Floats load_some(const char* from, std::size_t count) {
  if (count >= kLanes) return load_widened<kType>(from);
  char some[4 * kLanes] = {};
  std::memcpy(some, from, count * simd::size_of(kType));
  return load_widened<kType>(some);
}

template <FloatType kType>
inline void store_some(char* to, std::size_t count, Floats lanes) {
  if (count >= kLanes) return store_narrowed<kType>(to, lanes);
  char some[4 * kLanes];
  store_narrowed<kType>(some, lanes);
  std::memcpy(to, some, count * simd::size_of(kType));
}

// Rows of floats that start on cache lines, and are padded with zeros once they are read.
class FloatRows {
 public:
  FloatRows(std::size_t rows, std::size_t width)
      : width(width), stride(padded(width)), lines_(new head::Line[rows * stride / 16]) {}

  float* operator[](std::size_t row) const {
    return reinterpret_cast<float*>(lines_.get()) + row * stride;
  }

  float* read(std::size_t row, const char* from, FloatType type) const {
    float* const to = (*this)[row];
    const std::size_t count = width;
    if (count < stride) std::fill(to + stride - head::kPadding, to + stride, 0.0f);
    with_type(type, [=](auto type) {
      for (std::size_t at = 0; at < count; at += kLanes) {
        store_lanes(to + at, load_some<type>(from + at * simd::size_of(type), count - at));
      }
    });
    return to;
  }

  void write(std::size_t row, char* to, FloatType type) const {
    const float* const from = (*this)[row];
    const std::size_t count = width;
    with_type(type, [=](auto type) {
      for (std::size_t at = 0; at < count; at += kLanes) {
        store_some<type>(to + at * simd::size_of(type), count - at, load_lanes(from + at));
      }
    });
  }

  const std::size_t width, stride;

 private:
  const std::unique_ptr<head::Line[]> lines_;
};

// Sixteen running sums by position, folded in halves. `count` is a multiple of sixteen.
template <typename Term>
inline double sum_of(std::size_t count, const Term& term) {
  double sums[16] = {};
  for (std::size_t first = 0; first < count; first += 16) {
    for (int each = 0; each < 16; ++each) sums[each] += term(first + each);
  }
  for (int half = 8; half; half /= 2) {
    for (int each = 0; each < half; ++each) sums[each] += sums[each + half];
  }
  return sums[0];
}

constexpr std::size_t in_sixteens(std::size_t count) { return parts_of(count, 16) * 16; }
