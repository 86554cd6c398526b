#include <pybind11/numpy.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "sampling/histories.h"

// These calls keep the GIL, which is what stops them from overlapping.
namespace atom_fast::bindings::for_histories {
namespace {

namespace py = pybind11;
using sampling::Header;
using sampling::Histories;

template <typename Item>
using Array = py::array_t<Item, py::array::c_style>;

const Header* headers_of(const Histories& histories, const Array<std::int64_t>& header) {
  if (header.ndim() != 2 || std::size_t(header.shape(0)) < histories.rows() ||
      header.shape(1) != sizeof(Header) / 8) {
    throw std::invalid_argument("the sampler's headers have the wrong shape");
  }
  return reinterpret_cast<const Header*>(header.data());
}

void cut(Histories& histories, const Array<std::int64_t>& header) {
  const Header* const headers = headers_of(histories, header);
  for (std::size_t row = 0; row < histories.rows(); ++row) histories.cut(row, headers[row].length);
}

void forget(Histories& histories, std::size_t first, std::size_t end) {
  for (std::size_t row = first; row < std::min(end, histories.rows()); ++row) histories.forget(row);
}

void reorder(Histories& histories, const Array<std::int64_t>& given,
             const Array<std::int64_t>& header, Array<std::int32_t> history) {
  const std::size_t rows = histories.rows();
  const std::vector<std::size_t> sources(given.data(), given.data() + given.size());
  const auto is_row = [&](std::size_t source) { return source < rows; };
  if (sources.size() != rows || !std::all_of(sources.begin(), sources.end(), is_row)) {
    throw std::invalid_argument("sources must name a row for each row");
  }
  if (history.ndim() != 2 || std::size_t(history.shape(0)) < rows || !history.size()) {
    throw std::invalid_argument("the sampler's history has the wrong shape");
  }
  histories.reorder(sources, headers_of(histories, header), history.mutable_data(),
                    history.shape(1));
}

}  // namespace

void bind_histories(py::module_& module) {
  py::class_<Histories>(module, "Histories")
      .def(py::init<std::size_t, std::size_t>())
      .def("cut", &cut)
      .def("forget", &forget)
      .def("reorder", &reorder, py::arg("sources"), py::arg("header"),
           py::arg("history").noconvert());
}

}  // namespace atom_fast::bindings::for_histories
