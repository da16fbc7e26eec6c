#include "aten/control.h"

#include "hlo/control.h"
#include "hlo/movement.h"

namespace systolic::aten {
namespace {

using graph::ArrayRef;
using hlo::Value;
using hlo::Values;

template <class T>
std::vector<T> joined(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// One node whose kernel holds other functions.
class Enclosure {
 public:
  explicit Enclosure(const Tensors& operands)
      : operands_(operands), device_(operands.at(0).device().index()) {
    require(graph::Capture::current(), "Control flow on the device needs a capture.");
    for (const at::Tensor& operand : operands) inputs_.push_back(read(operand));
  }

  // A function of the operands.
  struct Inner {
    graph::Routine routine;
    hlo::Dims extras;  // Which of the node's inputs it takes after the operands: constants and random keys.
  };

  Inner capture(const TensorFunction& function) {
    auto [nodes, parameters, results, keys] = capture_function(operands_, function, device_);
    graph::Routine routine(nodes, parameters, results);
    auto first = std::ssize(inputs_);
    inputs_.insert(inputs_.end(), parameters.begin() + std::ssize(operands_), parameters.end());
    return {std::move(routine), hlo::range(first, std::ssize(inputs_))};
  }

  // With `iteration`, the random keys differ from one to the next.
  Values emit(const Inner& inner, Values operands, const Values& inputs, Values& verdicts,
              Value iteration = {}) const {
    for (int64_t extra : inner.extras) {
      bool is_key = iteration && std::ranges::count(graph::Capture::current()->key_words(), inputs_[extra]);
      operands.push_back(is_key ? (inputs[extra] + iteration + 1) * 0x5BD1E995 : inputs[extra]);
    }
    return inner.routine.emit(operands, verdicts);
  }

  // `body` gives the outputs and then the verdicts.
  Tensors record(const char* name, std::vector<runtime::Check> checks, size_t weight, const hlo::Body& body) {
    hlo::Builder builder;
    Values parameters;
    for (const ArrayRef& input : inputs_) parameters.push_back(builder.parameter(*input->type));
    auto kernel = std::make_shared<graph::Kernel>(name, hlo::pruned(builder.finish(body(parameters))),
                                                  std::move(checks));
    kernel->weight = weight;
    Tensors outputs;
    graph::Graph::of(device_).record({std::move(kernel), inputs_, nullptr}, [&](const ArrayRef& output) {
      outputs.push_back(tensor_of(output, device_));
    });
    return outputs;
  }

 private:
  Tensors operands_;
  c10::DeviceIndex device_;
  graph::Arrays inputs_;
};

Values passed(size_t count) { return Values(count, hlo::constant(0, hlo::DType::I64)); }
Value truth(Value x) { return hlo::reshape(x, {}).to(hlo::DType::Bool); }

}  // namespace

Tensors branch(const at::Tensor& condition, const TensorFunction& if_true, const TensorFunction& if_false,
               const Tensors& operands) {
  Enclosure enclosure(joined({condition}, operands));
  auto capture = [&](const TensorFunction& function) {
    return enclosure.capture([&](const Tensors& all) { return function({all.begin() + 1, all.end()}); });
  };
  Enclosure::Inner yes = capture(if_true), no = capture(if_false);
  auto checks = joined(yes.routine.checks(), no.routine.checks());
  return enclosure.record(
      "cond", checks, yes.routine.weight() + no.routine.weight(), [&](const Values& inputs) {
        auto side = [&](const Enclosure::Inner& inner, size_t checks_before) {
          return [&, checks_before] {
            Values verdicts = passed(checks_before);
            Values results = enclosure.emit(
                inner, {inputs.begin(), inputs.begin() + 1 + std::ssize(operands)}, inputs, verdicts);
            return joined(joined(results, verdicts), passed(checks.size() - verdicts.size()));
          };
        };
        return hlo::branch(truth(inputs[0]), side(yes, 0), side(no, yes.routine.checks().size()));
      });
}

Tensors loop(const TensorFunction& condition, const TensorFunction& body, const Tensors& state,
             const Tensors& operands, double trips) {
  Enclosure enclosure(joined(state, operands));
  Enclosure::Inner test = enclosure.capture(condition), step = enclosure.capture(body);
  auto checks = joined(step.routine.checks(), test.routine.checks());
  return enclosure.record(
      "while_loop", checks, test.routine.weight() + step.routine.weight(), [&](const Values& inputs) {
        auto size = std::ssize(state);
        Values fixed(inputs.begin() + size, inputs.begin() + size + std::ssize(operands));
        // The loop carries the state, the verdicts, and whether to go on. A failed check ends it.
        auto tested = [&](const Values& now, Values verdicts, Value iteration) {
          Value goes_on = truth(enclosure.emit(test, joined(now, fixed), inputs, verdicts, iteration).at(0));
          for (Value verdict : verdicts) goes_on = goes_on & (verdict == 0);
          return joined(joined(now, verdicts), {goes_on});
        };
        Values start =
            tested({inputs.begin(), inputs.begin() + size}, passed(step.routine.checks().size()), {});
        auto iterate = [&](Value iteration, const Values& all) {
          Values verdicts, next = enclosure.emit(step, joined({all.begin(), all.begin() + size}, fixed),
                                                 inputs, verdicts, iteration);
          return tested(next, verdicts, iteration);
        };
        Values end = hlo::repeat(
            hlo::highest(hlo::DType::I32), start, iterate, [](const Values& all) { return all.back(); },
            trips);
        end.pop_back();
        return end;
      });
}

}  // namespace systolic::aten
