// What the planner and the debugging tools need.
#pragma once

#include "bindings/define.h"

namespace systolic::bindings {

void define_planning(pybind11::module_& module);

}  // namespace systolic::bindings
