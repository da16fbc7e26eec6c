// The one exception type that crosses the layers. device/boundary.h turns it into PyTorch's.
#pragma once

#include <fmt/base.h>

#include <stdexcept>
#include <string>

namespace systolic {

std::string vformat(fmt::string_view pattern, fmt::format_args arguments);

template <class... Args>
std::string format(fmt::format_string<Args...> pattern, const Args&... arguments) {
  return systolic::vformat(pattern.str, fmt::make_format_args(arguments...));
}

enum class Fault {
  Runtime,
  Value,
  Index,
  Unsupported,  // Valid in PyTorch, but with no form on the device.
  OutOfMemory,
  LinAlg,
  Distributed,  // Another rank failed, is late, or disagrees.
};

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

template <class... Args>
[[noreturn]] void fail(Fault fault, fmt::format_string<Args...> pattern, const Args&... arguments) {
  throw Error(fault, systolic::vformat(pattern.str, fmt::make_format_args(arguments...)));
}

template <class... Args>
void require(bool holds, fmt::format_string<Args...> pattern, const Args&... arguments) {
  if (!holds) [[unlikely]] {
    throw Error(Fault::Runtime, systolic::vformat(pattern.str, fmt::make_format_args(arguments...)));
  }
}

}  // namespace systolic
