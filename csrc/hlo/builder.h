// Builds a Function. The newest Builder on a thread receives what the functions of hlo/arithmetic.h,
// hlo/movement.h and hlo/structured.h emit. They infer each type as they go, so a mistake throws at the line
// that made it.
#pragma once

#include <functional>
#include <span>

#include "hlo/function.h"

namespace systolic::hlo {

// An array in the function being built. A default-constructed one stands for an absent argument.
class Value {
 public:
  Value() = default;
  explicit operator bool() const { return function_ != nullptr; }
  bool is(Value other) const { return function_ == other.function_ && id_ == other.id_; }

  const Type& type() const;
  DType dtype() const { return type().dtype; }
  const Dims& dims() const { return type().dims; }
  int64_t rank() const { return type().rank(); }
  int64_t numel() const { return product(dims()); }
  int64_t size(int64_t dim) const;  // Negative dimensions count from the end.
  Value to(DType dtype) const;

 private:
  friend class Builder;
  Value(const Function* function, int id) : function_(function), id_(id) {}

  const Function* function_ = nullptr;
  int id_ = 0;
};

using Values = std::vector<Value>;

class Builder {
 public:
  // With `captured`, a value of an enclosing function may be used. It joins that list, and becomes a
  // parameter.
  explicit Builder(Values* captured = nullptr);
  Builder(const Builder&) = delete;
  ~Builder();
  static Builder& current();

  Value parameter(Type type);
  // A scalar of a carrier type, read from the next of the function's words.
  Value scalar_input(DType dtype);
  void reserve_words(int64_t count) { function_.word_count += count; }

  Values add(std::shared_ptr<const Operation> operation, const Values& operands, std::vector<Type> results,
             int64_t number = 0);
  // Copies in one instruction of `source`, with other operands.
  Values copy(const Function& source, const Instruction& instruction, const Values& operands);
  // Copies in the body of `callee`, and returns its results.
  Values call(const Function& callee, const Values& arguments);
  // Marks the instructions added from now on.
  void set_origin(std::shared_ptr<const std::string> origin) { origin_ = std::move(origin); }

  // The parameters that stand for the captured values, in their order.
  const Values& captures();
  // `value`, or the parameter that stands for it.
  Value own(Value value) { return Value(&function_, id_of(value)); }

  Function finish(const Values& results);

 private:
  int id_of(Value value);

  Function function_;
  std::shared_ptr<const std::string> origin_;
  Builder* outer_;
  Values* captured_;
  Values captures_;
};

Values emit(Operation operation, const Values& operands, std::vector<Type> results, int64_t number = 0);
Value emit(Operation operation, const Values& operands, DType dtype, Dims dims, int64_t number = 0);

using Body = std::function<Values(const Values&)>;
std::shared_ptr<const Function> region(const std::vector<Type>& parameters, const Body& body);

Value constant(Number number, DType dtype);

// Appends a scalar's bits in the order that Builder::scalar_input reads them.
inline void append_words(std::vector<uint32_t>& words, uint64_t bits, DType dtype) {
  words.push_back(static_cast<uint32_t>(bits));
  if (dtype == DType::I64 || dtype == DType::F64) words.push_back(static_cast<uint32_t>(bits >> 32));
}

// "array<i64: 1, 2>"
std::string array_attribute(const Dims& values);

}  // namespace systolic::hlo
