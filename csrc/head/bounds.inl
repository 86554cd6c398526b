// The pass over the table. table.h derives the bound.

struct ByteArithmetic {
  using Vector = Ints;
  struct Join {
    Floats operator()(Floats a, Floats b) const { return Floats(Ints(a) + Ints(b)); }
  };
  static constexpr int kColumns = 4 * kLanes, kParts = 1, kTokenBytes = 1, kQueryBytes = 1;
  static constexpr int kMostQueries = kByteQueries;

  static Ints load(const char* from) { return load_lanes<Ints>(from); }
  static Ints add(Ints sums, Ints token, Ints query) {
    return add_byte_products(sums, token, query);
  }
};

// tanh is monotone, but ours is only close to it. This is eight times its error.
constexpr float kSoftcapSlack = 0x1p-17f;

void bound_part(const Head& head, const Table& table, const std::vector<Probe>& probes, int planes,
                Tokens tokens) {
  std::vector<const char*> queries;
  for (const Probe& probe : probes) {
    for (int plane = 0; plane < planes; ++plane) queries.push_back(probe.planes[plane][0].bytes);
  }
  const std::size_t width = padded(table.width);
  const float slack = head.softcap ? raised(head.softcap * double{kSoftcapSlack}) : 0;
  for (std::size_t start = 0; start < tokens.count; start += kLanes) {
    const Block block(tokens, start, reinterpret_cast<const char*>(table.row(0)), width);
    const Floats offsets = block.gather(table.offsets.data());
    const Floats steps = block.gather(table.steps.data()),
                 errors = block.gather(table.errors.data());
    const Floats sizes = block.gather(table.sizes.data()), norms = block.gather(table.norms.data());
    const auto take = [&](std::size_t first, std::size_t count, const Floats* products) {
      for (std::size_t each = 0; each < count; each += planes) {
        const Probe& probe = probes[(first + each) >> (planes - 1)];
        Floats estimate{};
        for (int plane = 0; plane < planes; ++plane) {
          const Ints exact =
              Ints(products[each + plane]) - (kCentres ? 0 : probe.corrections[plane]);
          estimate += __builtin_convertvector(exact, Floats) * probe.steps[plane];
        }
        const Floats margin = errors * probe.norm + sizes * probe.residue + norms * probe.rounding;
        const Floats bounds = (offsets + probe.shift) + (steps * estimate + margin);
        block.scatter(probe.bounds, logits_from(bounds, head, block) + slack);
      }
    };
    multiply_groups<ByteArithmetic>(block, queries, width, take);
  }
}
