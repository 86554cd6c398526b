// The stream behind atom_fast.Atomizer. Python has checked the values that arrive here.
#include "bindings/atoms.h"

#include <pybind11/stl.h>

#include <mutex>

#include "atoms/documents.h"
#include "bindings/borrowed.h"
#include "bindings/dlpack.h"
#include "bindings/gil.h"

namespace atom_fast::bindings::for_atoms {
namespace {

namespace py = pybind11;
using namespace atoms;

// A stream that threads may share: each call on it happens as a whole.
class SharedStream {
 public:
  // `work` must not touch Python. Nobody waits for the lock while holding the GIL, or for the GIL
  // while holding the lock, so the two cannot deadlock.
  template <typename Work>
  auto with(const Work& work, std::size_t input_bytes = 0) {
    if (input_bytes < kLongInput && lock_.try_lock()) {
      const std::lock_guard<std::mutex> guard(lock_, std::adopt_lock);
      return work(stream_);
    }
    const WithoutGil unlocked;
    const std::lock_guard<std::mutex> guard(lock_);
    return work(stream_);
  }

  Settings settings() {
    return with([](Stream& stream) { return stream.settings; });
  }

  Emitted feed(Text input, bool reset, bool flush, const Request& request) {
    return with([&](Stream& stream) { return stream.feed(input, reset, flush, request); },
                input.size);
  }

