// The logits of some tokens.

inline Floats logits_from(Floats products, const Head& head, const Block& block) {
  if (head.bias) products += block.gather(head.bias);
  products *= head.scale;
  return head.softcap ? tanh_lanes(products / head.softcap) * head.softcap : products;
}

template <simd::FloatType kType>
void multiply_typed(const Head& head, const std::vector<Query>& queries, Tokens tokens) {
  std::vector<const char*> states;
  for (const Query& query : queries) states.push_back(reinterpret_cast<const char*>(query.hidden));
  for (std::size_t start = 0; start < tokens.count; start += kLanes) {
    const Block block(tokens, start, head.weights.first, head.weights.stride);
    const auto take = [&](std::size_t first, std::size_t count, const Floats* products) {
      for (std::size_t each = 0; each < count; ++each) {
        block.scatter(queries[first + each].logits, logits_from(products[each], head, block));
      }
    };
    multiply_groups<FloatArithmetic<kType>>(block, states, head.weights.width, take);
  }
}

void multiply_part(const Head& head, const std::vector<Query>& queries, Tokens tokens) {
  using Type = simd::FloatType;
  if (head.weights.type == Type::kFloat32) multiply_typed<Type::kFloat32>(head, queries, tokens);
  if (head.weights.type == Type::kFloat16) multiply_typed<Type::kFloat16>(head, queries, tokens);
  if (head.weights.type == Type::kBfloat16) multiply_typed<Type::kBfloat16>(head, queries, tokens);
}
