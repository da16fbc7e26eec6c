#include "runtime/mappings.h"

#include <algorithm>
#include <atomic>
#include <fstream>
#include <iterator>

namespace systolic::runtime {

bool are_mappings_scarce(size_t new_instructions) {
  // One instruction, such as a factorization, may become many kernels.
  constexpr size_t kAllowance = 100, kBetweenCounts = 4000;
  static std::atomic<size_t> uncounted;
  if ((uncounted += new_instructions + kAllowance) < kBetweenCounts) return false;
  uncounted = 0;
  int64_t most = 0;
  std::ifstream maps("/proc/self/maps");
  return std::ifstream("/proc/sys/vm/max_map_count") >> most &&
         2 * std::count(std::istreambuf_iterator<char>(maps), {}, '\n') > most;
}

}  // namespace systolic::runtime
