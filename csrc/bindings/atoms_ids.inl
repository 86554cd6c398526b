// The id stream behind atom_fast.AtomTokenizer and the corpus builder.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>

#include "atoms/ids.h"
#include "atoms/utf8.h"
#include "bindings/atoms.h"
#include "bindings/borrowed.h"
#include "bindings/gil.h"

namespace atom_fast::bindings::for_atoms {
namespace {

namespace py = pybind11;
using namespace atoms;
using std::to_string;

template <typename Item>
using Array = py::array_t<Item, py::array::c_style>;

// No memory is this large, and room() cannot overflow below it.
constexpr std::size_t kMostBytes = std::size_t{1} << 60;

template <typename Item>
void check_vector(const Array<Item>& array, const std::string& name) {
  if (array.ndim() != 1) throw py::value_error(name + " must have one dimension");
  const void* data = static_cast<const py::array&>(array).data();
  if (array.size() && reinterpret_cast<std::uintptr_t>(data) % alignof(Item)) {
    throw py::value_error(name + " must be aligned");
  }
}

// A checked copy of the ranges, which other threads cannot change once the GIL is let go.
struct Ranges {
  std::vector<Text> texts;
  std::size_t bytes = 0;

  Ranges(Text data, const Array<std::int64_t>& starts, const Array<std::int64_t>& ends) {
    check_vector(starts, "starts");
    check_vector(ends, "ends");
    const std::size_t count = starts.size();
    if (starts.size() != ends.size()) {
      throw py::value_error(to_string(count) + " starts, but " + to_string(ends.size()) + " ends");
    }
    texts.reserve(count);
    for (std::size_t index = 0; index < count; ++index) {
      const std::int64_t start = starts.data()[index], end = ends.data()[index];
      if (start < 0 || end < start || static_cast<std::size_t>(end) > data.size) {
        throw py::value_error("range " + to_string(index) + ", " + to_string(start) + " to " +
                              to_string(end) + ", is not within " + to_string(data.size) +
                              " bytes");
      }
      texts.push_back({data.bytes + start, static_cast<std::size_t>(end - start)});
      bytes = std::min(bytes + texts.back().size, kMostBytes);
    }
  }
};

Settings settings_of(std::int64_t max_span, bool eager) {
  if (max_span < 1) throw py::value_error("max_span must be at least 1");
  Settings settings;
  settings.max_span = max_span;
  settings.eager = eager;
  return settings;
}

Ids encode_buffer(const Settings& settings, py::handle data) {
  const Borrowed input(data);
  std::optional<WithoutGil> unlocked;
  if (input.size() >= kLongInput) unlocked.emplace();
  return IdStream::encode(settings, input.text());
}

// Reads the characters where they lie. str.encode() would take longer than all the rest, and
// PyUnicode_AsUTF8 would also leave its copy attached to the caller's string.
Ids encode_str(const Settings& settings, py::handle text) {
  const Py_ssize_t length = PyUnicode_GetLength(text.ptr());
  if (length < 0) throw py::error_already_set();
  const std::size_t count = length;
  const void* data = PyUnicode_DATA(text.ptr());
  const int width = PyUnicode_KIND(text.ptr());
  const bool is_ascii = PyUnicode_IS_ASCII(text.ptr());
  try {
    std::optional<WithoutGil> unlocked;
    if (count >= kLongInput) unlocked.emplace();
    if (is_ascii) return IdStream::encode(settings, {static_cast<const Py_UCS1*>(data), count});
    const auto encode = [&](auto* points) {
      return IdStream::encode_points(settings, points, count);
    };
    if (width == 1) return encode(static_cast<const Py_UCS1*>(data));
    if (width == 2) return encode(static_cast<const Py_UCS2*>(data));
    return encode(static_cast<const Py_UCS4*>(data));
  } catch (const SurrogateError&) {
    Py_XDECREF(PyUnicode_AsUTF8String(text.ptr()));  // Fails with Python's own error.
    throw py::error_already_set();
  }
}

Array<Id> encode_ids(py::handle data, std::int64_t max_span, bool eager) {
  const auto encode = PyUnicode_Check(data.ptr()) ? encode_str : encode_buffer;
  auto ids = std::make_unique<Ids>(encode(settings_of(max_span, eager), data));
  const py::capsule owner(ids.get(), [](void* owned) { delete static_cast<Ids*>(owned); });
  const Ids* owned = ids.release();
  return Array<Id>(owned->count, owned->values.data(), owner);
}

class CheckedIdStream {
 public:
  CheckedIdStream(std::int64_t max_span, bool eager) : stream_(settings_of(max_span, eager)) {}

