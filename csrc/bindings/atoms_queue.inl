// What PacketStream and AtomBatch.targets stand on. Python has checked the values that arrive here.
// A queue has no lock, so its calls keep the GIL. Each handles one chunk or one batch.
#include "atoms/packet_queue.h"
#include "atoms/targets.h"
#include "bindings/atoms.h"
#include "bindings/borrowed.h"
#include "bindings/dlpack.h"

namespace atom_fast::bindings::for_atoms {
namespace {

namespace py = pybind11;
using namespace atoms;

PacketQueue make_queue(std::size_t max_span, double phase_period, bool eager,
                       const Context& context, std::int64_t previous_length,
                       std::int64_t packet_count, std::int64_t position, py::handle pending,
                       std::size_t last_soft_cut) {
  Settings settings;
  settings.max_span = max_span;
  settings.phase_period = phase_period;
  settings.eager = eager;
  return {settings, {context, previous_length}, packet_count,
          position, Borrowed(pending).text(),   last_soft_cut};
}

// (lengths, payloads) for int64 buffers of starts and ends.
py::tuple packet_targets(py::handle text, py::handle starts, py::handle ends) {
  const Borrowed bytes(text), from(starts), to(ends);
  if (from.size() != to.size()) throw py::value_error("starts and ends differ in length");
  const std::size_t count = from.size() / sizeof(std::int64_t);
  Targets targets = make_targets(bytes.text(), static_cast<const std::int64_t*>(from.data()),
                                 static_cast<const std::int64_t*>(to.data()), count);
  return py::make_tuple(column_tensor(targets.lengths, count),
                        column_tensor(targets.payloads, count, targets.longest));
}

}  // namespace

void bind_atom_queue(py::module_& module) {
  module.def("packet_targets", &packet_targets);
  py::class_<PacketQueue>(module, "PacketQueue")
      .def(py::init(&make_queue))
      .def("__len__", &PacketQueue::size)
      .def("packet_count", &PacketQueue::packet_count)
      .def("end", &PacketQueue::end)
      .def("skip_to", &PacketQueue::skip_to)
      .def("discard", &PacketQueue::discard)
      .def("push", [](PacketQueue& self, py::handle data,
                      bool flush) { self.push(Borrowed(data).text(), flush); })
      .def("peek", [](const PacketQueue& self, const PacketMaker& maker,
                      std::size_t count) { return maker.make(self.peek(count), {}); })
      .def("take",
           [](PacketQueue& self, std::size_t count, std::size_t kept) {
             Emitted emitted = self.take(count, kept);
             return batch_parts(emitted);
           })
      .def("memory",
           [](const PacketQueue& self) {
             return std::pair(self.memory().context, self.memory().previous_length);
           })
      .def("pending_size", [](const PacketQueue& self) { return self.pending().size; })
      .def("pending", [](const PacketQueue& self) {
        const Text pending = self.pending();
        return py::make_tuple(self.pending_start(), bytes_of(pending.bytes, pending.size),
                              self.last_soft_cut());
      });
}

}  // namespace atom_fast::bindings::for_atoms
