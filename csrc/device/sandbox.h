// A rehearsal that leaves the devices' tensors and pending work as it found them.
#pragma once

#include <map>

#include "device/contents.h"
#include "graph/graph.h"
#include "graph/rehearsal.h"

namespace systolic::device {

// No other thread may be using a device when one is made or destroyed. Tensors that were made in it and
// outlive it raise when they are read.
class Sandbox {
 public:
  explicit Sandbox(std::function<void()> on_read);
  ~Sandbox();

 private:
  graph::Rehearsal rehearsal_;
  std::map<graph::Graph*, std::vector<graph::Node>> pending_;
  std::unordered_map<uint64_t, Contents::Regions> regions_;  // By first address.
  std::vector<int64_t> limits_;                              // By device.
};

}  // namespace systolic::device
