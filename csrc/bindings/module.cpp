// The one translation unit that knows Python. Each further one would compile pybind11 again, which
// takes longer than its own code. A namespace for each feature keeps their names apart.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>

#include "bindings/atoms.inl"
#include "bindings/atoms_features.inl"
#include "bindings/atoms_ids.inl"
#include "bindings/atoms_packets.inl"
#include "bindings/atoms_queue.inl"
#include "bindings/grammar.inl"
#include "bindings/histories.inl"
#include "bindings/nats.inl"
#include "bindings/phrases.inl"
#include "bindings/sampling.inl"
#include "simd/isa.h"

// They build on the sampler's.
#include "bindings/head.inl"
#include "bindings/invariance.inl"
#include "bindings/packets.inl"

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
  for_histories::bind_histories(module);
  for_sampling::bind_sampling(module);
  for_head::bind_head(module);
  for_invariance::bind_invariance(module);
  for_packets::bind_packets(module);
  for_nats::bind_nats(module);
  for_atoms::bind_atoms(module);
  for_atoms::bind_atom_queue(module);
  for_grammar::bind_grammar(module);
  for_phrases::bind_phrases(module);
}
