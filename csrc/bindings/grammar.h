#pragma once

#include <pybind11/pybind11.h>

namespace atom_fast::bindings {

void bind_grammar(pybind11::module_& module);

}  // namespace atom_fast::bindings
