#include <pybind11/numpy.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

#include "bindings/gil.h"
#include "bindings/objects.h"
#include "sampling/histories.h"
#include "sampling/step.h"

namespace atom_fast::bindings::for_sampling {
namespace {

namespace py = pybind11;
using namespace sampling;

// Taking the GIL back can cost a whole switch interval, so a step of a few microseconds keeps it.
constexpr std::size_t kWorkWorthTheGil = 1 << 16;

enum Kind { kStep, kVerify, kPeek, kProbabilities };  // as in atom_fast/_contract/request.py

template <typename Item>
using Array = py::array_t<Item, py::array::c_style>;

// The request's fields and what is asked of its tensors. Interned names are found quickest.
struct Names {
  PyObject* logits = PyUnicode_InternFromString("logits");
  PyObject* bitmask = PyUnicode_InternFromString("bitmask");
  PyObject* slots = PyUnicode_InternFromString("slots");
  PyObject* tokens = PyUnicode_InternFromString("tokens");
  PyObject* logprobs = PyUnicode_InternFromString("logprobs");
  PyObject* probabilities = PyUnicode_InternFromString("probabilities");
  PyObject* kept = PyUnicode_InternFromString("kept");
  PyObject* kind = PyUnicode_InternFromString("kind");
  PyObject* drafts = PyUnicode_InternFromString("drafts");
  PyObject* counts = PyUnicode_InternFromString("counts");
  PyObject* code = PyUnicode_InternFromString("code");
  PyObject* figures = PyUnicode_InternFromString("figures");
  PyObject* report = PyUnicode_InternFromString("report");
  PyObject* data_ptr = PyUnicode_InternFromString("data_ptr");
  PyObject* shape = PyUnicode_InternFromString("shape");
  PyObject* stride = PyUnicode_InternFromString("stride");
};

const Names& names() {
  static const Names interned;
  return interned;
}

py::object call(py::handle tensor, PyObject* method) {
  return owned(PyObject_CallMethodNoArgs(tensor.ptr(), method));
}

std::ptrdiff_t item(py::handle tuple, int index) {
  PyObject* const number = PyTuple_GetItem(tuple.ptr(), index);
  if (!number) throw py::error_already_set();
  return py::handle(number).cast<std::ptrdiff_t>();
}

std::uintptr_t address_of(py::handle tensor) {
  return call(tensor, names().data_ptr).cast<std::uintptr_t>();
}

// A tensor subclass may only wrap others.
void* own(std::uintptr_t address, const char* name) {
  if (!address) throw std::invalid_argument(std::string(name) + " has no memory of its own");
  return reinterpret_cast<void*>(address);
}

void* memory_of(py::handle tensor, const char* name) { return own(address_of(tensor), name); }

py::object attribute(py::handle object, PyObject* name) {
  return owned(PyObject_GetAttr(object.ptr(), name));
}

std::ptrdiff_t size_along(py::handle tensor, int dimension) {
  return item(attribute(tensor, names().shape), dimension);
}

Column column_of(py::handle tensor, const char* name, bool is_contiguous) {
  if (tensor.is_none()) return {};
  return {memory_of(tensor, name), is_contiguous ? 1 : item(call(tensor, names().stride), 0)};
}

// `last` is the last dimension of the lists.
Reports reports_of(py::handle report, int last) {
  const py::tuple figures = attribute(report, names().figures);
  Reports reports{};
  reports.mode = Mode(attribute(report, names().code).cast<int>());
  reports.logprobs = memory_of(figures[0], "out.logprobs");
  reports.entropy = memory_of(figures[1], "out.entropy");
  reports.top = size_along(figures[2], last);
  if (reports.top > kMaxTop) throw std::invalid_argument("top is too large");
  if (reports.top) {
    reports.top_tokens = memory_of(figures[2], "out.top_tokens");
    reports.top_logprobs = memory_of(figures[3], "out.top_logprobs");
  }
  return reports;
}

// Owns a reference to each table, so one that the sampler replaces outlives the calls reading it.
class SamplerTables {
 public:
  SamplerTables(std::size_t vocab_size, std::int32_t fill_token, Array<std::int64_t> header,
                Array<std::int32_t> permitted, Array<std::int32_t> history,
                Array<std::int32_t> entries, py::object histories)
      : owners_(py::make_tuple(header, permitted, history, entries, histories)),
        fill_token_(fill_token) {
    auto& kept = histories.cast<Histories&>();
    const py::ssize_t rows = header.shape(0);
    const bool fit = vocab_size > 0 && rows > 0 && header.ndim() == 2 &&
                     header.shape(1) == sizeof(Header) / 8 && permitted.shape(0) == rows &&
                     permitted.size() == rows * py::ssize_t(words_for(vocab_size)) &&
                     history.shape(0) == rows && history.ndim() == 2 && history.size() > 0 &&
                     entries.shape(0) == rows && entries.ndim() == 3 && entries.shape(2) == 2 &&
                     py::ssize_t(kept.rows()) == rows - 1 && kept.vocab_size() == vocab_size;
    if (!fit) throw std::invalid_argument("the sampler's tables have the wrong shapes");
    tables_ = {std::size_t(rows - 1),
               vocab_size,
               reinterpret_cast<Header*>(header.mutable_data()),
               reinterpret_cast<const std::uint32_t*>(permitted.data()),
               history.mutable_data(),
               std::size_t(history.shape(1)),
               reinterpret_cast<const Entry*>(entries.data()),
               std::size_t(entries.shape(1)),
               &kept};
  }

