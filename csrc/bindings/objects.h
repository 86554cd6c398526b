// Python objects through the C API, for loops in which pybind11's wrappers would dominate.
#pragma once

#include <pybind11/pybind11.h>
#include <structmember.h>

#include <string>
#include <utility>

namespace atom_fast::bindings {

// Takes over the result of a C API call, or throws its error.
inline pybind11::object owned(PyObject* fresh) {
  if (!fresh) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(fresh);
}

inline pybind11::object bytes_of(const void* data, std::size_t size) {
  return owned(PyBytes_FromStringAndSize(static_cast<const char*>(data), size));
}

// One of the __slots__ of a class. Objects must be instances of that class.
class Slot {
 public:
  Slot(const pybind11::type& owner, const char* name) {
    const pybind11::object descriptor = owner.attr(name);
    if (Py_TYPE(descriptor.ptr()) != &PyMemberDescr_Type) {
      throw pybind11::type_error(std::string(name) + " must be a slot");
    }
    offset_ = reinterpret_cast<PyMemberDescrObject*>(descriptor.ptr())->d_member->offset;
  }

  // Null if the slot is empty.
  pybind11::object get(pybind11::handle object) const {
    return pybind11::reinterpret_borrow<pybind11::object>(place(object));
  }

  void set(pybind11::handle object, pybind11::object value) const {
    PyObject* old = std::exchange(place(object), value.release().ptr());
    Py_XDECREF(old);
  }

 private:
  PyObject*& place(pybind11::handle object) const {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset_);
  }

  Py_ssize_t offset_;
};

}  // namespace atom_fast::bindings
