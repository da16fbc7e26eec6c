// Loops and branches. Their bodies may use any value of the enclosing function. Everything that they touch
// gets exact sizes.
#pragma once

#include "hlo/arithmetic.h"

namespace systolic::hlo {

using Condition = std::function<Value(const Values& state)>;
using Iteration = std::function<Values(Value index, const Values& state)>;

using Alternative = std::function<Values()>;

// Only one of the two is computed. They must give values of the same types.
Values branch(Value condition, const Alternative& if_true, const Alternative& if_false);

// Replaces `state` by `body(state)`, which keeps its types, for as long as `condition` gives a true scalar.
Values loop(const Values& state, const Condition& condition, const Body& body, double trips = 0);
// Runs `body` for each int32 index below `count`, or until `condition`, if given, is false.
// `trips` is for estimates, where the count alone does not tell.
Values repeat(Operand count, const Values& state, const Iteration& body, const Condition& condition = {},
              double trips = 0);

}  // namespace systolic::hlo
