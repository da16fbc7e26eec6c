// Recorded nodes without their arrays: something to record again on others, or to make one kernel of.
#pragma once

#include "graph/node.h"
#include "hlo/builder.h"

namespace systolic::graph {

class Routine {
 public:
  // An array that the nodes use, but that is neither theirs, a scalar nor among `parameters`, is appended to
  // those.
  Routine(std::span<const Node> nodes, Arrays& parameters, std::span<const ArrayRef> results);

  // New nodes over `arguments`. They write to the arrays in `results`, which are made where they are null.
  std::vector<Node> instantiate(std::span<const ArrayRef> arguments, Arrays& results) const;
  // Adds the nodes' instructions to the function being built, with their scalars as constants. Appends a
  // verdict for each of `checks`.
  hlo::Values emit(const hlo::Values& arguments, hlo::Values& verdicts) const;
  // Those instructions alone, as a function that returns the results and then the verdicts.
  hlo::Function function(std::span<const ArrayRef> parameters) const;
  // Their messages say where they were recorded.
  std::vector<runtime::Check> checks() const;
  size_t weight() const;

 private:
  // Arrays are numbered: the parameters, the scalars, and then the steps' outputs.
  struct Step {
    Node node;  // With no arrays.
    std::vector<int> inputs;
  };

  Arrays scalars_;
  std::vector<Step> steps_;
  std::vector<int> results_;
};

// One node in place of several, or of each stretch that would be a program of its own. Only `results`
// survive.
std::vector<Node> fused(std::vector<Node> nodes, std::span<const ArrayRef> results);

}  // namespace systolic::graph
