// Each query alone, over its unmasked keys in order. A key's place in every sum is its rank among
// those, so padding and the length of a pass do not show.

constexpr float kMasked = -8192;        // An added mask hides a key at this or below.
constexpr double kLeastPower = -60;     // Lighter weights would be subnormal, and slow.
constexpr std::size_t kRunOfKeys = 32;  // Values are summed in float for so long, then in double.

// Attends for the heads that share a head of keys and a mask.
class Attender {
 public:
  Attender(const Attention& all, std::size_t heads)
      : all_(all),
        heads_(heads),
        keys_(all.keys.shape[2]),
        shifts_(1, keys_.size()),
        queries_(heads, all.queries.width()),
        weights_(heads, keys_.size()),
        sums_(heads, all.values.width()),
        scores_(weights_.stride),
        totals_(heads * sums_.stride) {
    for (std::size_t head = 0; head < heads; ++head) {
      states_.push_back(reinterpret_cast<const char*>(queries_[head]));
    }
  }

  void attend(std::size_t row, std::size_t first_head, std::size_t position, const Tensor& out) {
    const std::size_t key_head = first_head / (all_.queries.shape[1] / all_.keys.shape[1]);
    const std::size_t count = list_keys(row, first_head, position);
    for (std::size_t head = 0; head < heads_; ++head) {
      queries_.read(head, all_.queries.at(row, first_head + head, position), all_.queries.type);
    }
    multiply_keys(all_.keys.at(row, key_head, 0), count);
    masses_.clear();
    for (std::size_t head = 0; head < heads_; ++head) {
      masses_.push_back(count ? weigh(weights_[head], count) : 1);
    }
    add_values(all_.values.at(row, key_head, 0), count);
    for (std::size_t head = 0; head < heads_; ++head) {
      const double *const totals = &totals_[head * sums_.stride], scale = 1 / masses_[head];
      float* const means = sums_[head];
      for (std::size_t at = 0; at < sums_.stride; ++at) means[at] = totals[at] * scale;
      sums_.write(head, out.at(row, position, first_head + head), out.type);
    }
  }

 private:
  std::size_t list_keys(std::size_t row, std::size_t head, std::size_t position) {
    std::int32_t* const keys = keys_.data();
    const std::size_t all = keys_.size();
    std::size_t count = 0;
    if (!all_.mask) {
      count = all_.is_causal ? std::min(position + 1, all) : all;
      for (std::size_t key = 0; key < count; ++key) keys[key] = key;
    } else if (const char* const mask = all_.mask->at(row, head, position); all_.is_boolean) {
      for (std::size_t key = 0; key < all; ++key) {
        keys[count] = key;
        count += mask[key] != 0;
      }
    } else {
      float* const shifts = shifts_.read(0, mask, all_.mask->type);
      for (std::size_t key = 0; key < all; ++key) {
        keys[count] = key;
        shifts[count] = shifts[key];
        count += !(shifts[count] <= kMasked);
      }
    }
    return count;
  }

  void multiply_keys(const char* first_key, std::size_t count) {
    with_type(all_.keys.type, [&](auto type) {
      for (std::size_t start = 0; start < count; start += kLanes) {
        const auto take = [&](std::size_t head, std::size_t heads, const Floats* products) {
          for (std::size_t each = 0; each < heads; ++each) {
            store_lanes(weights_[head + each] + start, products[each]);
          }
        };
        const Block block({keys_.data(), 0, count}, start, first_key, all_.keys.strides[2]);
        multiply_groups<FloatArithmetic<type>>(block, states_, queries_.width, take);
      }
    });
  }

  // Turns products into weights, and returns their sum.
  double weigh(float* weights, std::size_t count) {
    const double scale = all_.scale, softcap = all_.softcap;
    const float* const shifts = all_.mask && !all_.is_boolean ? shifts_[0] : nullptr;
    double* const scores = scores_.data();
    for (std::size_t at = 0; at < count; at += kDoubles) {
      Doubles score = load_doubles(weights + at) * scale;
      if (softcap) score = tanh_of(score / softcap) * softcap;
      store_lanes(scores + at, shifts ? score + load_doubles(shifts + at) : score);
    }
    std::fill(scores + count, scores + in_sixteens(count), scores[0]);
    Doubles tops = load_lanes<Doubles>(scores);
    for (std::size_t at = kDoubles; at < count; at += kDoubles) {
      const Doubles some = load_lanes<Doubles>(scores + at);
      tops = some > tops ? some : tops;
    }
    double top = tops[0];
    for (int lane = 1; lane < kDoubles; ++lane) top = tops[lane] > top ? tops[lane] : top;
    for (std::size_t at = 0; at < count; at += kDoubles) {
      const Doubles power = at_least(load_lanes<Doubles>(scores + at) - top, kLeastPower);
      store_doubles(weights + at, exp_of_bounded(power));
    }
    std::fill(weights + count, weights + in_sixteens(count), 0.0f);
    return sum_of(in_sixteens(count), [=](std::size_t at) { return weights[at]; });
  }

  void add_values(const char* first_value, std::size_t count) {
    const std::ptrdiff_t stride = all_.values.strides[2];
    float* const sums = sums_[0];
    double* const totals = totals_.data();
    const std::size_t size = totals_.size();
    std::fill_n(totals, size, 0.0);
    for (std::size_t start = 0; start < count; start += kRunOfKeys) {
      const std::size_t length = std::min(kRunOfKeys, count - start);
      const char* values[kRunOfKeys];
      for (std::size_t at = 0; at < length; ++at) {
        values[at] = first_value + keys_[start + at] * stride;
      }
      std::fill_n(sums, size, 0.0f);
      add_rows({values, length, sums_.width, weights_[0] + start, weights_.stride, sums,
                sums_.stride, std::ptrdiff_t{kRunOfKeys} * stride},
               all_.values.type, heads_);
      for (std::size_t at = 0; at < size; ++at) totals[at] += sums[at];
    }
  }

  const Attention& all_;
  const std::size_t heads_;
  std::vector<std::int32_t> keys_;
  const FloatRows shifts_, queries_, weights_, sums_;
  std::vector<double> scores_, totals_, masses_;
  std::vector<const char*> states_;
};

void attend(const Attention& all, const Tensor& out, std::size_t threads) {
  const auto [rows, heads, positions, size] = all.queries.shape;
  const std::size_t together = all.mask && all.mask->shape[1] > 1 ? 1 : heads / all.keys.shape[1];
  const std::size_t groups = heads / together, length = positions;
  const auto work = [&](std::size_t first, std::size_t end) {
    Attender attender(all, together);
    for (std::size_t item = first; item < end; ++item) {
      attender.attend(item / length / groups, item / length % groups * together, item % length,
                      out);
    }
  };
  for_runs(rows * groups * positions, 4 * together * size * all.keys.shape[2], threads, work);
}
