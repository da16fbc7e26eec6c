#include "graph/routine.h"

#include <unordered_map>
#include <unordered_set>

#include "graph/exchange.h"
#include "graph/schedule.h"

namespace systolic::graph {

Routine::Routine(std::span<const Node> nodes, Arrays& parameters, std::span<const ArrayRef> results) {
  std::unordered_set<ArrayRef> known(parameters.begin(), parameters.end());
  auto meet = [&](const ArrayRef& array) {
    if (known.insert(array).second)
      (std::holds_alternative<Array::Scalar>(array->state) ? scalars_ : parameters).push_back(array);
  };
  for (const Node& node : nodes) {
    for (const ArrayRef& input : node.inputs()) meet(input);
    known.insert(node.outputs().begin(), node.outputs().end());
  }
  for (const ArrayRef& result : results) meet(result);

  std::unordered_map<ArrayRef, int> slots;
  auto number = [&](std::span<const ArrayRef> arrays) {
    for (const ArrayRef& array : arrays) slots.emplace(array, slots.size());
  };
  number(parameters);
  number(scalars_);
  for (const Node& node : nodes) {
    Step& step = steps_.emplace_back(Node{node.kernel, {}, node.site});
    for (const ArrayRef& input : node.inputs()) step.inputs.push_back(slots.at(input));
    number(node.outputs());
  }
  for (const ArrayRef& result : results) results_.push_back(slots.at(result));
}

std::vector<Node> Routine::instantiate(std::span<const ArrayRef> arguments, Arrays& results) const {
  Arrays slots(arguments.begin(), arguments.end());
  for (const ArrayRef& each : scalars_)
    slots.push_back(scalar(std::get<Array::Scalar>(each->state).bits, each->type->dtype));
  size_t next = slots.size();
  for (const Step& step : steps_) slots.resize(slots.size() + step.node.kernel->output_count());
  results.resize(results_.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i]) slots[results_[i]] = results[i];
  }

  std::vector<Node> nodes;
  for (const Step& step : steps_) {
    Node& node = nodes.emplace_back(step.node);
    for (int input : step.inputs) node.arrays.push_back(slots[input]);
    for (size_t i = 0; i < node.kernel->output_count(); ++i, ++next) {
      if (!slots[next]) slots[next] = new_output(node.kernel, i);
      node.arrays.push_back(slots[next]);
    }
  }
  for (size_t i = 0; i < results.size(); ++i) results[i] = slots[results_[i]];
  return nodes;
}

hlo::Values Routine::emit(const hlo::Values& arguments, hlo::Values& verdicts) const {
  hlo::Builder& builder = hlo::Builder::current();
  hlo::Values slots;
  for (hlo::Value argument : arguments) slots.push_back(builder.own(argument));
  for (const ArrayRef& each : scalars_) {
    auto bits = static_cast<int64_t>(std::get<Array::Scalar>(each->state).bits);
    slots.push_back(hlo::emit({.kind = hlo::Kind::Constant}, {}, each->type->dtype, {}, bits));
  }
  auto picked = [&](const std::vector<int>& numbers) {
    hlo::Values values;
    for (int number : numbers) values.push_back(slots[number]);
    return values;
  };
  for (const auto& [node, inputs] : steps_) {
    builder.set_origin(node.origin());
    hlo::Values outputs = builder.call(node.kernel->function, picked(inputs));
    auto end = outputs.begin() + static_cast<int64_t>(node.kernel->output_count());
    slots.insert(slots.end(), outputs.begin(), end);
    verdicts.insert(verdicts.end(), end, outputs.end());
  }
  builder.set_origin(nullptr);
  return picked(results_);
}

hlo::Function Routine::function(std::span<const ArrayRef> parameters) const {
  hlo::Builder builder;
  hlo::Values arguments, verdicts;
  for (const ArrayRef& parameter : parameters) arguments.push_back(builder.parameter(*parameter->type));
  hlo::Values values = emit(arguments, verdicts);
  values.insert(values.end(), verdicts.begin(), verdicts.end());
  return hlo::pruned(builder.finish(values));
}

std::vector<runtime::Check> Routine::checks() const {
  std::vector<runtime::Check> all;
  for (const Step& step : steps_) step.node.append_checks(all);
  return all;
}

size_t Routine::weight() const {
  size_t total = 0;
  for (const Step& step : steps_) total += step.node.kernel->weight;
  return total;
}

namespace {

// As program_ends, but a program has the collectives of one group at most, and one that cannot be in a
// program stands alone.
std::vector<size_t> kernel_ends(std::span<const Node> nodes) {
  std::vector<size_t> ends;
  size_t at = 0;
  auto end_here = [&] {
    if (at > (ends.empty() ? 0 : ends.back())) ends.push_back(at);
  };
  for (size_t end : program_ends(nodes)) {
    for (uint64_t group = 0; at < end;) {
      const Exchange* exchange = nodes[at].kernel->exchange.get();
      bool stands_alone = exchange && !exchange->program_group();
      if (stands_alone || (exchange && group && exchange->program_group() != group)) end_here();
      if (exchange) group = exchange->program_group();
      ++at;
      if (stands_alone) end_here();
    }
    end_here();
  }
  return ends;
}

}  // namespace

std::vector<Node> fused(std::vector<Node> nodes, std::span<const ArrayRef> results) {
  drop_dead(nodes);
  std::vector<size_t> ends = kernel_ends(nodes);
  std::unordered_set<ArrayRef> needed(results.begin(), results.end());
  std::vector<Node> wholes(ends.size());
  for (size_t i = ends.size(); i-- > 0;) {
    std::span<const Node> parts = std::span(nodes).first(ends[i]).subspan(i ? ends[i - 1] : 0);
    if (parts.size() == 1 && parts[0].kernel->exchange) {
      needed.insert(parts[0].inputs().begin(), parts[0].inputs().end());
      wholes[i] = parts[0];
      continue;
    }
    Arrays inputs, outputs;
    for (const Node& part : parts) {
      for (const ArrayRef& output : part.outputs()) {
        if (needed.contains(output)) outputs.push_back(output);
      }
    }
    auto routine = std::make_shared<const Routine>(parts, inputs, outputs);
    needed.insert(inputs.begin(), inputs.end());

    auto kernel = std::make_shared<Kernel>("a compiled graph", routine->function(inputs), routine->checks());
    kernel->weight = routine->weight();
    kernel->parts = std::move(routine);
    for (const Node& part : parts) {
      if (!kernel->exchange) kernel->exchange = part.kernel->exchange;
    }
    inputs.insert(inputs.end(), outputs.begin(), outputs.end());
    wholes[i] = {std::move(kernel), std::move(inputs), nullptr};
  }
  return wholes;
}

}  // namespace systolic::graph