  bool run(py::handle given, int logit_type, py::handle status, std::size_t threads) const {
    const Request request = request_from(given, logit_type, status, threads);
    std::optional<WithoutGil> released;
    if (is_long(request)) released.emplace();
    return sampling::run(tables_, request);
  }

  const Tables& view() const { return tables_; }

  Request request_from(py::handle given, int logit_type, py::handle status,
                       std::size_t threads) const {
    const auto field = [&](PyObject* name) { return attribute(given, name); };
    const int kind = field(names().kind).cast<int>();
    const bool has_positions = kind == kVerify;
    const int last = has_positions ? 2 : 1;
    Request request;
    request.record = kind == kStep || kind == kVerify;
    const py::object logits = field(names().logits);
    request.rows = tables_.rows;
    request.logits = memory_of(logits, "logits");
    const py::object strides = call(logits, names().stride);
    request.row_stride = item(strides, 0);
    request.position_stride = has_positions ? item(strides, 1) : 0;
    request.token_stride = item(strides, last);
    if (const py::object bitmask = field(names().bitmask); !bitmask.is_none()) {
      const py::object steps = call(bitmask, names().stride);
      request.bitmask_words = size_along(bitmask, last);
      request.bitmask_stride = item(steps, 0);
      request.bitmask_position_stride = has_positions ? item(steps, 1) : 0;
      if (request.bitmask_words) request.bitmask = memory_of(bitmask, "bitmask");
    }
    if (const py::object slots = field(names().slots); !slots.is_none()) {
      request.rows = size_along(slots, 0);
      request.slots = memory_of(slots, "slots");
    }
    if (const py::object drafts = field(names().drafts); !drafts.is_none()) {
      request.drafts = {memory_of(drafts, "drafts"), std::size_t(size_along(drafts, 1))};
    }
    request.tokens = column_of(field(names().tokens), "out", has_positions);
    request.logprobs = column_of(field(names().logprobs), "logprobs_out", has_positions);
    if (has_positions) request.counts = column_of(field(names().counts), "counts", true);
    if (kind == kProbabilities) {
      request.probabilities = static_cast<float*>(memory_of(field(names().probabilities), "out"));
    }
    if (const py::object kept = field(names().kept); !kept.is_none()) {
      request.kept = memory_of(kept, "kept_out");
    }
    if (const py::object report = field(names().report); !report.is_none()) {
      request.reports = reports_of(report, last);
    }
    request.type = simd::FloatType(logit_type);
    if (!status.is_none()) request.status = static_cast<std::int32_t*>(memory_of(status, "status"));
    request.fill_token = fill_token_;
    request.threads = request.rows > 1 ? threads : 1;
    return request;
  }

 private:
  bool is_long(const Request& request) const {
    return request.positions() * request.rows >= 8 || work_of(tables_, request) >= kWorkWorthTheGil;
  }

  py::tuple owners_;
  std::int32_t fill_token_;
  Tables tables_;
};

py::dict row_layout() {
  py::list header;
#define ATOM_FAST_DESCRIBE(Type, name) header.append(py::make_tuple(#name, py::dtype::of<Type>()));
  ATOM_FAST_HEADER_FIELDS(ATOM_FAST_DESCRIBE)
#undef ATOM_FAST_DESCRIBE
  using namespace py::literals;
  const py::dict statuses(
      "OK"_a = int(Status::kOk), "NO_ALLOWED_TOKEN"_a = int(Status::kNoAllowedToken),
      "NOT_FINITE"_a = int(Status::kNotFinite), "HISTORY_FULL"_a = int(Status::kHistoryFull),
      "BAD_TOKEN"_a = int(Status::kBadToken), "REPEATED_SLOT"_a = int(Status::kRepeatedSlot),
      "BAD_SLOT"_a = int(Status::kBadSlot));
  return py::dict("header"_a = header, "word"_a = kWord, "statuses"_a = statuses);
}

}  // namespace

void bind_sampling(py::module_& module) {
  // No conversions: a step would write to the converted copy.
  py::class_<SamplerTables>(module, "SamplerTables")
      .def(py::init<std::size_t, std::int32_t, Array<std::int64_t>, Array<std::int32_t>,
                    Array<std::int32_t>, Array<std::int32_t>, py::object>(),
           py::arg("vocab_size"), py::arg("fill_token"), py::arg("header").noconvert(),
           py::arg("permitted").noconvert(), py::arg("history").noconvert(),
           py::arg("entries").noconvert(), py::arg("histories"))
      .def("run", &SamplerTables::run);
  module.def("sampler_row_layout", &row_layout);
}

}  // namespace atom_fast::bindings::for_sampling
