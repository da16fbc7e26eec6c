#include "base/counters.h"

#include <mutex>

namespace systolic {
namespace {

std::mutex mutex;
std::map<std::string, int64_t> fallbacks;

}  // namespace

int64_t count_fallback(const std::string& name) {
  std::lock_guard lock(mutex);
  return ++fallbacks[name];
}

std::map<std::string, int64_t> fallback_counts() {
  std::lock_guard lock(mutex);
  return fallbacks;
}

}  // namespace systolic
