// Threads that wait for other ranks, so that the user's does not have to.
#pragma once

#include <chrono>
#include <functional>

#include "base/digest.h"

namespace systolic::distributed {

// The jobs of one lane run in order, on a thread that lives as long as there are any. They must not throw.
void run_in_lane(const Digest& lane, std::function<void()> job);

// These return once the lane, or every lane, is idle, or the time is up.
void drain_lane(const Digest& lane, std::chrono::milliseconds patience);
void drain_lanes(std::chrono::milliseconds patience);

}  // namespace systolic::distributed
