// Copies to, from and between devices.
#pragma once

#include <ATen/core/Tensor.h>

#include "graph/graph.h"

namespace systolic::aten {

// The elements of a CPU tensor, as they are now.
graph::ArrayRef upload(graph::Graph& graph, const at::Tensor& host);

}  // namespace systolic::aten
