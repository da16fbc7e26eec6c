// The part of the module that torch.distributed needs.
#pragma once

#include <pybind11/pybind11.h>

namespace systolic::bindings {

void define_distributed(pybind11::module_& module);

}  // namespace systolic::bindings
