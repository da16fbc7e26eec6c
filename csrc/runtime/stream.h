// One device's launches, in order. They run while the host goes on, and what they find wrong is kept for the
// next time that the host waits. Not thread-safe.
#pragma once

#include <deque>
#include <optional>

#include "base/digest.h"
#include "base/error.h"
#include "runtime/buffer.h"

namespace systolic::runtime {

// A mistake that only the data can show, such as an index out of range.
struct Check {
  Fault fault;
  std::string message;  // Any "{}" stands for the offending value.
};

class Stream {
 public:
  explicit Stream(int device) : device_(device) {}

  // `words` follows the arguments, unless it is empty. If there are checks, the program has one more result
  // than is returned: an int64 for each, which is zero or the offending value.
  std::vector<pjrt::Buffer> launch(const Digest& program, const pjrt::Executable& executable,
                                   std::vector<PJRT_Buffer*> arguments, const std::vector<uint32_t>& words,
                                   size_t result_count, std::vector<Check> checks);

  // Ends a group of launches, and waits until the device is no more than a few groups behind, which bounds
  // the memory that queued work holds.
  void throttle();
  // Waits for every launch, or for those with checks, and throws the first failure, once.
  void wait(bool for_all);
  bool is_idle();

 private:
  struct Launch {
    uint64_t group;
    pjrt::Event done;
    pjrt::Buffer verdicts;
    std::vector<Check> checks;
  };

  void retire_oldest();

  const int device_;
  uint64_t group_ = 0;
  std::deque<Launch> in_flight_;
  std::optional<Error> failure_;
};

}  // namespace systolic::runtime
