#include "hlo/control.h"

#include "base/error.h"

namespace systolic::hlo {
namespace {

// Takes the state and then the captured values. The body also returns the latter, unchanged.
std::shared_ptr<const Function> loop_region(const Values& state, Values& captured, const Body& body,
                                            bool is_body) {
  Builder builder(&captured);
  Values now;
  for (Value value : state) now.push_back(builder.parameter(value.type()));
  Values results = body(now);
  for (size_t i = 0; is_body && i < state.size(); ++i) {
    require(results.at(i).type() == state[i].type(), "a loop turns {} into {}", state[i].type().text(),
            results[i].type().text());
  }
  for (Value& result : results) result = builder.own(result);
  const Values& captures = builder.captures();
  if (is_body) results.insert(results.end(), captures.begin(), captures.end());
  return std::make_shared<const Function>(pruned(builder.finish(results)));
}

}  // namespace

Values branch(Value condition, const Alternative& if_true, const Alternative& if_false) {
  Values captured;
  Operation operation{.kind = Kind::Branch, .name = "if"};
  std::vector<Type> types[2];
  for (int side : {0, 1}) {
    Builder builder(&captured);
    Values results = side == 0 ? if_true() : if_false();
    for (Value result : results) types[side].push_back(result.type());
    operation.regions.push_back(std::make_shared<const Function>(pruned(builder.finish(results))));
  }
  require(types[0] == types[1], "two branches give results of different types");
  captured.insert(captured.begin(), condition);
  return emit(std::move(operation), captured, std::move(types[0]));
}

Values loop(const Values& state, const Condition& condition, const Body& body, double trips) {
  Values captured;
  Body test = [&](const Values& now) { return Values{condition(now)}; };
  loop_region(state, captured, test, false);  // Only to learn what it captures.
  auto iteration = loop_region(state, captured, body, true);
  Operation operation{
      .name = "while", .regions = {loop_region(state, captured, test, false), iteration}, .trips = trips};

  Values operands = state;
  operands.insert(operands.end(), captured.begin(), captured.end());
  std::vector<Type> types;
  for (Value operand : operands) types.push_back(operand.type());
  Values results = emit(std::move(operation), operands, std::move(types));
  results.resize(state.size());
  return results;
}

Values repeat(Operand count, const Values& state, const Iteration& body, const Condition& condition,
              double trips) {
  if (!count.value() && !count.is_nonzero_number()) return state;
  if (count.number() && !condition) trips = count.number()->real();
  auto rest = [](const Values& all) { return Values(all.begin(), all.end() - 1); };
  Values counted = state;
  counted.push_back(constant(0, DType::I32));
  return rest(loop(
      counted,
      [&](const Values& all) {
        return condition ? (all.back() < count) & condition(rest(all)) : all.back() < count;
      },
      [&](const Values& all) {
        Values next = body(all.back(), rest(all));
        next.push_back(all.back() + 1);
        return next;
      },
      trips));
}

}  // namespace systolic::hlo
