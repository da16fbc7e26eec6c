// Runs the nodes of a cut on one device. Not thread-safe.
#pragma once

#include "graph/failure.h"
#include "graph/plan.h"

namespace systolic::graph {

class Executor {
 public:
  explicit Executor(int device) : device_(device), stream_(device) {}

  // Drops the nodes that nobody can observe, and those that depend on an earlier failure.
  void prune(std::vector<Node>& nodes);

  // Launches the programs that end at `ends`, compiling those that are new in parallel, and removes their
  // nodes.
  //
  // If a compiler refuses one, the refusal is thrown, but only after everything that does not depend on the
  // refused operator has been launched. After any other exception, `nodes` holds what has not run.
  void run(std::vector<Node>& nodes, const std::vector<size_t>& ends, bool exact);

  runtime::Stream& stream() { return stream_; }

 private:
  void run_around_failures(std::span<Node> nodes, const std::vector<size_t>& ends, bool exact);
  void run_apart(Node& whole, bool exact);
  void rerun(std::span<Node> nodes, bool exact);
  void launch(Segment& segment, const Planned& planned, const pjrt::Executable& executable);
  PJRT_Buffer* argument(Array& array, const std::shared_ptr<const hlo::Type>& type) const;

  const int device_;
  runtime::Stream stream_;
  std::optional<Error> failure_;
  Failures failures_;
};

}  // namespace systolic::graph
