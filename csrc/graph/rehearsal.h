// Going through a step without computing it. Operators are recorded, cut and planned as ever, but a launch
// only notes its program, and gives hollow buffers.
//
// Scripts read masks, lengths and counters to decide what to do next. So a small array also has a twin, which
// is computed if the host reads it. In that, whatever is large or comes from a matrix product counts as
// zeros.
#pragma once

#include <functional>
#include <mutex>

#include "graph/exchange.h"
#include "graph/plan.h"

namespace systolic::graph {

class Rehearsal {
 public:
  struct Launch {
    std::shared_ptr<runtime::Program> program;
    int64_t resident_bytes;  // Of all the arrays that were alive, its arguments included.
  };

  // There is one at a time, for all threads. `on_read` is called after each read, and may throw.
  explicit Rehearsal(std::function<void()> on_read);
  Rehearsal(const Rehearsal&) = delete;
  ~Rehearsal();
  static Rehearsal* current() { return current_.load(std::memory_order_relaxed); }

  // Gives twins to what was pending before, for `stand_in`.
  void adopt(std::span<const Node> nodes);
  // For an array from before. It counts as resident once a program uses it.
  ArrayRef stand_in(const Array& real, int device) const;
  // Null data stands for zeros.
  Array::OnDevice upload(const std::byte* data, std::shared_ptr<const hlo::Type> type, int device) const;
  void launch(Segment& segment, const Planned& planned, int device);
  // The other ranks are taken to hold what this one does.
  std::shared_ptr<Arrival> exchange(const Node& node, int device);
  void read(const runtime::Buffer& hollow, const hlo::Type& type, std::byte* data, int device);

  std::vector<Launch> take_launches();

 private:
  struct Hollow;
  using Twins = std::unordered_map<const Array*, ArrayRef>;

  std::shared_ptr<Hollow> hollow(std::shared_ptr<const hlo::Type> type, ArrayRef twin, int device) const;
  void note_launch(std::shared_ptr<runtime::Program> program, std::span<Array* const> inputs);
  // Records the node's twin, if it has one.
  void mirror(const std::shared_ptr<const Kernel>& kernel, const Node& node, Twins& twins);
  void compute(const ArrayRef& twin, int device);

  static inline std::atomic<Rehearsal*> current_;
  const std::function<void()> on_read_;
  const std::shared_ptr<std::atomic<int64_t>> resident_bytes_ = std::make_shared<std::atomic<int64_t>>();
  std::mutex mutex_;
  std::vector<Launch> launches_;
  std::vector<Node> mirrored_;
  Twins adopted_;
  size_t next_sweep_ = 0;
};

}  // namespace systolic::graph
