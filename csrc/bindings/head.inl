// Needs bindings/sampling.inl.
#include "head/screen.h"

namespace atom_fast::bindings::for_head {
namespace {

namespace py = pybind11;
using namespace head;
using for_sampling::memory_of;

// From `(tensor, type, address)`. The tensor has two dimensions, and contiguous rows.
Matrix matrix_of(const py::tuple& typed, const char* name) {
  using namespace for_sampling;
  const auto type = simd::FloatType(item(typed, 1));
  const py::object shape = typed[0].attr(names().shape);
  const Matrix matrix{static_cast<const char*>(own(item(typed, 2), name)), type,
                      std::size_t(item(shape, 0)), std::size_t(item(shape, 1)),
                      item(call(typed[0], names().stride), 0) * simd::size_of(type)};
  if (!matrix.width || matrix.width > kMaxWidth) throw std::invalid_argument("bad width");
  return matrix;
}

// From `(weight, bias, scale, softcap)`.
Head head_of(const py::tuple& parts) {
  const void* const bias = parts[1].is_none() ? nullptr : memory_of(parts[1], "bias");
  return {matrix_of(parts[0], "weight"), static_cast<const char*>(bias), parts[2].cast<float>(),
          parts[3].cast<float>()};
}

Queries queries_of(const Head& head, const py::tuple& hidden, py::handle logits) {
  const Matrix states = matrix_of(hidden, "hidden");
  if (states.width != head.weights.width) throw std::invalid_argument("the widths differ");
  return {states, static_cast<float*>(memory_of(logits, "logits")), head.weights.rows};
}

std::unique_ptr<Table> new_table(const py::tuple& weight, std::vector<double> mean_row,
                                 std::vector<double> typical_state,
                                 std::vector<double> column_scales, std::size_t threads) {
  const Matrix weights = matrix_of(weight, "weight");
  const WithoutGil released;
  return std::make_unique<Table>(weights, Centring{mean_row, typical_state, column_scales},
                                 threads);
}

// For tests of the bound. False if a state has none.
bool bounds(const Table& table, const py::tuple& parts, const py::tuple& hidden, py::handle logits,
            int planes) {
  const Head head = head_of(parts);
  if (!table.fits(head.weights) || planes < 1 || planes > 2) return false;
  const Queries queries = queries_of(head, hidden, logits);
  std::vector<Probe> probes;
  for (Query query : queries.all()) {
    std::optional<Probe> probe = table.probe(query, planes);
    if (!probe) return false;
    probes.push_back(std::move(*probe));
  }
  table.bound(head, probes, planes, {nullptr, 0, table.tokens}, 1);
  return true;
}

void head_logits(const py::tuple& parts, const py::tuple& hidden, py::handle logits,
                 std::size_t threads) {
  const Head head = head_of(parts);
  const Queries queries = queries_of(head, hidden, logits);
  const WithoutGil released;
  multiply(head, queries.all(), {nullptr, 0, head.weights.rows}, threads);
}

// Writes the request's logits from its hidden states, which has a row for each position.
Screened screen_head(const for_sampling::SamplerTables& tables, py::handle given,
                     const py::tuple& parts, const Table* table, const py::tuple& hidden,
                     std::size_t threads) {
  const Head head = head_of(parts);
  sampling::Request request = tables.request_from(given, 0, py::none(), threads);
  request.threads = threads;
  const Queries queries = queries_of(head, hidden, given.attr("logits"));
  if (head.weights.rows != tables.view().vocab_size ||
      queries.all().size() != request.rows * request.positions()) {
    throw std::invalid_argument("the head does not fit the sampler");
  }
  if (table && !table->fits(head.weights)) throw std::invalid_argument("another head's table");
  const WithoutGil released;
  return screen(head, table, queries.all(), tables.view(), request);
}

}  // namespace

void bind_head(py::module_& module) {
  py::class_<Table>(module, "HeadTable").def(py::init(&new_table)).def("bounds", &bounds);
  py::class_<Screened>(module, "Screened")
      .def_readonly("bounded", &Screened::bounded)
      .def_readonly("exact", &Screened::exact)
      .def_readonly("cost", &Screened::cost);
  module.def("head_logits", &head_logits);
  module.def("screen_head", &screen_head);
}

}  // namespace atom_fast::bindings::for_head
