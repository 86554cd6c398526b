#include <pybind11/numpy.h>

#include <cstring>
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

// A drawer, and what it knows torch's tensors by.
struct BoundDrawer : Drawer {
  BoundDrawer(Array<std::int64_t> length_header, Array<std::int64_t> byte_header,
              std::size_t longest, Array<float> biases, Array<std::uint8_t> moves,
              py::type tensor_class, py::dict logit_types)
      : Drawer(header_of(length_header), header_of(byte_header), longest,
               std::vector(biases.data(), biases.data() + biases.size()),
               std::vector(moves.data(), moves.data() + moves.size())),
        tensor_class(tensor_class),
        logit_types(logit_types),
        length_shape(py::make_tuple(longest)),
        byte_shape(py::make_tuple(longest, kBytes)) {}

  py::object tensor_class, logit_types, length_shape, byte_shape;
};

Rows rows_of(py::handle logits, int type, const char* name, int last) {
  const py::object strides = for_sampling::call(logits, for_sampling::names().stride);
  return {for_sampling::memory_of(logits, name), simd::FloatType(type), item(strides, 0),
          item(strides, last)};
}

// The length, or minus the status.
int draw_length(const BoundDrawer& drawer, py::handle logits, int type, std::uint64_t seed,
                std::int64_t step, std::int64_t stream, const std::vector<std::size_t>& excluded) {
  const Rows row = rows_of(logits, type, "length_logits", 0);
  const Drawn drawn = drawer.draw_length(row, {seed, step, stream}, excluded);
  return drawn.status == Status::kOk ? drawn.value : -int(drawn.status);
}

// The packet, or the row that failed and its status.
py::object draw_bytes(BoundDrawer& drawer, py::handle logits, int type, std::uint64_t seed,
                      std::int64_t step, std::int64_t stream, std::size_t state, std::size_t length,
                      const py::bytes& start, const py::bytes& excluded) {
  const Rows rows = rows_of(logits, type, "byte_logits", 1);
  std::string packet = start;
  const Status status =
      drawer.draw_bytes(rows, {seed, step, stream}, state, length, excluded, packet);
  if (status != Status::kOk) return py::make_tuple(packet.size(), int(status));
  return bytes_of(packet.data(), packet.size());
}

// The number of the logits' type, or -1 unless they are a tensor of this shape on the CPU.
int type_of(const BoundDrawer& drawer, py::handle logits, py::handle shape) {
  static PyObject* const dtype = PyUnicode_InternFromString("dtype");
  static PyObject* const is_cpu = PyUnicode_InternFromString("is_cpu");
  const auto field = [&](PyObject* name) { return owned(PyObject_GetAttr(logits.ptr(), name)); };
  const auto tensor_class = reinterpret_cast<PyTypeObject*>(drawer.tensor_class.ptr());
  if (!PyObject_TypeCheck(logits.ptr(), tensor_class) || field(is_cpu).ptr() != Py_True ||
      !field(for_sampling::names().shape).equal(shape)) {
    return -1;
  }
  PyObject* const type = PyDict_GetItem(drawer.logit_types.ptr(), field(dtype).ptr());
  return type ? PyLong_AsLong(type) : -1;
}

// The usual step in one call: checks, length and bytes. None if anything at all is amiss, for the
// caller to take the separate steps, which copy from other devices and name faults.
py::object draw(BoundDrawer& drawer, py::handle length_logits, py::handle byte_logits,
                std::uint64_t seed, std::int64_t step, std::size_t state) {
  Rows lengths, bytes;
  try {
    const int length_type = type_of(drawer, length_logits, drawer.length_shape);
    const int byte_type = type_of(drawer, byte_logits, drawer.byte_shape);
    if (length_type < 0 || byte_type < 0) return py::none();
    lengths = rows_of(length_logits, length_type, "length_logits", 0);
    bytes = rows_of(byte_logits, byte_type, "byte_logits", 1);
  } catch (const py::error_already_set& error) {
    // A sparse or nested tensor has no shape, strides or address.
    if (!error.matches(PyExc_RuntimeError)) throw;
    return py::none();
  }
  const Key key{seed, step, 0};
  const Drawn length = drawer.draw_length(lengths, key, {});
  std::string packet;
  if (length.status != Status::kOk ||
      drawer.draw_bytes(bytes, key, state, length.value, {}, packet) != Status::kOk) {
    return py::none();
  }
  return bytes_of(packet.data(), packet.size());
}

}  // namespace

void bind_packets(py::module_& module) {
  py::class_<BoundDrawer>(module, "PacketDrawer")
      .def(py::init<Array<std::int64_t>, Array<std::int64_t>, std::size_t, Array<float>,
                    Array<std::uint8_t>, py::type, py::dict>())
      .def("draw", &draw)
      .def("draw_length", &draw_length)
      .def("draw_bytes", &draw_bytes);
}

}  // namespace atom_fast::bindings::for_packets
