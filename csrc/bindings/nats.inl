#include <pybind11/numpy.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "bindings/gil.h"
#include "nats/nats.h"

namespace atom_fast::bindings::for_nats {
namespace {

namespace py = pybind11;

template <typename Item>
using Array = py::array_t<Item, py::array::c_style>;

void token_nats(std::uintptr_t logits, int type, std::ptrdiff_t vocab_size,
                std::ptrdiff_t token_stride, const Array<std::int64_t>& offsets,
                const Array<std::int64_t>& targets, Array<float> out, std::size_t threads) {
  if (!logits) throw std::invalid_argument("logits has no memory of its own");
  if (offsets.size() != out.size() || targets.size() != out.size()) {
    throw std::invalid_argument("offsets, targets and out must have one length");
  }
  const nats::Batch batch{reinterpret_cast<const char*>(logits),
                          simd::FloatType(type),
                          vocab_size,
                          token_stride,
                          std::size_t(out.size()),
                          offsets.data(),
                          targets.data()};
  float* const first = out.mutable_data();
  const WithoutGil released;
  nats::token_nats(batch, threads, first);
}

}  // namespace

void bind_nats(py::module_& module) {
  // A converted `out` would be a copy.
  module.def("token_nats", &token_nats, py::arg("logits"), py::arg("type"), py::arg("vocab_size"),
             py::arg("token_stride"), py::arg("offsets"), py::arg("targets"),
             py::arg("out").noconvert(), py::arg("threads"));
}

}  // namespace atom_fast::bindings::for_nats
