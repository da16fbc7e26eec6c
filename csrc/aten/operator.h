// The kernel behind every lowered overload. For a signature that it has seen, a call is a hash, a lookup and
// a new node.
#pragma once

#include "aten/recipe.h"
#include "graph/graph.h"

namespace systolic::aten {

class Operator final : public c10::OperatorKernel {
 public:
  explicit Operator(Overload overload)
      : overload_(std::move(overload)), is_untraced_(overload_.op.schema().name() == "aten::convolution") {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) const;

 private:
  Digest signature(Arguments arguments, hlo::Precision precision) const;
  void record(const Recipe& recipe, c10::Stack& stack, graph::Graph& graph) const;

  const Overload overload_;
  const bool is_untraced_;  // TorchScript's tracer records only what PyTorch's own kernel for it calls.
};

}  // namespace systolic::aten
