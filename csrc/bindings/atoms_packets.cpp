// Packets as Python objects. A packet carries a recipe in place of its features until they are
// read.
#include <cstring>

#include "bindings/atoms.h"
#include "bindings/dlpack.h"

namespace atom_fast::bindings {
namespace {

namespace py = pybind11;

// With the payload, all that one row of features depends on.
struct Recipe {
  atoms::Memory memory;
  atoms::Settings settings;
  std::int64_t start;
  atoms::Boundary code;
};

py::object owned(PyObject* fresh) {
  if (!fresh) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(fresh);
}

py::object bytes_of(const void* data, std::size_t size) {
  return owned(PyBytes_FromStringAndSize(static_cast<const char*>(data), size));
}

py::object packet_features(const py::bytes& payload, const py::bytes& recipe_bytes) {
  Recipe recipe;
  const std::int64_t length = PyBytes_GET_SIZE(payload.ptr());
  if (length == 0 || PyBytes_GET_SIZE(recipe_bytes.ptr()) != sizeof recipe) {
    throw std::invalid_argument("this packet was not made by an Atomizer");
  }
  std::memcpy(&recipe, PyBytes_AS_STRING(recipe_bytes.ptr()), sizeof recipe);
  recipe.code = static_cast<atoms::Boundary>(recipe.code & atoms::kGenerated);
  const atoms::Text text{reinterpret_cast<const std::uint8_t*>(PyBytes_AS_STRING(payload.ptr())),
                         static_cast<std::size_t>(length)};
  atoms::Column<float> row(atoms::kFeatureDim);
  float* features = row.data();
  std::uint8_t level;
  write_features(recipe.settings, {text, &length, &recipe.code, 1, recipe.start}, recipe.memory,
                 features, &level);
  return to_dlpack(std::move(row), features, atoms::kFeatureDim);
}

}  // namespace

PacketMaker::PacketMaker(py::type packet_class, py::tuple labels)
    : packet_class_(std::move(packet_class)), labels_(std::move(labels)) {
  if (labels_.size() != atoms::kGenerated + 1) throw py::value_error("need a label for each code");
  const char* names[kSlots] = {"payload", "start", "end",      "boundary",
                               "level",   "phase", "duration", "_features"};
  for (std::size_t slot = 0; slot < kSlots; ++slot) {
    slots_[slot] = packet_class_.attr(names[slot]);
    if (Py_TYPE(slots_[slot].ptr()) != &PyMemberDescr_Type) {
      throw py::type_error(std::string(names[slot]) + " must be a slot");
    }
  }
}

py::list PacketMaker::make(const atoms::Emitted& emitted, atoms::Text input) const {
  const atoms::Cuts& cuts = emitted.cuts;
  const std::uint8_t* bytes = emitted.joined.empty() ? input.bytes : emitted.joined.data();
  const atoms::Phases phases(emitted.settings.phase_period);
  auto* type = reinterpret_cast<PyTypeObject*>(packet_class_.ptr());
  py::list packets;
  Recipe recipe{{{}, emitted.previous_length}, emitted.settings, emitted.position, {}};
  py::object start = py::int_(emitted.position);
  for (std::size_t index = 0; index < cuts.count; ++index) {
    const std::size_t offset = cuts.start_of(index);
    const std::int64_t length = cuts.ends[index] - offset;
    recipe.memory.context = emitted.contexts[index];
    recipe.code = cuts.codes[index];
    py::object end = owned(PyLong_FromLongLong(recipe.start + length));
    const py::object values[kSlots] = {
        bytes_of(bytes + offset, length),
        std::move(start),
        end,
        py::reinterpret_borrow<py::object>(PyTuple_GET_ITEM(labels_.ptr(), recipe.code)),
        owned(PyLong_FromLong(emitted.levels[index])),
        owned(PyFloat_FromDouble(phases.angle(recipe.start))),
        owned(PyFloat_FromDouble(length)),
        bytes_of(&recipe, sizeof recipe),
    };
    const py::object packet = owned(type->tp_alloc(type, 0));
    // Frozen and made of plain values, a packet joins no cycle: the collector need not visit it.
    PyObject_GC_UnTrack(packet.ptr());
    for (std::size_t slot = 0; slot < kSlots; ++slot) {
      if (PyMemberDescr_Type.tp_descr_set(slots_[slot].ptr(), packet.ptr(), values[slot].ptr())) {
        throw py::error_already_set();
      }
    }
    packets.append(packet);
    start = std::move(end);
    recipe.start += length;
    recipe.memory.previous_length = length;
  }
  return packets;
}

void bind_atom_packets(py::module_& module) {
  py::class_<PacketMaker>(module, "PacketMaker").def(py::init<py::type, py::tuple>());
  module.def("packet_features", &packet_features);
}

}  // namespace atom_fast::bindings
