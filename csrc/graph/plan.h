// From a segment to a program that computes it.
//
// The first program of a skeleton has exact sizes. From the second on, whatever has been seen to change is an
// input, and changing sizes are padded. A set of padded sizes that then comes back again and again gets an
// exact program after all. All of this goes by counts, so a second process makes the same programs.
#pragma once

#include "graph/family.h"
#include "graph/segment.h"
#include "runtime/program.h"

namespace systolic::graph {

struct Plan {
  Digest program;
  std::vector<uint32_t> words;  // They follow the segment's.
  bool is_padded = false;
};

struct Planned {
  std::shared_ptr<const Plan> plan;
  std::shared_ptr<runtime::Program> program;
};

// Plans the segments of one cut, in order. The cuts that collectives make count as one with the next.
class Planner {
 public:
  // With `exact`, no number becomes an input but the scalars.
  explicit Planner(bool exact) : exact_(exact), cut_(new_pass()) {}
  Planned plan(const Segment& segment);

  bool is_exact() const { return exact_; }
  // Whether it has seen more kinds of segment than a step is likely to have.
  bool is_full() const { return seen_.size() >= 256; }

 private:
  std::shared_ptr<Family> family_of(const Segment& segment, const Digest& skeleton);

  const bool exact_;
  const uint64_t cut_;
  std::vector<std::pair<Digest, Digest>> seen_;  // Skeletons and forms.
};

}  // namespace systolic::graph
