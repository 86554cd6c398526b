#include <pybind11/numpy.h>

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "bindings/objects.h"
#include "packets/packets.h"

// A packet takes microseconds, so these keep the GIL, which also guards the drawer's workspace.
namespace atom_fast::bindings::for_packets {
namespace {

namespace py = pybind11;
using namespace packets;
using for_sampling::Array;
using for_sampling::item;

Header header_of(const Array<std::int64_t>& fields) {
  Header header;
  if (fields.nbytes() != sizeof header) throw std::invalid_argument("a header has the wrong size");
  std::memcpy(&header, fields.data(), sizeof header);
  return header;
}

std::unique_ptr<Drawer> new_drawer(Array<std::int64_t> length_header,
                                   Array<std::int64_t> byte_header, std::size_t longest,
                                   Array<float> biases, Array<std::uint8_t> moves) {
  return std::make_unique<Drawer>(header_of(length_header), header_of(byte_header), longest,
                                  std::vector(biases.data(), biases.data() + biases.size()),
                                  std::vector(moves.data(), moves.data() + moves.size()));
}

Rows rows_of(py::handle logits, int type, const char* name, int last) {
  const py::object strides = for_sampling::call(logits, for_sampling::names().stride);
  return {for_sampling::memory_of(logits, name), simd::FloatType(type), item(strides, 0),
          item(strides, last)};
}

// The length, or minus the status.
int draw_length(const Drawer& drawer, py::handle logits, int type, std::uint64_t seed,
                std::int64_t step, std::int64_t stream, const std::vector<std::size_t>& excluded) {
  const Rows row = rows_of(logits, type, "length_logits", 0);
  const Drawn drawn = drawer.draw_length(row, {seed, step, stream}, excluded);
  return drawn.status == Status::kOk ? drawn.value : -int(drawn.status);
}

// The packet, or the row that failed and its status.
py::object draw_bytes(Drawer& drawer, py::handle logits, int type, std::uint64_t seed,
                      std::int64_t step, std::int64_t stream, std::size_t state, std::size_t length,
                      const py::bytes& start, const py::bytes& excluded) {
  const Rows rows = rows_of(logits, type, "byte_logits", 1);
  std::string packet = start;
  const Status status =
      drawer.draw_bytes(rows, {seed, step, stream}, state, length, excluded, packet);
  if (status != Status::kOk) return py::make_tuple(packet.size(), int(status));
  return bytes_of(packet.data(), packet.size());
}

}  // namespace

void bind_packets(py::module_& module) {
  py::class_<Drawer>(module, "PacketDrawer")
      .def(py::init(&new_drawer))
      .def("draw_length", &draw_length)
      .def("draw_bytes", &draw_bytes);
}

}  // namespace atom_fast::bindings::for_packets