  std::size_t write(py::handle data, const Array<std::int64_t>& starts,
                    const Array<std::int64_t>& ends, Array<Id> out, bool finish) {
    const Borrowed input(data);
    const Ranges ranges(input.text(), starts, ends);
    check_vector(out, "out");
    Id* ids = out.mutable_data();
    const std::size_t needed = room(ranges.bytes, ranges.texts.size());
    if (static_cast<std::size_t>(out.size()) < needed) {
      throw py::value_error("out holds " + to_string(out.size()) + " ids, but needs room for " +
                            to_string(needed));
    }
    std::size_t written = 0;
    run(ranges, finish, [&] { written = stream_.write(ranges.texts, finish, ids); });
    return written;
  }

  Array<std::int64_t> count(py::handle data, const Array<std::int64_t>& starts,
                            const Array<std::int64_t>& ends, bool finish) {
    const Borrowed input(data);
    const Ranges ranges(input.text(), starts, ends);
    Array<std::int64_t> result(ranges.texts.size());
    std::int64_t* counts = result.mutable_data();
    run(ranges, finish, [&] { stream_.count(ranges.texts, finish, counts); });
    return result;
  }

  std::size_t room(std::size_t text_bytes, std::size_t documents) const {
    if (std::max(text_bytes, documents) >= kMostBytes) {
      throw py::value_error("text_bytes and documents must be below 2**60");
    }
    return idle().room(text_bytes, documents);
  }

  const IdStream& idle() const {
    if (is_busy_) {
      throw std::runtime_error("this IdStream is in use by another thread, or ran out of memory");
    }
    return stream_;
  }

 private:
  // Work that throws has stopped halfway, and leaves the stream busy for good.
  template <typename Work>
  void run(const Ranges& ranges, bool finish, const Work& work) {
    if (idle().is_open() && finish && ranges.texts.empty()) {
      throw py::value_error("finishing the open document takes a range, which may be empty");
    }
    is_busy_ = true;
    {
      std::optional<WithoutGil> unlocked;
      if (stream_.pending() + ranges.bytes + ranges.texts.size() >= kLongInput) unlocked.emplace();
      work();
    }
    is_busy_ = false;
  }

  IdStream stream_;
  bool is_busy_ = false;  // Guarded by the GIL.
};

}  // namespace

void bind_atom_ids(py::module_& module) {
  using namespace py::literals;
  using Self = CheckedIdStream;
  module.def("encode_ids", &encode_ids);
  py::class_<Self>(module, "IdStream")
      .def(py::init<std::int64_t, bool>(), "max_span"_a, "eager"_a)
      .def("write", &Self::write, "data"_a, "starts"_a, "ends"_a, "out"_a.noconvert(), "finish"_a)
      .def("count", &Self::count, "data"_a, "starts"_a, "ends"_a, "finish"_a)
      .def("room", &Self::room, "text_bytes"_a, "documents"_a)
      .def_property_readonly("pending", [](const Self& self) { return self.idle().pending(); })
      .def_property_readonly("markers", [](const Self& self) { return self.idle().markers(); });
}

}  // namespace atom_fast::bindings::for_atoms
