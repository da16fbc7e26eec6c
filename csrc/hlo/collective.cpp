#include "hlo/collective.h"

#include "base/error.h"
#include "hlo/arithmetic.h"
#include "hlo/movement.h"

namespace systolic::hlo {
namespace {

Body combining(Reduction reduction) {
  return [reduction](const Values& pair) -> Values {
    Value a = pair[0], b = pair[1];
    switch (reduction) {
      case Reduction::Sum: return {a + b};
      case Reduction::Product: return {a * b};
      case Reduction::Min: return {minimum(a, b)};
      case Reduction::Max: return {maximum(a, b)};
      case Reduction::And: return {a & b};
      case Reduction::Or: return {a | b};
      default: return {a ^ b};
    }
  };
}

// With collective_permute, each round doubles the replicas that have the value. A TPU has no
// collective_broadcast, and a sum would not keep every bit.
Value spread(Value x, int64_t root, int64_t replicas) {
  Value distance = (emit({.name = "replica_id"}, {}, DType::U32, {}) + (replicas - root)) % replicas;
  for (int64_t reached = 1; reached < replicas; reached *= 2) {
    int64_t count = std::min(reached, replicas - reached);
    std::string pairs;
    for (int64_t i = root; i < root + count; ++i)
      pairs += format("{}[{}, {}]", i > root ? ", " : "", i % replicas, (i + reached) % replicas);
    std::string attributes = format("source_target_pairs = dense<[{}]> : tensor<{}x2xi64>", pairs, count);
    x = select(distance < reached, x,
               emit({.name = "collective_permute", .attributes = attributes}, {x}, x.dtype(), x.dims()));
  }
  return x;
}

}  // namespace

Type Collective::result_of(Type operand, int64_t replicas) const {
  if (scatters()) operand.dims = without(operand.dims, {0});
  if (gathers()) operand.dims = joined({replicas}, operand.dims);
  return operand;
}

Value communicate(Value x, const Collective& collective, int64_t replicas) {
  require(!collective.scatters() || x.size(0) == replicas, "{} cannot be scattered to {} replicas",
          x.type().text(), replicas);
  Dims dims = collective.result_of(x.type(), replicas).dims;
  if (x.numel() == 0) return full(dims, 0, x.dtype());
  Operation operation{.attributes = format("replica_groups = dense<[[{}]]> : tensor<1x{}xi64>",
                                           listed(range(0, replicas)), replicas)};
  auto reduces = [&] {
    operation.regions = {region({{x.dtype(), {}}, {x.dtype(), {}}}, combining(collective.reduction))};
  };
  switch (collective.kind) {
    case Collective::AllReduce:
      operation.name = "all_reduce";
      reduces();
      return emit(operation, {x}, x.dtype(), dims);
    case Collective::ReduceScatter:
      operation.name = "reduce_scatter";
      operation.attributes += ", scatter_dimension = 0 : i64";
      reduces();
      return reshape(emit(operation, {x}, x.dtype(), joined({1}, dims)), dims);
    case Collective::AllGather:
      operation.name = "all_gather";
      operation.attributes += ", all_gather_dim = 0 : i64";
      return emit(operation, {unsqueeze(x, 0)}, x.dtype(), dims);
    case Collective::AllToAll:
      operation.name = "all_to_all";
      operation.attributes +=
          format(", split_dimension = 0 : i64, concat_dimension = 0 : i64, split_count = {} : i64", replicas);
      return emit(operation, {x}, x.dtype(), dims);
    default: return spread(x, collective.root, replicas);
  }
}

Value among_equals(Value x, const Collective& collective, int64_t replicas, int64_t own) {
  if (collective.kind == Collective::Broadcast) return x;
  if (collective.scatters()) x = reshape(slice(x, 0, own, 1), without(x.dims(), {0}));
  Value stack = broadcast(x, joined({replicas}, x.dims()));
  return collective.gathers() ? stack : reduce_stack(stack, collective.reduction);
}

Value reduce_stack(Value stack, Reduction reduction) {
  Values total{slice(stack, 0, 0, 1)};
  for (int64_t i = 1; i < stack.size(0); ++i) total = combining(reduction)({total[0], slice(stack, 0, i, 1)});
  return reshape(total[0], without(stack.dims(), {0}));
}

}  // namespace systolic::hlo
