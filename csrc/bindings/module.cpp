#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>

#include "bindings/atoms.h"
#include "bindings/grammar.h"
#include "bindings/nats.h"
#include "bindings/phrases.h"
#include "bindings/sampling.h"
#include "simd/isa.h"

namespace atom_fast::bindings {
namespace {

void bind_isa(pybind11::module_& module) {
  module.def("available_isas", [] {
    std::vector<std::string> names;
    for (simd::Isa isa : simd::available_isas()) names.push_back(simd::isa_name(isa));
    return names;
  });
  module.def("active_isa", [] { return simd::isa_name(simd::active_isa()); });
  module.def("set_isa", &simd::set_isa);
  const char* forced = std::getenv("ATOM_FAST_ISA");
  if (forced && *forced) simd::set_isa(forced);
}

}  // namespace
}  // namespace atom_fast::bindings

PYBIND11_MODULE(_native, module) {
  using namespace atom_fast::bindings;
  bind_isa(module);
  bind_sampling(module);
  bind_nats(module);
  bind_atoms(module);
  bind_grammar(module);
  bind_phrases(module);
}
