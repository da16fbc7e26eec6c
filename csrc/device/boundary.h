// Where Systolic's errors and warnings become PyTorch's, and so Python's.
#pragma once

#include <type_traits>

#include "base/error.h"

namespace systolic::device {

[[noreturn]] void rethrow_for_pytorch(const Error& error);
void emit_warnings();

// Wrap whatever PyTorch or Python calls in this.
template <class Body>
decltype(auto) at_boundary(Body&& body) {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      emit_warnings();
    } else {
      decltype(auto) result = body();
      emit_warnings();
      return result;
    }
  } catch (const Error& error) {
    rethrow_for_pytorch(error);
  }
}

// A function as one that is wrapped in at_boundary.
template <auto function>
struct Bounded;

template <class Result, class... Parameters, Result (*function)(Parameters...)>
struct Bounded<function> {
  static Result call(Parameters... arguments) {
    return at_boundary([&]() -> Result { return function(std::forward<Parameters>(arguments)...); });
  }
};

}  // namespace systolic::device
