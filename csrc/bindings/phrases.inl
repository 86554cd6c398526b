// atom_fast.merge_phrases and count_phrases. Lists are checked here: in Python that would cost
// many times the search.
#include <pybind11/numpy.h>

#include <string>

#include "bindings/gil.h"
#include "phrases/search.h"

namespace atom_fast::bindings::for_phrases {
namespace {

namespace py = pybind11;
using phrases::Id;
using phrases::Ids;
using phrases::Phrases;
using std::to_string;

// Less work than this, in ids, takes less time than winning the GIL back may.
constexpr std::size_t kLongWork = 1 << 14;

// Where a value is, such as phrases[3][0]. It is spelled out only for an error.
struct Place {
  const char* name;
  const Place* parent = nullptr;
  std::size_t index = 0;

  Place operator[](std::size_t at) const { return {name, this, at}; }
  std::string text() const { return parent ? parent->text() + "[" + to_string(index) + "]" : name; }
};

py::type_error wrong_type(const Place& place, const char* wanted, py::handle value) {
  return py::type_error(place.text() + " must be " + wanted + ", not " +
                        Py_TYPE(value.ptr())->tp_name);
}

// Arrays, tensors and their scalars as Python's own types, in which a boolean shows as one.
py::object plain(py::object value) {
  return py::hasattr(value, "tolist") ? value.attr("tolist")() : value;
}

// A list or a tuple of the items.
py::object sequence(py::object items, const Place& place, const char* wanted) {
  if (PyList_Check(items.ptr()) || PyTuple_Check(items.ptr())) return items;
  items = plain(items);
  PyObject* given = items.ptr();
  const bool is_text = PyUnicode_Check(given) || PyBytes_Check(given) || PyByteArray_Check(given);
  if (is_text || PyAnySet_Check(given) || PyDict_Check(given) ||
      !py::isinstance<py::iterable>(items)) {
    throw wrong_type(place, wanted, items);
  }
  return py::list(items);
}

// Ask again for each item: checking one may run Python code, which may shorten the list.
std::size_t length(py::handle items) { return PySequence_Fast_GET_SIZE(items.ptr()); }

py::object item_at(py::handle items, std::size_t at) {
  return py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(items.ptr(), at));
}

Id checked_id(py::object item, const Place& place) {
  item = plain(item);
  if (!PyLong_Check(item.ptr()) || PyBool_Check(item.ptr())) {
    throw wrong_type(place, "an integer", item);
  }
  int overflow;
  const long long id = PyLong_AsLongLongAndOverflow(item.ptr(), &overflow);
  if (id >= 0) return id;
  const char* beyond = overflow > 0 ? "2**63 or more" : "below -2**63";
  throw phrases::out_of_range(place.text(), overflow ? beyond : to_string(id));
}

inline Id id_at(py::handle items, std::size_t at, const Place& place) {
  PyObject* item = PySequence_Fast_GET_ITEM(items.ptr(), at);
  int overflow;
  const long long id = PyLong_CheckExact(item) ? PyLong_AsLongLongAndOverflow(item, &overflow) : -1;
  return id >= 0 ? id : checked_id(item_at(items, at), place[at]);
}

void append_ids(const py::object& source, const Place& place, std::vector<Id>& ids) {
  const py::object items = sequence(source, place, "a sequence of ids");
  for (std::size_t at = 0; at < length(items); ++at) ids.push_back(id_at(items, at, place));
}

Phrases phrases_of(const py::object& source) {
  const Place place{"phrases"};
  const py::object items = sequence(source, place, "a sequence of phrases");
  Phrases all;
  for (std::size_t at = 0; at < length(items); ++at) {
    append_ids(item_at(items, at), place[at], all.ids);
    if (all.ids.size() == all.bounds.back()) throw py::value_error(place[at].text() + " is empty");
    if (all.ids.size() > Phrases::kMostIds) {
      throw py::value_error("the phrases must have fewer than 2**31 ids in all");
    }
    all.bounds.push_back(all.ids.size());
  }
  return all;
}

// An array as it is, or a checked copy of any other sequence.
py::array array_of(const py::object& source) {
  if (py::isinstance<py::array>(source)) return py::reinterpret_borrow<py::array>(source);
  const Place place{"ids"};
  const py::object items = sequence(source, place, "a sequence of ids");
  const std::size_t count = length(items);
  py::array_t<std::int64_t> copy(count);
  std::int64_t* out = copy.mutable_data();
  for (std::size_t at = 0; at < count; ++at) {
    if (length(items) != count) throw std::runtime_error("ids changed size while it was read");
    out[at] = id_at(items, at, place);
  }
  return std::move(copy);
}

Ids view_of(const py::array& array) {
  const py::dtype type = array.dtype();
  if (array.ndim() != 1) {
    throw py::value_error("ids must have one dimension, not the shape " +
                          std::string(py::str(array.attr("shape"))));
  }
  if (type.kind() != 'i' && type.kind() != 'u') {
    throw py::type_error("ids must be integers, not " + std::string(py::str(py::handle(type))));
  }
  Ids ids;
  ids.data = static_cast<const unsigned char*>(array.data());
  ids.count = array.size();
  ids.stride = array.strides(0);
  ids.width = array.itemsize();
  ids.is_signed = type.kind() == 'i';
  ids.is_swapped = !type.attr("isnative").cast<bool>();
  return ids;
}

// Long work runs without the GIL, and takes it back now and then so that Ctrl-C is heard.
template <typename Work>
auto run(const Ids& ids, const Phrases& all, const Work& work) {
  if (ids.count + all.ids.size() < kLongWork) return work([] {});
  using Clock = std::chrono::steady_clock;
  const WithoutGil unlocked;
  return work([last = Clock::now()]() mutable {
    if (Clock::now() - last < std::chrono::milliseconds(100)) return;
    with_gil([] {
      if (PyErr_CheckSignals()) throw py::error_already_set();
    });
    last = Clock::now();
  });
}

py::array merge_phrases(const py::object& source, const py::object& listed,
                        const py::object& replacements) {
  const Phrases all = phrases_of(listed);
  std::vector<Id> new_ids;
  append_ids(replacements, {"new_ids"}, new_ids);
  if (new_ids.size() != all.size()) {
    throw py::value_error("each phrase needs one new id, but phrases has " + to_string(all.size()) +
                          " and new_ids has " + to_string(new_ids.size()));
  }
  const py::array array = array_of(source);
  const Ids ids = view_of(array);
  const Id highest = UINT64_MAX >> (64 - 8 * ids.width + ids.is_signed);
  const bool widen =
      std::any_of(new_ids.begin(), new_ids.end(), [&](Id id) { return id > highest; });
  const py::dtype type(widen ? "i8" : (ids.is_signed ? "i" : "u") + to_string(ids.width));
  py::array merged(type, py::array::ShapeContainer{ids.count});
  void* out = merged.mutable_data();
  const std::size_t written = run(ids, all, [&](const phrases::Poll& poll) {
    return phrases::merge(ids, all, new_ids, out, widen, poll);
  });
  merged.resize({written}, /*refcheck=*/false);
  return merged;
}

py::array count_phrases(const py::object& source, const py::object& listed) {
  const Phrases all = phrases_of(listed);
  const py::array array = array_of(source);
  const Ids ids = view_of(array);
  const std::vector<std::int64_t> counts =
      run(ids, all, [&](const phrases::Poll& poll) { return phrases::count(ids, all, poll); });
  return py::array_t<std::int64_t>(counts.size(), counts.data());
}

}  // namespace

void bind_phrases(py::module_& module) {
  module.def("merge_phrases", &merge_phrases);
  module.def("count_phrases", &count_phrases);
}

}  // namespace atom_fast::bindings::for_phrases
