// Lets the device begin a step while the host is still recording it.
//
// A loop that reads each step's result, as decoding does, would have the two take turns. So the programs of
// the last long cut are remembered, and one that has been recorded again, with the same outputs, is launched
// at once. The programs are those that the cut would have made, and nothing depends on time.
#pragma once

#include "graph/segment.h"

namespace systolic::graph {

class Forecast {
 public:
  // Call for each program that is launched.
  void note(const Segment& segment);
  // Call after a cut that left nothing pending. Only one that a read made is remembered, and none on a device
  // that has collectives.
  void end_cut(bool was_read);

  // How many nodes should be pending before `ready` is asked.
  size_t due() const { return due_; }
  // The ends of the programs that can be launched now. `nodes` has none that is dead.
  std::vector<size_t> ready(std::span<Node> nodes);
  // As program_ends, for what is left of a step.
  std::vector<size_t> remaining_ends(std::span<const Node> nodes) const;

  static constexpr size_t kNever = -1;

 private:
  struct Part {
    size_t count;
    Digest kernels, outline;
  };

  // A program's temporaries are given the next one's time to die.
  size_t needed_for(size_t part) const;

  std::vector<Part> expected_, launched_;
  size_t due_ = kNever;
  int misses_ = 0;
  bool has_begun_ = false;
};

}  // namespace systolic::graph
