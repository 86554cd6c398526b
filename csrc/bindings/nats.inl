#include <pybind11/numpy.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>

#include "bindings/gil.h"
#include "nats/nats.h"
#include "nats/token_logprobs.h"

namespace atom_fast::bindings::for_nats {
namespace {

namespace py = pybind11;

template <typename Item>
using Array = py::array_t<Item, py::array::c_style>;

constexpr py::ssize_t kSoftmaxFields = sizeof(nats::Softmax) / sizeof(float);

// `lengths` are the numbers of rows that the call's other arrays hold.
nats::Batch batch_of(std::uintptr_t logits, int type, std::ptrdiff_t vocab_size,
                     std::ptrdiff_t token_stride, const Array<std::int64_t>& offsets,
                     const Array<std::int64_t>& targets,
                     std::initializer_list<py::ssize_t> lengths) {
  if (!logits) throw std::invalid_argument("logits has no memory of its own");
  for (const py::ssize_t length : lengths) {
    if (offsets.size() != length || targets.size() != length) {
      throw std::invalid_argument("every array must have one item per row");
    }
  }
  return {reinterpret_cast<const char*>(logits), simd::FloatType(type), vocab_size,    token_stride,
          std::size_t(targets.size()),           offsets.data(),        targets.data()};
}

void token_nats(std::uintptr_t logits, int type, std::ptrdiff_t vocab_size,
                std::ptrdiff_t token_stride, const Array<std::int64_t>& offsets,
                const Array<std::int64_t>& targets, Array<float> out, std::size_t threads) {
  const nats::Batch batch =
      batch_of(logits, type, vocab_size, token_stride, offsets, targets, {out.size()});
  float* const first = out.mutable_data();
  const WithoutGil released;
  nats::token_nats(batch, threads, first);
}

void token_logprobs(std::uintptr_t logits, int type, std::ptrdiff_t vocab_size,
                    std::ptrdiff_t token_stride, float scale, std::size_t threads,
                    const Array<std::int64_t>& offsets, const Array<std::int64_t>& targets,
                    Array<float> logprobs, Array<float> entropy, Array<float> softmaxes) {
  const nats::Batch batch =
      batch_of(logits, type, vocab_size, token_stride, offsets, targets,
               {logprobs.size(), entropy.size(), softmaxes.size() / kSoftmaxFields});
  float* const first_logprob = logprobs.mutable_data();
  float* const first_entropy = entropy.mutable_data();
  auto* const first_softmax = reinterpret_cast<nats::Softmax*>(softmaxes.mutable_data());
  const WithoutGil released;
  nats::token_logprobs(batch, scale, threads, first_logprob, first_entropy, first_softmax);
}

void token_logprobs_gradient(std::uintptr_t logits, int type, std::ptrdiff_t vocab_size,
                             std::ptrdiff_t token_stride, float scale, std::size_t threads,
                             std::uintptr_t out, const Array<std::int64_t>& offsets,
                             const Array<std::int64_t>& targets, const Array<float>& softmaxes,
                             const Array<float>& by_logprob, const Array<float>& by_entropy) {
  const nats::Batch batch =
      batch_of(logits, type, vocab_size, token_stride, offsets, targets,
               {softmaxes.size() / kSoftmaxFields, by_logprob.size(), by_entropy.size()});
  const auto* const first_softmax = reinterpret_cast<const nats::Softmax*>(softmaxes.data());
  const WithoutGil released;
  nats::token_logprobs_gradient(batch, scale, first_softmax, by_logprob.data(), by_entropy.data(),
                                threads, reinterpret_cast<char*>(out));
}

}  // namespace

void bind_nats(py::module_& module) {
  // A converted output would be a copy.
  module.def("token_nats", &token_nats, py::arg("logits"), py::arg("type"), py::arg("vocab_size"),
             py::arg("token_stride"), py::arg("offsets"), py::arg("targets"),
             py::arg("out").noconvert(), py::arg("threads"));
  module.def("token_logprobs", &token_logprobs, py::arg("logits"), py::arg("type"),
             py::arg("vocab_size"), py::arg("token_stride"), py::arg("scale"), py::arg("threads"),
             py::arg("offsets"), py::arg("targets"), py::arg("logprobs").noconvert(),
             py::arg("entropy").noconvert(), py::arg("softmaxes").noconvert());
  module.def("token_logprobs_gradient", &token_logprobs_gradient);
}

}  // namespace atom_fast::bindings::for_nats
