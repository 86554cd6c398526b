#pragma once

#include <pybind11/pybind11.h>

#include <array>

#include "atoms/stream.h"

namespace atom_fast::bindings {

void bind_atoms(pybind11::module_& module);

// Makes instances of the Python class AtomPacket. It fills their slots itself, since the __init__
// of a frozen dataclass costs several times as much as all the rest.
class PacketMaker {
 public:
  // `labels` holds the name of each boundary code.
  PacketMaker(pybind11::type packet_class, pybind11::tuple labels);

  // Needs packets that were emitted with Request::kContexts.
  pybind11::list make(const atoms::Emitted& emitted, atoms::Text input) const;

 private:
  static constexpr std::size_t kSlots = 8;

  pybind11::type packet_class_;
  pybind11::tuple labels_;
  std::array<pybind11::object, kSlots> slots_;
};

void bind_atom_packets(pybind11::module_& module);

}  // namespace atom_fast::bindings
