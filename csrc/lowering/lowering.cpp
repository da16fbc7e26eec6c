#include "lowering/lowering.h"

#include <sstream>

namespace systolic::lowering {
namespace {

thread_local Context* innermost = nullptr;

std::vector<std::pair<std::string, Lowering>>& registry() {
  static auto& all = *new std::vector<std::pair<std::string, Lowering>>;
  return all;
}

// None leaves the default.
template <class T>
void take(const Argument& argument, T& into) {
  if (std::holds_alternative<std::monostate>(argument)) return;
  const T* held = std::get_if<T>(&argument);
  if (!held) decline("an argument is of a kind that its lowering does not take");
  into = *held;
}

Number number(const Argument& argument) {
  Number value;
  take(argument, value);
  return value;
}

}  // namespace

Context::Context() : outer_(std::exchange(innermost, this)) {}
Context::~Context() { innermost = outer_; }
Context& Context::current() { return *innermost; }

void decline(const std::string& reason) { throw Error(Fault::Unsupported, reason); }

const std::vector<std::pair<std::string, Lowering>>& lowerings() { return registry(); }

namespace detail {

void unpack(const Argument& argument, Value& into) { take(argument, into); }
void unpack(const Argument& argument, Values& into) { take(argument, into); }
void unpack(const Argument& argument, Number& into) { take(argument, into); }
void unpack(const Argument& argument, int64_t& into) { into = number(argument).integer(); }
void unpack(const Argument& argument, double& into) { into = number(argument).real(); }
void unpack(const Argument& argument, bool& into) { into = number(argument).integer() != 0; }
void unpack(const Argument& argument, std::vector<double>& into) { take(argument, into); }
void unpack(const Argument& argument, std::string& into) { take(argument, into); }
void unpack(const Argument& argument, DType& into) { take(argument, into); }

void unpack(const Argument& argument, Dims& into) {
  if (const Number* single = std::get_if<Number>(&argument)) {
    into = {single->integer()};
  } else {
    take(argument, into);
  }
}

void unpack(const Argument& argument, Scalar& into) {
  if (const Value* tensor = std::get_if<Value>(&argument)) {
    require(tensor->rank() == 0, "a tensor that stands for a number must have no dimensions");
    into.as = [value = *tensor](DType dtype) {
      if (is_complex(value.dtype()) && !is_complex(dtype) && dtype != DType::Bool)
        Context::current().check(imag(value) != 0, Fault::Runtime,
                                 "A complex value cannot be converted to a real dtype.");
      return value.to(dtype);
    };
  } else {
    take(argument, into);
  }
}

bool add(const char* names, const Lowering& lowering) {
  std::istringstream list(names);
  for (std::string name; list >> name;) registry().emplace_back(name, lowering);
  return true;
}

}  // namespace detail
}  // namespace systolic::lowering
