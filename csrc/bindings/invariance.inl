// Needs bindings/head.inl.
#include "bindings/gil.h"
#include "bindings/tensors.h"

namespace atom_fast::bindings::for_invariance {
namespace {

namespace py = pybind11;
using namespace invariance;
using tensors::Input, tensors::Output;

void require(bool holds, const char* what) {
  if (!holds) throw py::value_error(std::string("invariant needs ") + what);
}

std::optional<Input> optional_row(py::handle given, std::size_t width) {
  if (given.is_none()) return std::nullopt;
  Input row(given);
  require(row.rows() == 1 && row.width() == width, "a bias or a norm's weight for each column");
  return row;
}

// Calls fill() without the GIL, unless there is nothing to fill.
template <typename Fill>
py::object filled(const Output& out, const Fill& fill) {
  if (out.rows() && out.width()) {
    const WithoutGil released;
    fill();
  }
  return out.owner;
}

// `layers` is a weight, its bias, a weight, and so on. Each output has its weight's type.
py::list linear(py::handle given, const py::tuple& layers, bool transposed, std::size_t head_size,
                std::size_t threads) {
  const Input in(given);
  std::vector<Projection> projections;
  std::vector<py::object> owners;
  py::list results;
  for (std::size_t at = 0; at < layers.size(); at += 2) {
    const Input weight(layers[at]);
    std::array<std::size_t, 4> shape = in.shape;
    shape[3] = weight.shape[transposed ? 3 : 2];
    require(weight.dimensions == 2 && weight.shape[transposed ? 2 : 3] == in.width() &&
                in.width() && shape[3],
            "an input as wide as the layer's");
    require(!head_size || (in.dimensions == 3 && shape[3] % head_size == 0), "whole heads");
    const std::optional<Input> bias = optional_row(layers[at + 1], shape[3]);
    const Output out(weight.type, shape, in.dimensions, head_size);
    projections.push_back({weight, bias, out});
    owners.push_back(weight.owner);
    if (bias) owners.push_back(bias->owner);
    results.append(out.owner);
  }
  if (in.rows() && !projections.empty()) {
    const WithoutGil released;
    active_kernels().project(in, projections, transposed, threads);
  }
  return results;
}

// In float32. The weight is as `for_head` takes it, since describing it would count as a write.
py::object head_linear(py::handle given, const py::tuple& typed, py::handle given_bias,
                       std::size_t threads) {
  const Input in(given);
  const head::Matrix matrix = for_head::matrix_of(typed, "weight");
  require(matrix.width == in.width(), "an input as wide as the layer's");
  const Tensor weight{const_cast<char*>(matrix.first),
                      matrix.type,
                      {1, 1, matrix.rows, matrix.width},
                      {0, 0, matrix.stride}};
  const std::optional<Input> bias = optional_row(given_bias, matrix.rows);
  const Output out(FloatType::kFloat32, {in.shape[0], in.shape[1], in.shape[2], matrix.rows},
                   in.dimensions);
  return filled(out, [&] { active_kernels().project(in, {{weight, bias, out}}, false, threads); });
}

// With `joins_heads` the result is [rows, queries, heads * size].
py::object attend(py::handle query, py::handle key, py::handle value, py::handle given_mask,
                  bool is_causal, double scale, double softcap, bool joins_heads,
                  std::size_t threads) {
  const Input queries(query), keys(key), values(value);
  const auto [rows, heads, positions, size] = queries.shape;
  require(keys.shape[0] == rows && keys.shape[1] && heads % keys.shape[1] == 0 &&
              keys.shape[2] <= INT32_MAX && keys.width() == size &&
              std::equal(&keys.shape[0], &keys.shape[3], &values.shape[0]),
          "keys and values that fit the queries");
  std::optional<Input> mask;
  if (!given_mask.is_none()) {
    mask.emplace(given_mask, true);
    bool fits = mask->width() >= keys.shape[2];
    for (int at = 0; at < 3; ++at) {
      fits &= mask->shape[at] == 1 || mask->shape[at] == queries.shape[at];
    }
    require(fits, "a mask that fits the queries and the keys");
  }
  const Output out = joins_heads
                         ? Output(queries.type, {1, rows, positions, heads * values.width()}, 3)
                         : Output(queries.type, {rows, positions, heads, values.width()}, 4);
  const std::ptrdiff_t step = values.width() * simd::size_of(out.type), next = step * heads;
  const Tensor by_head{out.data,
                       out.type,
                       {rows, positions, heads, values.width()},
                       {next * std::ptrdiff_t(positions), next, step}};
  const Attention all{queries,   keys,  values, mask, mask && mask->is_boolean,
                      is_causal, scale, softcap};
  return filled(out, [&] { active_kernels().attend(all, by_head, threads); });
}

py::object normalize(py::handle given, py::handle weight, py::handle bias, double epsilon,
                     double offset, bool centres, std::size_t threads) {
  const Input in(given);
  const auto weights = optional_row(weight, in.width()), biases = optional_row(bias, in.width());
  const Norm norm{weights, biases, epsilon, offset, centres};
  const Output out(in.type, in.shape, in.dimensions);
  return filled(out, [&] { active_kernels().normalize(in, norm, out, threads); });
}

py::object rotate(py::handle given, py::handle cosines, py::handle sines, std::size_t threads) {
  const Input in(given), cos(cosines), sin(sines);
  require(in.dimensions == 4 && cos.dimensions == 3 && cos.shape == sin.shape &&
              (cos.shape[1] == 1 || cos.shape[1] == in.shape[0]) &&
              (cos.shape[2] == 1 || cos.shape[2] == in.shape[2]) && cos.width() % 2 == 0 &&
              cos.width() <= in.width(),
          "a position for each token");
  const Output out(in.type, in.shape, 4);
  return filled(out, [&] { active_kernels().rotate(in, cos, sin, out, threads); });
}

py::object apply(py::handle given, int function, std::size_t threads) {
  const Input in(given);
  const Output out(in.type, in.shape, in.dimensions);
  return filled(out, [&] { active_kernels().apply(Function(function), in, out, threads); });
}

py::object combine(py::handle left, py::handle right, bool multiplies, std::size_t threads) {
  const Input a(left), b(right);
  require(a.shape == b.shape, "terms of one shape");
  // As torch promotes them.
  const Output out(a.type == b.type ? a.type : FloatType::kFloat32, a.shape, a.dimensions);
  return filled(out, [&] { active_kernels().combine(a, b, multiplies, out, threads); });
}

}  // namespace

void bind_invariance(py::module_& module) {
  module.def("connect_tensors", &tensors::connect);
  module.def("linear", &linear);
  module.def("head_linear", &head_linear);
  module.def("attend", &attend);
  module.def("normalize", &normalize);
  module.def("rotate", &rotate);
  module.def("apply", &apply);
  module.def("combine", &combine);
}

}  // namespace atom_fast::bindings::for_invariance
