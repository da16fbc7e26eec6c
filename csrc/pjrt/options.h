// XLA's compile options.
#pragma once

#include <string>
#include <string_view>

namespace systolic::pjrt {

// A serialized CompileOptionsProto for a program that runs on any one device of the named PJRT platform.
std::string compile_options(std::string_view platform);

}  // namespace systolic::pjrt
