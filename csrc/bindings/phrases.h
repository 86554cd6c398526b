#pragma once

#include <pybind11/pybind11.h>

namespace atom_fast::bindings {

void bind_phrases(pybind11::module_& module);

}  // namespace atom_fast::bindings
