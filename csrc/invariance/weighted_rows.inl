// Adds multiples of some rows to running sums, one row after the other. Each column has its own
// sum, so the width of a vector does not show.

struct WeightedRows {
  const char* const* rows;
  std::size_t count, width;
  const float* factors;  // [queries, count]
  std::size_t factor_stride;
  float* sums;  // [queries, width], padded
  std::size_t sum_stride;
  std::ptrdiff_t ahead;  // From each row to one that is needed soon, in bytes.
};

template <FloatType kType, int kQueries, int kVectors>
inline void add_tile(const WeightedRows& all, std::size_t first_query, std::size_t column) {
  constexpr int kBytes = simd::size_of(kType);
  const float* const factors = all.factors + first_query * all.factor_stride;
  float* const to = all.sums + first_query * all.sum_stride + column;
  const std::size_t sum_stride = all.sum_stride;
  Floats sums[kQueries * kVectors];
#pragma GCC unroll 16
  for (int each = 0; each < kQueries * kVectors; ++each) {
    sums[each] = load_lanes(to + each / kVectors * sum_stride + each % kVectors * kLanes);
  }
  for (std::size_t row = 0; row < all.count; ++row) {
    const char* const from = all.rows[row] + column * kBytes;
    Floats multiples[kQueries];
#pragma GCC unroll 4
    for (int query = 0; query < kQueries; ++query) {
      multiples[query] = splat(factors[query * all.factor_stride + row]);
    }
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      const char* const at = from + vector * kLanes * kBytes;
      if (vector * kLanes * kBytes % 64 == 0) __builtin_prefetch(at + all.ahead);
      const Floats items =
          kVectors > 1 ? load_widened<kType>(at) : load_some<kType>(at, all.width - column);
#pragma GCC unroll 4
      for (int query = 0; query < kQueries; ++query) {
        Floats& sum = sums[query * kVectors + vector];
        sum = fused(items, multiples[query], sum);
      }
    }
  }
#pragma GCC unroll 16
  for (int each = 0; each < kQueries * kVectors; ++each) {
    store_lanes(to + each / kVectors * sum_stride + each % kVectors * kLanes, sums[each]);
  }
}

template <FloatType kType, int kQueries>
inline void add_tiles(const WeightedRows& all, std::size_t query) {
  std::size_t at = 0;
  for (; at + 4 * kLanes <= all.width; at += 4 * kLanes) {
    add_tile<kType, kQueries, 4>(all, query, at);
  }
  for (; at < all.width; at += kLanes) add_tile<kType, kQueries, 1>(all, query, at);
}

inline void add_rows(const WeightedRows& all, FloatType type, std::size_t queries) {
  with_type(type, [&](auto type) {
    std::size_t query = 0;
    for (; query + 3 <= queries; query += 3) add_tiles<type, 3>(all, query);
    if (queries - query == 2) add_tiles<type, 2>(all, query);
    if (queries - query == 1) add_tiles<type, 1>(all, query);
  });
}
