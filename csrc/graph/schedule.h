// Decides which nodes run, in what order, and in which programs. Nothing here depends on time, so the same
// work is always cut the same way.
#pragma once

#include "graph/node.h"

namespace systolic::graph {

// How many operators they stand for.
size_t weight_of(std::span<const Node> nodes);

// Drops the nodes that are empty, or that nobody can observe.
void drop_dead(std::vector<Node>& nodes);

// Takes out the sparse nodes whose results are not `needed`, and leaves a copy for the nodes that use them.
// Such a result is far larger than its inputs, and is seldom read.
std::vector<Node> take_sparse(std::vector<Node>& nodes, std::span<const ArrayRef> needed);

// Takes out the nodes that would wait for a collective which the user has not waited for, unless `needed`
// depends on them. Another rank may join that collective only after this one has gone on.
std::vector<Node> take_blocked(std::vector<Node>& nodes, std::span<const ArrayRef> needed);

// An optimizer applies each operator to all parameters in turn. This reorders such a tail parameter by
// parameter, which shows its repeats and keeps each update in one program.
void group_chains(std::vector<Node>& nodes);

// Where each program ends. A stretch that repeats many times, such as a model's layers, is cut at each
// repeat, so that one executable serves them all.
std::vector<size_t> program_ends(std::span<const Node> nodes);

// For a loop that has gone on too long with no other cut: the ends of some whole iterations. The newest nodes
// are left out, so that the next cut falls at the same place in the loop.
std::vector<size_t> iteration_ends(std::span<const Node> nodes);

}  // namespace systolic::graph
