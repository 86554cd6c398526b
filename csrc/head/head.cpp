#include "head/head.h"

#include "head/kernels.h"

namespace atom_fast::head {

Queries::Queries(const Matrix& hidden, float* logits, std::size_t vocab_size)
    : floats_(hidden.rows * padded(hidden.width) * sizeof(float) / sizeof(Line)) {
  const std::size_t size = simd::size_of(hidden.type);
  for (std::size_t row = 0; row < hidden.rows; ++row) {
    float* const state = reinterpret_cast<float*>(floats_.data()) + row * padded(hidden.width);
    for (std::size_t column = 0; column < hidden.width; ++column) {
      state[column] = simd::read_float(hidden.row(row) + column * size, hidden.type);
    }
    all_.push_back({state, logits + row * vocab_size});
  }
}

void multiply(const Head& head, const std::vector<Query>& queries, Tokens tokens,
              std::size_t threads) {
  // So many states stay in the second-level cache while the weights stream past.
  const std::size_t most = std::max<std::size_t>(16, (1 << 16) / head.weights.width / 4 * 4);
  for (std::size_t first = 0; first < queries.size(); first += most) {
    const std::vector<Query> some(queries.begin() + first,
                                  queries.begin() + std::min(first + most, queries.size()));
    for_parts(tokens, head.weights.width * ((some.size() + 3) / 4), threads,
              [&](Tokens part) { active_kernels().multiply(head, some, part); });
  }
}

}  // namespace atom_fast::head
