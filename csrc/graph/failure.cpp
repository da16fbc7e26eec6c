#include "graph/failure.h"

namespace systolic::graph {

void Failures::spoil(Node& node, const Array::Failed& cause) {
  for (const ArrayRef& output : node.outputs()) {
    output->state = cause;
    note_update(node, output);
  }
  node = {};
}

void Failures::note_update(const Node& node, const ArrayRef& output) {
  if (std::get<Array::Failed>(output->state)->fault() != Fault::OutOfMemory || !output->home) return;
  for (const ArrayRef& input : node.inputs()) {
    if (input->home != output->home || *input->type != *output->type) continue;
    auto found = earlier_.find(input);
    earlier_.emplace(output, found == earlier_.end() ? input : found->second);
  }
}

void Failures::spread(std::span<Node> nodes) {
  for (Node& node : nodes) {
    for (const ArrayRef& input : node.inputs()) {
      if (const auto* failure = std::get_if<Array::Failed>(&input->state)) {
        spoil(node, *failure);
        break;
      }
    }
  }
}

void Failures::undo_updates() {
  for (const auto& [updated, earlier] : std::exchange(earlier_, {})) {
    if (!std::holds_alternative<Array::Pending>(earlier->state)) updated->state = earlier->state;
  }
}

}  // namespace systolic::graph
