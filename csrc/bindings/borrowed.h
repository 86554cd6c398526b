#pragma once

#include <pybind11/pybind11.h>

#include "atoms/format.h"

namespace atom_fast::bindings {

// Borrows an object's contiguous memory, which cannot be resized or freed meanwhile.
class Borrowed {
 public:
  explicit Borrowed(pybind11::handle object, int flags = PyBUF_SIMPLE) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags)) throw pybind11::error_already_set();
  }
  Borrowed(const Borrowed&) = delete;
  ~Borrowed() { PyBuffer_Release(&view_); }

  void* data() const { return view_.buf; }
  std::size_t size() const { return view_.len; }
  atoms::Text text() const { return {static_cast<const std::uint8_t*>(data()), size()}; }

 private:
  Py_buffer view_;
};

}  // namespace atom_fast::bindings
