// When the devices ran what, by the host's clock, while a profile is being taken.
#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <vector>

namespace systolic::runtime::timeline {

enum class Row { Programs, Collectives };

struct Stretch {
  std::string name;
  int device;
  Row row;
  uint64_t cause;
  int64_t begin, end;  // Nanoseconds since the epoch.
};

inline std::atomic<bool> is_on;
// The profiler's number for what this thread is doing.
inline thread_local uint64_t cause = 0;

void start();
// Gives those that have ended, in order. A row does one thing at a time, so a stretch begins no earlier than
// the one before it ended.
std::vector<Stretch> stop();

// Begins a stretch, and returns what ends it, on any thread.
std::function<void()> begin(std::string name, int device, Row row);

}  // namespace systolic::runtime::timeline
