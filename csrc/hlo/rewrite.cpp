#include "hlo/rewrite.h"

#include <algorithm>
#include <unordered_map>

#include "hlo/arithmetic.h"
#include "hlo/movement.h"

namespace systolic::hlo {
namespace {

Value barrier(Value x) { return emit({.name = "optimization_barrier"}, {x}, x.dtype(), x.dims()); }

// A few very long rows, as a shard of each rank's weights makes.
bool is_wide(const Dims& dims) {
  int64_t row = dims.empty() ? 0 : dims.back();
  return row >= 1 << 17 && row % 128 == 0 && product(dims) > row;
}

// Cutting wide rows into others in one step takes the TPU's compiler time and memory in proportion to the
// array: over 20 GB for an 8B model's embedding.
Value reshape_by_lanes(Value x, const Dims& dims) {
  if (x.rank() == 0 || dims.size() < 2 || x.dims().back() == dims.back()) return reshape(x, dims);
  for (Dims stop : {x.dims(), dims}) {
    if (!is_wide(stop)) continue;
    stop.back() /= 128;
    x = barrier(reshape(x, joined(stop, {128})));
  }
  return reshape(x, dims);
}

class Rewriter {
 public:
  Rewriter(const Function& function, bool for_tpu)
      : function_(function),
        for_tpu_(for_tpu),
        values_(function.types.size()),
        producers_(function.types.size()) {}

  Function run() {
    builder_.reserve_words(function_.word_count);
    for (const Instruction& instruction : function_.instructions) {
      builder_.set_origin(instruction.origin);
      Value better = rewrite(instruction);
      Values results = better ? Values{better} : copy(instruction);
      for (int i = 0; i < instruction.result_count; ++i) {
        values_[instruction.result + i] = results[i];
        producers_[instruction.result + i] = &instruction;
      }
    }
    Values results;
    for (int result : function_.results) results.push_back(values_[result]);
    return pruned(builder_.finish(results));
  }

 private:
  // A value that is `scatter`'s result, times a number if there is one.
  struct Sparse {
    const Instruction* scatter;
    Value factor;
  };

  Values operands_of(const Instruction& instruction) const {
    Values operands;
    for (int operand : instruction.operands) operands.push_back(values_[operand]);
    return operands;
  }

  Values copy(Instruction instruction) {
    if (!instruction.operation->regions.empty()) {
      auto operation = std::make_shared<Operation>(*instruction.operation);
      for (auto& region : operation->regions)
        region = std::make_shared<const Function>(rewritten(*region, for_tpu_));
      instruction.operation = std::move(operation);
    }
    return builder_.copy(function_, instruction, operands_of(instruction));
  }

  // Nothing if the instruction should stay as it is.
  Value rewrite(const Instruction& instruction) {
    const Operation& operation = *instruction.operation;
    const std::vector<int>& operands = instruction.operands;
    if (operation.name == "by_target") return values_[operands[for_tpu_ ? 0 : 1]];
    if (operation.kind == Kind::Reshape) {
      int source = operands[0];
      while (producers_[source]->operation->kind == Kind::Reshape) source = producers_[source]->operands[0];
      return reshape_by_lanes(values_[source], function_.types[instruction.result].dims);
    }
    if (operation.kind == Kind::Gather) {
      // libtpu aborts if it fuses a gather of whole matrices into a product.
      int64_t rank = values_[operands[0]].rank();
      if (std::ranges::all_of(operation.dims, [&](int64_t dim) { return dim < rank - 2; }))
        return barrier(copy(instruction)[0]);
    }
    if (operation.is_sparse) sparse_[instruction.result] = {&instruction, {}};
    return operation.kind == Kind::Elementwise && operands.size() == 2 ? with_sparse(instruction) : Value();
  }

  // Scaling a sparse array scales its updates, and adding it to another is its scatter into that.
  Value with_sparse(const Instruction& instruction) {
    const std::string& name = instruction.operation->name;
    for (int side : {1, 0}) {
      auto found = sparse_.find(instruction.operands[side]);
      if (found == sparse_.end()) continue;
      auto [scatter, factor] = found->second;
      int other = instruction.operands[1 - side];
      if (Value number = scalar_in(other); number && name == "multiply") {
        sparse_[instruction.result] = {scatter, factor ? factor * number : number};
      } else if (name == "add" || (name == "subtract" && side == 1)) {
        Value updates = factor ? scaled(scatter->operands[2], factor) : values_[scatter->operands[2]];
        return builder_.copy(
            function_, *scatter,
            {values_[other], values_[scatter->operands[1]], name == "add" ? updates : -updates})[0];
      }
    }
    return {};
  }

  // A bag's gradient is gathered for each of its rows, and is cheaper to scale before that.
  Value scaled(int value, Value factor) {
    const Instruction& producer = *producers_[value];
    if (producer.operation->kind != Kind::Gather ||
        values_[producer.operands[0]].numel() > values_[value].numel())
      return values_[value] * factor;
    return builder_.copy(function_, producer,
                         {values_[producer.operands[0]] * factor, values_[producer.operands[1]]})[0];
  }

  // The one number that a value repeats, if that is plain to see.
  Value scalar_in(int value) const {
    while (producers_[value]->operation->name == "broadcast_in_dim") value = producers_[value]->operands[0];
    return values_[value].rank() == 0 ? values_[value] : Value();
  }

  const Function& function_;
  const bool for_tpu_;
  Builder builder_;
  Values values_;
  std::vector<const Instruction*> producers_;
  std::unordered_map<int, Sparse> sparse_;
};

}  // namespace

Function rewritten(const Function& function, bool for_tpu) { return Rewriter(function, for_tpu).run(); }

}  // namespace systolic::hlo