 private:
  std::mutex lock_;
  Stream stream_;
};

template <typename Item>
py::object column_tensor(Column<Item>& column, std::size_t rows, std::size_t columns = 0) {
  Item* data = column.data();
  return to_dlpack(std::move(column), data, rows, columns);
}

py::tuple span_tensors(Column<std::int64_t>& starts, Cuts& cuts) {
  return py::make_tuple(column_tensor(starts, cuts.count), column_tensor(cuts.ends, cuts.count),
                        column_tensor(cuts.codes, cuts.count));
}

// (spans, levels, features unless they went to `out`, text unless it is the input, phase_period)
py::tuple batch_parts(Emitted& emitted) {
  const std::size_t count = emitted.cuts.count;
  py::object features = py::none(), text = py::none();
  if (emitted.features.data()) features = column_tensor(emitted.features, count, kFeatureDim);
  if (!emitted.joined.empty()) text = bytes_of(emitted.joined.data(), emitted.joined.size());
  return py::make_tuple(span_tensors(emitted.starts, emitted.cuts),
                        column_tensor(emitted.levels, count), features, text,
                        emitted.settings.phase_period);
}

py::list encode(SharedStream& self, const PacketMaker& maker, py::handle data, bool reset,
                bool flush) {
  const Borrowed input(data);
  return maker.make(self.feed(input.text(), reset, flush, {Request::kContexts}), input.text());
}

py::list encode_payload(SharedStream& self, const PacketMaker& maker, py::handle data,
                        std::optional<int> code, bool byte_ticks) {
  const Borrowed payload(data);
  std::optional<Boundary> boundary;
  if (code) boundary = static_cast<Boundary>(*code & kGenerated);
  const auto emit = [&](Stream& stream) {
    return stream.emit_payload(payload.text(), boundary, byte_ticks);
  };
  return maker.make(self.with(emit, payload.size()), payload.text());
}

py::tuple atomize(SharedStream& self, py::handle data, bool reset, bool flush, py::handle out) {
  const Borrowed input(data);
  Request request{Request::kFeatures};
  std::optional<Borrowed> rows;
  if (!out.is_none()) {
    rows.emplace(out, PyBUF_WRITABLE);
    request.out = {static_cast<float*>(rows->data()), rows->size() / (kFeatureDim * sizeof(float))};
  }
  Emitted emitted = self.feed(input.text(), reset, flush, request);
  return batch_parts(emitted);
}

// Calls make_batch(parts, document) for each document, and lists the results.
py::list atomize_many(SharedStream& self, const std::vector<py::bytes>& documents,
                      std::size_t threads, py::handle make_batch) {
  const Settings settings = self.settings();
  std::vector<Text> texts;
  std::size_t total = 0;
  for (const py::bytes& document : documents) {
    texts.push_back(Borrowed(document).text());
    total += texts.back().size;
  }
  py::list batches;
  const auto deliver = [&](Emitted* results, std::size_t count) {
    with_gil([&] {
      for (std::size_t index = 0; index < count; ++index) {
        batches.append(make_batch(batch_parts(results[index]), documents[batches.size()]));
      }
    });
  };
  {
    std::optional<WithoutGil> unlocked;
    if (total >= kLongInput) unlocked.emplace();
    atomize_documents(settings, texts, std::min(threads, total / kLongInput + 1), deliver);
  }
  return batches;
}

std::size_t advance(SharedStream& self, py::handle data) {
  return self.feed(Borrowed(data).text(), false, false, {Request::kCountOnly}).cuts.count;
}

py::tuple segment_document(SharedStream& self, py::handle data) {
  const Borrowed input(data);
  const Settings settings = self.settings();
  Cuts cuts;
  Column<std::int64_t> starts;
  {
    std::optional<WithoutGil> unlocked;
    if (input.size() >= kLongInput) unlocked.emplace();
    Cursor cursor;
    segment(settings, input.text(), true, cursor, cuts);
    starts = Column<std::int64_t>(cuts.count);
    cuts.place_at(0, starts.data());
  }
  return span_tensors(starts, cuts);
}

py::object context_tensor(std::shared_ptr<Context> context) {
  float* data = context->data();
  return to_dlpack(std::move(context), data, std::tuple_size_v<Context>);
}

py::tuple save(SharedStream& self) {
  const Stream copy = self.with([](Stream& stream) { return stream; });
  return py::make_tuple(copy.position, copy.previous_length,
                        context_tensor(std::make_shared<Context>(*copy.context)), copy.packet_count,
                        bytes_of(copy.pending().data(), copy.pending().size()), copy.pending_start,
                        copy.last_soft_cut());
}

void load(SharedStream& self, std::int64_t position, std::int64_t previous_length,
          const Context& context, std::int64_t packet_count, py::handle pending,
          std::int64_t pending_start, std::size_t last_soft_cut) {
  Stream loaded;
  loaded.position = position;
  loaded.previous_length = previous_length;
  *loaded.context = context;
  loaded.packet_count = packet_count;
  loaded.pending_start = pending_start;
  loaded.load_pending(Borrowed(pending).text(), last_soft_cut);
  self.with([&](Stream& stream) {
    loaded.settings = stream.settings;
    stream = std::move(loaded);
  });
}

template <typename Value>
Value& field(Stream& stream, Value Stream::* member) {
  return stream.*member;
}

template <typename Value>
Value& field(Stream& stream, Value Settings::* member) {
  return stream.settings.*member;
}

template <typename Value, typename Owner>
void bind_field(py::class_<SharedStream>& type, const char* name, Value Owner::* member) {
  type.def_property(
      name,
      [member](SharedStream& self) {
        return self.with([&](Stream& stream) { return field(stream, member); });
      },
      [member](SharedStream& self, Value value) {
        self.with([&](Stream& stream) { field(stream, member) = value; });
      });
}

}  // namespace

void bind_atoms(py::module_& module) {
  bind_atom_packets(module);
  bind_atom_features(module);
  bind_atom_ids(module);
  py::class_<SharedStream> type(module, "AtomStream");
  bind_field(type, "max_span", &Settings::max_span);
  bind_field(type, "phase_period", &Settings::phase_period);
  bind_field(type, "eager", &Settings::eager);
  bind_field(type, "position", &Stream::position);
  bind_field(type, "previous_length", &Stream::previous_length);
  bind_field(type, "packet_count", &Stream::packet_count);
  type.def(py::init<>())
      .def("encode", &encode)
      .def("encode_payload", &encode_payload)
      .def("atomize", &atomize)
      .def("atomize_many", &atomize_many)
      .def("advance", &advance)
      .def("segment", &segment_document)
      .def("save", &save)
      .def("load", &load)
      .def("reset",
           [](SharedStream& self) {
             self.with([](Stream& stream) { stream = Stream(stream.settings); });
           })
      .def("pending",
           [](SharedStream& self) {
             const auto pending = self.with([](Stream& stream) { return stream.pending(); });
             return bytes_of(pending.data(), pending.size());
           })
      .def("context",
           [](SharedStream& self) {
             return context_tensor(self.with([](Stream& stream) { return stream.context; }));
           })
      .def("set_context", [](SharedStream& self, const Context& context) {
        self.with([&](Stream& stream) { stream.context = std::make_shared<Context>(context); });
      });
}

}  // namespace atom_fast::bindings::for_atoms
