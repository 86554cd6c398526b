#pragma once

#include <pybind11/pybind11.h>

#include "atoms/stream.h"
#include "bindings/objects.h"

namespace atom_fast::bindings::for_atoms {

// Below this, getting the GIL back or starting a thread would cost more than the work.
constexpr std::size_t kLongInput = 16384;

void bind_atoms(pybind11::module_& module);

// With the payload, all that one row of features depends on. A packet carries it, as bytes, in
// place of its features until they are read.
struct Recipe {
  atoms::Memory memory;
  atoms::Settings settings;
  std::int64_t start;
  atoms::Boundary code;
};

// Makes instances of the Python class AtomPacket. It fills their slots itself, since the __init__
// of a frozen dataclass costs several times as much as all the rest.
class PacketMaker {
 public:
  // `labels` holds the name of each boundary code.
  PacketMaker(pybind11::type packet_class, pybind11::tuple labels);

  // Needs packets that were emitted with Request::kContexts.
  pybind11::list make(const atoms::Emitted& emitted, atoms::Text input) const;

 private:
  pybind11::type packet_class_;
  pybind11::tuple labels_;
  Slot payload_{packet_class_, "payload"}, start_{packet_class_, "start"};
  Slot end_{packet_class_, "end"}, boundary_{packet_class_, "boundary"};
  Slot level_{packet_class_, "level"}, phase_{packet_class_, "phase"};
  Slot duration_{packet_class_, "duration"}, features_{packet_class_, "_features"};
};

void bind_atom_packets(pybind11::module_& module);
void bind_atom_features(pybind11::module_& module);
void bind_atom_ids(pybind11::module_& module);

}  // namespace atom_fast::bindings::for_atoms
