// The part of the module that deals in whole functions: traces, control flow, users' kernels and export.
#pragma once

#include <pybind11/pybind11.h>

namespace systolic::bindings {

void define_programs(pybind11::module_& module);

}  // namespace systolic::bindings
