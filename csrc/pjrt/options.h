// XLA's compile options.
#pragma once

#include <string>
#include <string_view>

#include "hlo/type.h"

namespace systolic::pjrt {

// A serialized CompileOptionsProto for the named PJRT platform. The program runs on the devices with the IDs
// in `replicas`, or, if there are none, on any one device.
std::string compile_options(std::string_view platform, const hlo::Dims& replicas = {});

}  // namespace systolic::pjrt
