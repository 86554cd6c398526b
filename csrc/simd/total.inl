// A long sum with one order, the same for every width of vector. Needs simd/floats.inl.

// Adds floats in double, in eight running sums chosen by position.
class Total {
 public:
  static constexpr int kStride = 8;

#if ATOM_FAST_VECTOR_BYTES == 64
  // Half a vector has a float for each sum.
  void add(__m256 eight) { sums_[0] += _mm512_cvtps_pd(eight); }
#else
  void add(int position, Floats lanes) {
    const Widened wide = __builtin_convertvector(lanes, Widened);
    Doubles halves[2];
    std::memcpy(halves, &wide, sizeof wide);
    sums_[position / kLanes * 2] += halves[0];
    sums_[position / kLanes * 2 + 1] += halves[1];
  }
#endif

  double value() const {
    double sums[kStride];
    std::memcpy(sums, sums_, sizeof sums);
    return ((sums[0] + sums[4]) + (sums[2] + sums[6])) +
           ((sums[1] + sums[5]) + (sums[3] + sums[7]));
  }

 private:
  using Doubles = double __attribute__((vector_size(4 * kLanes)));
  using Widened = double __attribute__((vector_size(8 * kLanes)));

  Doubles sums_[2 * kStride / kLanes] = {};
};
