#include "bindings/sampling.h"

#include <pybind11/numpy.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>

#include "bindings/gil.h"
#include "sampling/step.h"

namespace atom_fast::bindings {
namespace {

namespace py = pybind11;
using namespace sampling;

// Taking the GIL back can cost a whole switch interval, so a step of a few microseconds keeps it.
constexpr std::size_t kWorkWorthTheGil = 1 << 16;

template <typename Item>
using Array = py::array_t<Item, py::array::c_style>;

// Owns a reference to each table, so one that the sampler replaces outlives the calls reading it.
class SamplerTables {
 public:
  SamplerTables(std::size_t vocab_size, std::int32_t fill_token, Array<std::int64_t> header,
                Array<std::int32_t> permitted, Array<std::int32_t> history,
                Array<std::int32_t> entries)
      : owners_(py::make_tuple(header, permitted, history, entries)), fill_token_(fill_token) {
    const py::ssize_t rows = header.shape(0);
    const bool fit = vocab_size > 0 && rows > 0 && header.ndim() == 2 &&
                     header.shape(1) == sizeof(Header) / 8 && permitted.shape(0) == rows &&
                     permitted.size() == rows * py::ssize_t(words_for(vocab_size)) &&
                     history.shape(0) == rows && history.ndim() == 2 && history.size() > 0 &&
                     entries.shape(0) == rows && entries.ndim() == 3 && entries.shape(2) == 2;
    if (!fit) throw std::invalid_argument("the sampler's tables have the wrong shapes");
    tables_ = {std::size_t(rows - 1),
               vocab_size,
               reinterpret_cast<Header*>(header.mutable_data()),
               reinterpret_cast<const std::uint32_t*>(permitted.data()),
               history.mutable_data(),
               std::size_t(history.shape(1)),
               reinterpret_cast<const Entry*>(entries.data()),
               std::size_t(entries.shape(1))};
  }

  bool step(const py::tuple& inputs, std::uintptr_t tokens, std::ptrdiff_t token_stride,
            std::uintptr_t logprobs, std::ptrdiff_t logprob_stride) const {
    const Batch batch = batch_from(inputs);
    if (!tokens) throw std::invalid_argument("out has no memory of its own");
    std::optional<WithoutGil> released;
    if (is_long(batch)) released.emplace();
    return sampling::step(tables_, batch, {reinterpret_cast<void*>(tokens), token_stride},
                          {reinterpret_cast<void*>(logprobs), logprob_stride});
  }

  bool probabilities(const py::tuple& inputs, std::uintptr_t out) const {
    const Batch batch = batch_from(inputs);
    std::optional<WithoutGil> released;
    if (is_long(batch)) released.emplace();
    return sampling::probabilities(tables_, batch, reinterpret_cast<float*>(out));
  }

 private:
  bool is_long(const Batch& batch) const {
    return batch.rows >= 8 || work_of(tables_, batch) >= kWorkWorthTheGil;
  }

  // The order is that of `_Inputs` in _cpu_backend.py.
  Batch batch_from(const py::tuple& inputs) const {
    std::ptrdiff_t values[11];
    if (inputs.size() != std::size(values))
      throw std::invalid_argument("inputs has a wrong length");
    for (std::size_t index = 0; index < std::size(values); ++index) {
      values[index] = PyLong_AsSsize_t(PyTuple_GET_ITEM(inputs.ptr(), index));
      if (values[index] == -1 && PyErr_Occurred()) throw py::error_already_set();
    }
    const auto [rows, logits, type, row_stride, token_stride, bitmask, bitmask_stride,
                bitmask_words, slots, status, threads] = values;
    if (!logits) throw std::invalid_argument("logits has no memory of its own");
    if (!bitmask && bitmask_words > 0)
      throw std::invalid_argument("bitmask has no memory of its own");
    return {std::size_t(rows),
            reinterpret_cast<const void*>(logits),
            simd::FloatType(type),
            row_stride,
            token_stride,
            reinterpret_cast<const void*>(bitmask),
            bitmask_stride,
            bitmask_words,
            reinterpret_cast<const void*>(slots),
            reinterpret_cast<std::int32_t*>(status),
            fill_token_,
            std::size_t(threads)};
  }

  py::tuple owners_;
  std::int32_t fill_token_;
  Tables tables_;
};

// For the test that rows.h and _rows.py agree.
py::dict row_layout() {
  PYBIND11_NUMPY_DTYPE(Header, length, step, seed, stream, repetition_penalty, frequency_penalty,
                       presence_penalty, penalty_window, ban_window, no_repeat_ngram, min_tokens,
                       has_permitted, top_k, scale, nucleus, min_gap, bias_end, forced_end,
                       stop_end, bad_words_end, longest_bad_word);
  using namespace py::literals;
  const py::dict failures(
      "NONE"_a = int(Failure::kNone), "NO_ALLOWED_TOKEN"_a = int(Failure::kNoAllowedToken),
      "NOT_FINITE"_a = int(Failure::kNotFinite), "HISTORY_FULL"_a = int(Failure::kHistoryFull),
      "BAD_TOKEN"_a = int(Failure::kBadToken), "REPEATED_SLOT"_a = int(Failure::kRepeatedSlot),
      "BAD_SLOT"_a = int(Failure::kBadSlot));
  return py::dict("header"_a = py::dtype::of<Header>(), "word"_a = kWord, "failures"_a = failures);
}

}  // namespace

void bind_sampling(py::module_& module) {
  // No conversions: a step would write to the converted copy.
  py::class_<SamplerTables>(module, "SamplerTables")
      .def(py::init<std::size_t, std::int32_t, Array<std::int64_t>, Array<std::int32_t>,
                    Array<std::int32_t>, Array<std::int32_t>>(),
           py::arg("vocab_size"), py::arg("fill_token"), py::arg("header").noconvert(),
           py::arg("permitted").noconvert(), py::arg("history").noconvert(),
           py::arg("entries").noconvert())
      .def("step", &SamplerTables::step)
      .def("probabilities", &SamplerTables::probabilities);
  module.def("sampler_row_layout", [] {
    // NumPy types can be registered only once.
    static const py::handle layout = row_layout().release();
    return layout;
  });
}

}  // namespace atom_fast::bindings
