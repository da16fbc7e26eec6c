#include "hlo/builder.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "hlo/arithmetic.h"
#include "hlo/movement.h"

namespace systolic::hlo {
namespace {

thread_local Builder* newest = nullptr;

}  // namespace

const Type& Value::type() const {
  require(function_ != nullptr, "an argument that is needed was None");
  return function_->types[id_];
}

int64_t Value::size(int64_t dim) const {
  if (dim < -rank() || dim >= rank()) fail(Fault::Index, "{} has no dimension {}", type().text(), dim);
  return dims()[dim < 0 ? dim + rank() : dim];
}

Value Value::to(DType dtype) const { return convert(*this, dtype); }

Builder::Builder(Values* captured) : outer_(std::exchange(newest, this)), captured_(captured) {}
Builder::~Builder() { newest = outer_; }
Builder& Builder::current() { return *newest; }

int Builder::id_of(Value value) {
  if (value.function_ == &function_) return value.id_;
  require(captured_ && value, "a value was used outside the function that defines it");
  auto index =
      std::ranges::find_if(*captured_, [&](Value other) { return other.is(value); }) - captured_->begin();
  if (index == std::ssize(*captured_)) captured_->push_back(value);
  return captures()[index].id_;
}

const Values& Builder::captures() {
  while (captures_.size() < captured_->size())
    captures_.push_back(parameter((*captured_)[captures_.size()].type()));
  return captures_;
}

Value Builder::parameter(Type type) {
  static const auto& operation =
      *new std::shared_ptr<const Operation>(new Operation{.kind = Kind::Parameter});
  Value value = add(operation, {}, {std::move(type)})[0];
  function_.parameters.push_back(value.id_);
  return value;
}

Value Builder::scalar_input(DType dtype) {
  auto word = [&] { return emit({.kind = Kind::Word}, {}, DType::U32, {}, function_.word_count++); };
  Value low = word();
  if (byte_size(dtype) == 4) return bitcast(low, dtype);
  return bitcast(concatenate({reshape(low, {1}), reshape(word(), {1})}, 0), dtype);
}

Values Builder::add(std::shared_ptr<const Operation> operation, const Values& operands,
                    std::vector<Type> results, int64_t number) {
  std::vector<int> ids;
  ids.reserve(operands.size());
  for (Value operand : operands) ids.push_back(id_of(operand));
  function_.instructions.push_back({std::move(operation), std::move(ids),
                                    static_cast<int>(function_.types.size()),
                                    static_cast<int>(results.size()), number, origin_});
  Values values;
  for (Type& type : results) {
    values.push_back(Value(&function_, static_cast<int>(function_.types.size())));
    function_.types.push_back(std::move(type));
  }
  return values;
}

Values Builder::copy(const Function& source, const Instruction& instruction, const Values& operands) {
  auto types = source.types.begin() + instruction.result;
  if (instruction.operation->kind == Kind::Parameter) return {parameter(*types)};
  return add(instruction.operation, operands, {types, types + instruction.result_count}, instruction.number);
}

Values Builder::call(const Function& callee, const Values& arguments) {
  require(arguments.size() == callee.parameters.size(), "a call has the wrong number of arguments");
  std::vector<int> renamed(callee.types.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Type& expected = callee.types[callee.parameters[i]];
    if (arguments[i].type() != expected) {
      fail(Fault::Runtime, "a call passes {} for {}", arguments[i].type().text(), expected.text());
    }
    renamed[callee.parameters[i]] = id_of(arguments[i]);
  }
  for (const Instruction& instruction : callee.instructions) {
    if (instruction.operation->kind == Kind::Parameter) continue;
    Instruction& copy = function_.instructions.emplace_back(instruction);
    for (int& operand : copy.operands) operand = renamed[operand];
    copy.result = static_cast<int>(function_.types.size());
    if (!copy.origin) copy.origin = origin_;
    for (int i = 0; i < instruction.result_count; ++i) {
      renamed[instruction.result + i] = copy.result + i;
      function_.types.push_back(callee.types[instruction.result + i]);
    }
  }
  Values results;
  for (int result : callee.results) results.push_back(Value(&function_, renamed[result]));
  return results;
}

Function Builder::finish(const Values& results) {
  for (Value result : results) function_.results.push_back(id_of(result));
  return std::move(function_);
}

Values emit(Operation operation, const Values& operands, std::vector<Type> results, int64_t number) {
  Digest& digest = operation.digest;
  digest.add(static_cast<uint64_t>(operation.kind)).add(operation.name).add(operation.attributes);
  digest.add(operation.dims).add(operation.is_sparse);
  for (const auto& body : operation.regions) digest.add(fingerprint(*body));
  return Builder::current().add(std::make_shared<const Operation>(std::move(operation)), operands,
                                std::move(results), number);
}

Value emit(Operation operation, const Values& operands, DType dtype, Dims dims, int64_t number) {
  return emit(std::move(operation), operands, std::vector<Type>{{dtype, std::move(dims)}}, number)[0];
}

std::shared_ptr<const Function> region(const std::vector<Type>& parameters, const Body& body) {
  Builder builder;
  Values arguments;
  for (const Type& type : parameters) arguments.push_back(builder.parameter(type));
  return std::make_shared<const Function>(pruned(builder.finish(body(arguments))));
}

Value constant(Number number, DType dtype) {
  // Narrow floats and complex numbers are converted from their carrier, which XLA folds.
  DType held = is_inexact(dtype) ? carrier(dtype) : dtype;
  return emit({.kind = Kind::Constant}, {}, held, {}, static_cast<int64_t>(carried(number, held))).to(dtype);
}

std::string array_attribute(const Dims& values) {
  return values.empty() ? "array<i64>" : "array<i64: " + listed(values) + ">";
}

}  // namespace systolic::hlo
