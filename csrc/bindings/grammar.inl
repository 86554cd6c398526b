// The EBNF engine behind atom_fast.Grammar.
#include <pybind11/stl.h>

#include "bindings/gil.h"
#include "grammar/walk.h"

namespace atom_fast::bindings::for_grammar {
namespace {

namespace py = pybind11;
using namespace grammar;

// Calls `take` with each record of `width` ints in a buffer.
template <typename Take>
void for_each_record(const py::buffer& buffer, py::ssize_t width, Take take) {
  const py::buffer_info info = buffer.request();
  if (info.format != "i" || info.ndim != 1 || info.strides[0] != 4 || info.size % width) {
    throw py::value_error("expected an array of records of ints");
  }
  for (py::ssize_t at = 0; at < info.size; at += width) take(static_cast<int*>(info.ptr) + at);
}

std::shared_ptr<Network> make_network(int states, int start, const py::buffer& edges,
                                      const py::buffer& jumps, const py::buffer& calls,
                                      const py::buffer& token_edges) {
  const auto state = [states](int value) {
    if (value < 0 || value >= states) throw py::value_error("no such state");
    return value;
  };
  Blueprint blueprint{static_cast<std::size_t>(states), state(start), {}, {}, {}, {}};
  for_each_record(edges, 4, [&](const int* edge) {
    const std::uint8_t first = edge[1], last = edge[2];
    if (first > last) throw py::value_error("an edge is reversed");
    blueprint.edges.push_back({state(edge[0]), {first, last, state(edge[3])}});
  });
  for_each_record(jumps, 2, [&](const int* jump) {
    blueprint.jumps.push_back({state(jump[0]), state(jump[1])});
  });
  for_each_record(calls, 3, [&](const int* call) {
    blueprint.calls.push_back({state(call[0]), {state(call[1]), state(call[2])}});
  });
  for_each_record(token_edges, 4, [&](const int* edge) {
    const std::uint32_t token = edge[1];
    blueprint.token_edges.push_back({state(edge[0]), {token, edge[2] != 0, state(edge[3])}});
  });
  const WithoutGil unlocked;
  return std::make_shared<Network>(std::move(blueprint));
}

void raise_limit_as_grammar_error(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const LimitError& error) {
    py::set_error(py::module_::import("atom_fast._base.errors").attr("GrammarError"), error.what());
  }
}

}  // namespace

void bind_grammar(py::module_& module) {
  py::register_local_exception_translator(raise_limit_as_grammar_error);
  py::class_<Network, std::shared_ptr<Network>>(module, "Network")
      .def(py::init(&make_network))
      .def_readonly("is_empty", &Network::is_empty);
  py::class_<TokenTable, std::shared_ptr<TokenTable>>(module, "TokenTable")
      .def(py::init([](decltype(TokenTable::texts) texts, std::vector<std::uint32_t> eos_ids,
                       const std::vector<std::uint32_t>& named_ids) {
        const WithoutGil unlocked;
        return std::make_shared<TokenTable>(std::move(texts), std::move(eos_ids), named_ids);
      }));

  // A walk may wait for another thread's sweep, so none of these holds the GIL.
  const py::call_guard<WithoutGil> unlocked;
  py::class_<Walk>(module, "GrammarWalk")
      .def(py::init<std::shared_ptr<Network>, std::shared_ptr<TokenTable>,
                    std::shared_ptr<TokenTable>, std::size_t>())
      .def(
          "fill",
          [](Walk& walk, std::uintptr_t address) {
            return walk.fill(reinterpret_cast<std::uint32_t*>(address));
          },
          unlocked)
      .def("accept", &Walk::accept, unlocked)
      .def("rollback", &Walk::rollback, unlocked)
      .def("fork", &Walk::fork, unlocked)
      .def("is_sentence", &Walk::is_sentence, unlocked)
      .def("cache_bytes", &Walk::cache_bytes, unlocked)
      .def(
          "next_token_forms",
          [](Walk& walk) {
            std::vector<std::pair<std::uint32_t, bool>> forms;
            for (const TokenEdge& edge : walk.next_token_edges()) {
              forms.emplace_back(edge.token, edge.is_negated);
            }
            return forms;
          },
          unlocked)
      .def("forced_bytes",
           [](Walk& walk, std::size_t most) {
             const std::string bytes = (WithoutGil(), walk.forced_bytes(most));
             return py::bytes(bytes);
           })
      .def("next_bytes", [](Walk& walk) {
        const std::string bytes = (WithoutGil(), walk.next_bytes());
        return py::bytes(bytes);
      });
}

}  // namespace atom_fast::bindings::for_grammar
