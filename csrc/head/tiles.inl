// Dot products of a block of tokens with a group of queries, for floats and for bytes alike.
//
// An Arithmetic says how. A step of it covers kColumns columns, in kParts vectors with a sum each:
//   kMostQueries                in one group
//   kTokenBytes, kQueryBytes    the size of one column
//   load(p)                     a vector of a token's row
//   add(sums, token, query), Join

constexpr int kTileTokens = 4;
constexpr int kAhead = 8;  // how many tokens ahead rows are fetched

// As many tokens as a vector has lanes. A short block repeats its last.
struct Block {
  std::size_t tokens[kLanes];
  const char* rows[kLanes + kAhead];

  Block(Tokens all, std::size_t first, const char* matrix, std::ptrdiff_t stride) {
    for (int lane = 0; lane < kLanes + kAhead; ++lane) {
      const std::size_t token = all[std::min(first + lane, all.count - 1)];
      if (lane < kLanes) tokens[lane] = token;
      rows[lane] = matrix + std::ptrdiff_t(token) * stride;
    }
  }

  bool is_contiguous() const { return tokens[kLanes - 1] - tokens[0] == kLanes - 1 && is_whole(); }
  bool is_whole() const { return tokens[kLanes - 1] != tokens[kLanes - 2]; }

  Floats gather(const void* by_token) const {
    const char* const from = static_cast<const char*>(by_token);
    if (is_contiguous()) return load_lanes(from + 4 * tokens[0]);
    float lanes[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) std::memcpy(lanes + lane, from + 4 * tokens[lane], 4);
    return load_lanes(lanes);
  }

  void scatter(float* by_token, Floats lanes) const {
    if (is_contiguous()) return store_lanes(by_token + tokens[0], lanes);
    for (int lane = 0; lane < kLanes; ++lane) by_token[tokens[lane]] = lanes[lane];
  }
};

template <typename Arithmetic, int kQueries>
class Tile {
 public:
  using Vector = typename Arithmetic::Vector;

  __attribute__((always_inline)) void add(const char* const* rows, std::size_t row_column,
                                          const char* const* queries, std::size_t column) {
    Vector inputs[kQueries];
#pragma GCC unroll 4
    for (int query = 0; query < kQueries; ++query) {
      inputs[query] = load_lanes<Vector>(queries[query] + column * Arithmetic::kQueryBytes);
    }
#pragma GCC unroll 4
    for (int token = 0; token < kTileTokens; ++token) {
      const Vector weights = Arithmetic::load(rows[token] + row_column * Arithmetic::kTokenBytes);
#pragma GCC unroll 4
      for (int query = 0; query < kQueries; ++query) {
        sums[query][token] = Arithmetic::add(sums[query][token], weights, inputs[query]);
      }
    }
  }

  Vector sums[kQueries][kTileTokens] = {};
};

