// Weights and their sums. Each sum has one order, the same for every width of vector.

// A token's weight is 2 ** ((score - best) * scale + kShift). With the shift, a weight is a normal
// float wherever its probability is a float at all.
class Weigher {
 public:
  static constexpr int kShift = 32;

  // At a high temperature, a score counts even if its distance from the best overflows a float.
  // Halving both first is exact.
  Weigher(float best, float scale)
      : best_(best), shrink_(scale < 1 ? 0.5f : 1.0f), scale_(scale / shrink_) {}

  float best() const { return best_; }

  Floats power(Floats scores) const { return (scores * shrink_ - best_ * shrink_) * scale_; }
  double exact_power(double score) const { return (score - best_) * scale_ * shrink_; }

  Floats weigh(Floats scores) const { return exp2_lanes<kShift>(power(scores)); }

  __attribute__((always_inline)) Word weigh(Word word) const {
    for (Floats& part : word.parts) part = weigh(part);
    return word;
  }

  double weigh_one(float score) const { return weigh(splat(score))[0]; }

  double weigh_all(const float* scores, std::size_t count) const {
    Total total;
    for (std::size_t first = 0; first < count; first += Total::kStride) {
      for (int position = 0; position < Total::kStride; position += kLanes) {
        total.add(position, weigh(load_lanes(scores + first + position)));
      }
    }
    return total.value();
  }

  // The score that has this weight, unrounded.
  double score_of(float weight) const {
    return best_ + (std::log2(weight) - kShift) / (double(scale_) * shrink_);
  }

 private:
  float best_, shrink_, scale_;
};

// Writes each word's mass, padded with zeros, and returns their sum.
template <bool kCut>
double weigh_words(const Scores& scores, const Words words, const Weigher weigher, Cut cut,
                   float* masses) {
  Total total;
  for (std::size_t first = 0; first < words.count; first += Total::kStride) {
    Floats sums[Total::kStride];
    for (std::size_t index = 0; index < Total::kStride; ++index) {
      sums[index] = Floats{};
      if (first + index >= words.count) continue;
      const std::size_t word = words.ids[first + index];
      const Word weights = weigher.weigh(kCut ? scores.kept(word, cut) : scores.load(word));
      sums[index] = fold_vectors<kParts>(weights.parts, Sum{});
    }
    for (int position = 0; position < Total::kStride; position += kLanes) {
      const Floats lanes = fold_each(sums + position, Sum{});
      store_lanes(masses + first + position, lanes);
      total.add(position, lanes);
    }
  }
  return total.value();
}
