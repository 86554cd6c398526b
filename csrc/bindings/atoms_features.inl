// The getter of AtomPacket.features, which turns a packet's recipe into a tensor on first use.
// It runs once a packet, so it avoids both a Python frame and pybind11's dispatcher.
#include <cstring>
#include <memory>

#include "bindings/atoms.h"
#include "bindings/dlpack.h"

namespace atom_fast::bindings::for_atoms {
namespace {

namespace py = pybind11;

// Room for a row on a cache-line boundary. As a holder's owner it needs no allocation of its own.
struct FeatureRow {
  float floats[atoms::kFeatureDim + 15];

  float* data() { return floats + -reinterpret_cast<std::uintptr_t>(floats) % 64 / sizeof(float); }
};

py::object row_capsule(py::handle payload, py::handle recipe_bytes) {
  Recipe recipe;
  const bool has_bytes = payload && PyBytes_Check(payload.ptr());
  const std::int64_t length = has_bytes ? PyBytes_GET_SIZE(payload.ptr()) : 0;
  if (length == 0 || PyBytes_GET_SIZE(recipe_bytes.ptr()) != sizeof recipe) {
    return owned(PyErr_Format(PyExc_ValueError, "this packet was not made by an Atomizer"));
  }
  std::memcpy(&recipe, PyBytes_AS_STRING(recipe_bytes.ptr()), sizeof recipe);
  recipe.code = static_cast<atoms::Boundary>(recipe.code & atoms::kGenerated);
  const atoms::Text text{reinterpret_cast<const std::uint8_t*>(PyBytes_AS_STRING(payload.ptr())),
                         static_cast<std::size_t>(length)};
  std::unique_ptr<DlpackHolder<FeatureRow>> holder(new DlpackHolder<FeatureRow>);
  float* row = holder->owner.data();
  std::uint8_t level;
  write_features(recipe.settings, {text, &length, &recipe.code, 1, recipe.start}, recipe.memory,
                 row, &level);
  return to_dlpack(std::move(holder), row, atoms::kFeatureDim);
}

struct FeatureReader {
  py::type packet_class;
  py::object in_inference_mode, to_tensor, to_tensor_in_inference_mode;
  Slot payload{packet_class, "payload"}, features{packet_class, "_features"};

  py::object read(py::handle packet) const {
    if (!PyObject_TypeCheck(packet.ptr(), reinterpret_cast<PyTypeObject*>(packet_class.ptr()))) {
      return owned(PyErr_Format(PyExc_TypeError, "only a packet has features"));
    }
    py::object stored = features.get(packet);
    if (!stored) return owned(PyErr_Format(PyExc_AttributeError, "this packet has no features"));
    if (!PyBytes_CheckExact(stored.ptr())) return stored;
    const py::object capsule = row_capsule(payload.get(packet), stored);
    const bool inference = owned(PyObject_CallNoArgs(in_inference_mode.ptr())).ptr() == Py_True;
    const py::object& convert = inference ? to_tensor_in_inference_mode : to_tensor;
    py::object tensor = owned(PyObject_CallOneArg(convert.ptr(), capsule.ptr()));
    if (!features.get(packet).is(stored)) return read(packet);  // Another thread was quicker.
    features.set(packet, tensor);
    return tensor;
  }
};

PyObject* read_features(PyObject* reader, PyObject* packet) {
  try {
    return static_cast<FeatureReader*>(PyCapsule_GetPointer(reader, nullptr))
        ->read(packet)
        .release()
        .ptr();
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

py::object features_getter(py::type packet_class, py::object in_inference_mode,
                           py::object to_tensor, py::object to_tensor_in_inference_mode) {
  static PyMethodDef definition{"features", read_features, METH_O, nullptr};
  const py::capsule reader(
      new FeatureReader{packet_class, in_inference_mode, to_tensor, to_tensor_in_inference_mode},
      [](void* pointer) { delete static_cast<FeatureReader*>(pointer); });
  return owned(PyCFunction_New(&definition, reader.ptr()));
}

}  // namespace

void bind_atom_features(py::module_& module) { module.def("features_getter", &features_getter); }

}  // namespace atom_fast::bindings::for_atoms
