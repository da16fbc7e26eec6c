// Operations between the replicas of a program, one on each device of a group.
#pragma once

#include "hlo/builder.h"

namespace systolic::hlo {

enum class Reduction : uint8_t { Sum, Product, Min, Max, And, Or, Xor };

struct Collective {
  // Those that scatter take, and those that gather give, a first dimension with an entry for each replica.
  enum Kind : uint8_t { AllReduce, ReduceScatter, AllGather, AllToAll, Broadcast };

  bool scatters() const { return kind == ReduceScatter || kind == AllToAll; }
  bool gathers() const { return kind == AllGather || kind == AllToAll; }
  Type result_of(Type operand, int64_t replicas) const;

  Kind kind;
  Reduction reduction = Reduction::Sum;
  int64_t root = 0;
};

Value communicate(Value x, const Collective& collective, int64_t replicas);

// What that gives replica `own` if all hold the same `x`.
Value among_equals(Value x, const Collective& collective, int64_t replicas, int64_t own);
// The same reduction along the first dimension of one array.
Value reduce_stack(Value stack, Reduction reduction);

}  // namespace systolic::hlo
