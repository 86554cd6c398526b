#include "head/table.h"

#include <sys/mman.h>

#include <new>

#include "head/kernels.h"

namespace atom_fast::head {
namespace {

constexpr std::size_t kHugePage = 2 << 20;

std::uint8_t* allocate(std::size_t size) {
  void* memory = nullptr;
  if (posix_memalign(&memory, size < kHugePage ? kPadding : kHugePage, size))
    throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (size >= kHugePage) madvise(memory, size, MADV_HUGEPAGE);
#endif
  return static_cast<std::uint8_t*>(memory);
}

Centring padded_to(Centring centring, std::size_t width) {
  centring.mean_row.resize(width, 0);
  centring.typical_state.resize(width, 0);
  centring.column_scales.resize(width, 1);
  return centring;
}

template <typename Value>
double norm_of(const Value* values, std::size_t count) {
  double sum = 0;
  for (std::size_t index = 0; index < count; ++index) sum += double(values[index]) * values[index];
  return std::sqrt(sum);
}

// Moves all but a residue of `rest` into one plane, and returns |a p|.
double fill_plane(std::vector<double>& rest, Probe& probe, int plane) {
  double peak = 0, size = 0;
  for (double value : rest) peak = std::max(peak, std::abs(value));
  const double step = probe.steps[plane] = raised(peak / 127), inverse = 1 / step;
  probe.planes[plane].resize(rest.size() / kPadding);
  auto* const bytes = reinterpret_cast<std::int8_t*>(probe.planes[plane].data());
  std::int32_t sum = 0;
  for (std::size_t column = 0; column < rest.size(); ++column) {
    const std::int32_t whole = std::int32_t(rest[column] * inverse + 128.5) - 128;
    sum += bytes[column] = whole;
    size += whole * whole;
    rest[column] -= whole * step;
  }
  probe.corrections[plane] = 128 * sum;
  return step * std::sqrt(size);
}

}  // namespace

Table::Table(const Matrix& weights, Centring centring, std::size_t threads)
    : tokens(weights.rows),
      width(weights.width),
      type(weights.type),
      centring(padded_to(std::move(centring), padded(width))),
      offsets(tokens),
      steps(tokens),
      errors(tokens),
      sizes(tokens),
      norms(tokens),
      bytes_(allocate(tokens * padded(width))) {
  for_parts({nullptr, 0, tokens}, width, threads,
            [&](Tokens part) { active_kernels().fill(weights, *this, part); });
  for (std::size_t token = 0; token < tokens; ++token) {
    const double sum =
        std::abs(double{offsets[token]}) + errors[token] + sizes[token] + norms[token];
    largest_ = std::isnan(sum) ? INFINITY : std::max(largest_, sum);
  }
}

bool Table::fits(const Matrix& weights) const {
  return weights.rows == tokens && weights.width == width && weights.type == type;
}

std::optional<Probe> Table::probe(Query query, int planes) const {
  std::vector<double> rest(padded(width));
  double shift = 0, shift_size = 0;
  for (std::size_t column = 0; column < width; ++column) {
    const double centred = query.hidden[column] - centring.typical_state[column];
    shift += centring.mean_row[column] * centred;
    shift_size += std::abs(centring.mean_row[column] * centred);
    rest[column] = centred / centring.column_scales[column];
  }
  const double norm = norm_of(rest.data(), width), state_norm = norm_of(query.hidden, width);
  const double typical_norm = norm_of(centring.typical_state.data(), width);
  if (!(largest_ * (1 + norm + state_norm + typical_norm) + shift_size < kHuge)) return {};

  Probe probe{};
  double sizes = norm;
  for (int plane = 0; plane < planes; ++plane) sizes += fill_plane(rest, probe, plane);
  probe.shift = raised(shift + shift_size * kDoubleSlack);
  probe.norm = raised(norm);
  probe.residue = raised(norm_of(rest.data(), width) + sizes * kFloatSlack);
  const double roundings = (width / 16 + 5) * 0x1p-24 * (1 + 0x1p-11);
  probe.rounding = raised(roundings * state_norm + typical_norm * kDoubleSlack);
  probe.bounds = query.logits;
  return probe;
}

void Table::bound(const Head& head, const std::vector<Probe>& probes, int planes, Tokens wanted,
                  std::size_t threads) const {
  for_parts(wanted, width * probes.size() / 4 + 1, threads,
            [&](Tokens part) { active_kernels().bound(head, *this, probes, planes, part); });
}

}  // namespace atom_fast::head
