// Packets as Python objects.
#include <array>

#include "bindings/atoms.h"

namespace atom_fast::bindings::for_atoms {

namespace py = pybind11;

PacketMaker::PacketMaker(py::type packet_class, py::tuple labels)
    : packet_class_(std::move(packet_class)), labels_(std::move(labels)) {
  if (labels_.size() != atoms::kGenerated + 1) throw py::value_error("need a label for each code");
}

py::list PacketMaker::make(const atoms::Emitted& emitted, atoms::Text input) const {
  const atoms::Cuts& cuts = emitted.cuts;
  const std::uint8_t* bytes = emitted.joined.empty() ? input.bytes : emitted.joined.data();
  const atoms::Phases phases(emitted.settings.phase_period);
  auto* type = reinterpret_cast<PyTypeObject*>(packet_class_.ptr());
  py::list packets;
  std::array<py::object, 64> durations;  // Packets of one length share a float.
  Recipe recipe{{{}, emitted.previous_length}, emitted.settings, emitted.position, {}};
  py::object start = py::int_(emitted.position);
  for (std::size_t index = 0; index < cuts.count; ++index) {
    const std::size_t offset = cuts.start_of(index);
    const std::int64_t length = cuts.ends[index] - offset;
    recipe.memory.context = emitted.contexts[index];
    recipe.code = cuts.codes[index];
    py::object end = owned(PyLong_FromLongLong(recipe.start + length));
    py::object unshared;
    py::object& duration = std::size_t(length) < durations.size() ? durations[length] : unshared;
    if (!duration) duration = owned(PyFloat_FromDouble(length));
    const py::object packet = owned(type->tp_alloc(type, 0));
    // Frozen and made of plain values, a packet joins no cycle: the collector need not visit it.
    PyObject_GC_UnTrack(packet.ptr());
    payload_.set(packet, bytes_of(bytes + offset, length));
    start_.set(packet, std::move(start));
    end_.set(packet, end);
    boundary_.set(packet,
                  py::reinterpret_borrow<py::object>(PyTuple_GET_ITEM(labels_.ptr(), recipe.code)));
    level_.set(packet, owned(PyLong_FromLong(emitted.levels[index])));
    phase_.set(packet, owned(PyFloat_FromDouble(phases.angle(recipe.start))));
    duration_.set(packet, duration);
    features_.set(packet, bytes_of(&recipe, sizeof recipe));
    packets.append(packet);
    start = std::move(end);
    recipe.start += length;
    recipe.memory.previous_length = length;
  }
  return packets;
}

void bind_atom_packets(py::module_& module) {
  py::class_<PacketMaker>(module, "PacketMaker").def(py::init<py::type, py::tuple>());
}

}  // namespace atom_fast::bindings::for_atoms
