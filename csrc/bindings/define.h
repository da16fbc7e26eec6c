// Adds a function to the module, with its errors and warnings as PyTorch's.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "device/boundary.h"

namespace systolic::bindings {

template <auto function>
void define(auto& scope, const char* name) {
  scope.def(name, torch::wrap_pybind_function(device::Bounded<function>::call));
}

}  // namespace systolic::bindings
