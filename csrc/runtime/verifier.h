// The TPU topology that programs are also compiled for, and what its compiler said of those launched.
#pragma once

#include <vector>

#include "pjrt/topology.h"

namespace systolic::runtime {

// The innermost scope's topology, or else SYSTOLIC_VERIFY's, or null. Throws if libtpu does not know it.
const pjrt::Topology* verification_target();
// Whether there is one. Takes no lock.
bool is_verifying();

// Scopes nest, and are shared by all threads, because backward runs on another.
void begin_verification(const std::string& topology);
std::vector<pjrt::Report> end_verification();
void note_verified_launch(const pjrt::Report& report);

}  // namespace systolic::runtime
