// Ties recorded operators to the user's program: its lines, and the ends of its backward passes.
#pragma once

#include "graph/graph.h"

namespace systolic::aten {

// Call once for each operator, before reading its arguments. Counts it, arranges for the graphs to hear when
// a backward pass ends, and cuts where a checkpoint begins to recompute.
void note_operator(graph::Graph& graph);

// The user's line, or in a backward pass the line of the forward operator.
//
// Finding a line takes the interpreter's lock, so it is done only for an operator that can fail late, and for
// all of them while programs are being verified or dumped.
graph::Site site_for(const graph::Kernel& kernel);

// Autograd makes its threads, one for each device that it knows, at the first backward pass.
bool has_backward_run();

}  // namespace systolic::aten