// Lane i of products[j] is for token i and query j. The groups share the fetching of later
// tokens, so that memory stays busy while they all compute.
template <typename Arithmetic, int kQueries>
inline void multiply_block(const Block& block, const char* const* queries, std::size_t width,
                           std::size_t group, std::size_t groups, Floats* products) {
  constexpr int kParts = Arithmetic::kParts, kColumns = Arithmetic::kColumns;
  constexpr int kBytes = Arithmetic::kTokenBytes;
  // One query leaves registers for two parts, so that memory is not idle during a second pass.
  constexpr int kAtOnce = kQueries == 1 && kParts > 1 ? 2 : 1;
  constexpr int kPasses = kParts / kAtOnce;
  const bool is_dense = std::size_t(block.rows[kLanes + kAhead - 1] - block.rows[0]) ==
                        (kLanes + kAhead - 1) * width * kBytes;
  const std::size_t whole = width / kColumns * kColumns;
  Floats sums[kQueries][kLanes][kParts];
  for (int first = 0; first < kLanes; first += kTileTokens) {
    const char* const* const rows = block.rows + first;
    const bool fetches = std::size_t(first / kTileTokens) * groups * kTileTokens / kLanes == group;
    for (int part = 0; part < kParts; part += kAtOnce) {
      Tile<Arithmetic, kQueries> tiles[kAtOnce];
      const auto add = [&](const char* const* from, std::size_t from_column, std::size_t column)
                           __attribute__((always_inline)) {
#pragma GCC unroll 2
                             for (int each = 0; each < kAtOnce; ++each) {
                               const std::size_t start = (part + each) * (kColumns / kParts);
                               tiles[each].add(from, from_column + start, queries, column + start);
                             }
                           };
      if (is_dense) {
        // Memory is fastest when it is read in order and at a steady pace.
        const std::size_t pass = (group * kLanes + first) / kTileTokens * kPasses + part / kAtOnce;
        const std::size_t step = kTileTokens * kColumns * kBytes / (groups * kPasses);
        const char* ahead = block.rows[kAhead] + pass * (whole / kColumns) * step;
        for (std::size_t column = 0; column < whole; column += kColumns, ahead += step) {
          __builtin_prefetch(ahead);
          if (step > 64) __builtin_prefetch(ahead + 64);
          if (step > 128) __builtin_prefetch(ahead + 128), __builtin_prefetch(ahead + 192);
          add(rows, column, column);
        }
      } else if (fetches && part == 0) {
        for (std::size_t column = 0; column < whole; column += kColumns) {
          for (int token = 0; token < kTileTokens; ++token) {
            __builtin_prefetch(rows[token + kAhead] + column * kBytes);
          }
          add(rows, column, column);
        }
      } else {
        for (std::size_t column = 0; column < whole; column += kColumns) add(rows, column, column);
      }
      if (whole < width) {
        char tails[kTileTokens][kColumns * kBytes] = {};
        const char* const tail_rows[] = {tails[0], tails[1], tails[2], tails[3]};
        for (int token = 0; token < kTileTokens; ++token) {
          std::memcpy(tails[token], rows[token] + whole * kBytes, (width - whole) * kBytes);
        }
        add(tail_rows, 0, whole);
      }
#pragma GCC unroll 16
      for (int each = 0; each < kAtOnce * kQueries * kTileTokens; ++each) {
        const int tile = each / kTileTokens / kQueries;
        const int query = each / kTileTokens % kQueries, token = each % kTileTokens;
        sums[query][first + token][part + tile] = Floats(tiles[tile].sums[query][token]);
      }
    }
  }
  const typename Arithmetic::Join join;
  for (int query = 0; query < kQueries; ++query) {
    Floats folded[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      folded[lane] = fold_vectors<kParts>(sums[query][lane], join);
    }
    products[query] = fold_each(folded, join);
  }
}

// Calls take(first, count, products) for groups of queries. Bytes come in pairs, but for the last.
template <typename Arithmetic, typename Take>
inline void multiply_groups(const Block& block, const std::vector<const char*>& queries,
                            std::size_t width, const Take& take) {
  constexpr int kMostQueries = Arithmetic::kMostQueries;
  const std::size_t groups = (queries.size() + kMostQueries - 1) / kMostQueries;
  Floats products[kMostQueries];
  for (std::size_t first = 0, group = 0, count; first < queries.size(); first += count, ++group) {
    const std::size_t left = queries.size() - first;
    const char* const* const some = queries.data() + first;
    if (left >= kMostQueries) {
      multiply_block<Arithmetic, kMostQueries>(block, some, width, group, groups, products);
    } else if (left >= 2) {
      multiply_block<Arithmetic, 2>(block, some, width, group, groups, products);
    } else {
      multiply_block<Arithmetic, 1>(block, some, width, group, groups, products);
    }
    count = left >= kMostQueries ? kMostQueries : left >= 2 ? 2 : 1;
    take(first, count, products);
  }
}
