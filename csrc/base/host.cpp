#include "base/host.h"

#include <atomic>
#include <mutex>
#include <utility>

namespace systolic::host {
namespace {

std::mutex mutex;
std::vector<std::string> warnings;
std::atomic<bool> any_warning;

}  // namespace

void warn(std::string message) {
  std::lock_guard lock(mutex);
  warnings.push_back(std::move(message));
  any_warning = true;
}

std::vector<std::string> take_warnings() {
  if (!any_warning) return {};
  std::lock_guard lock(mutex);
  any_warning = false;
  return std::exchange(warnings, {});
}

}  // namespace systolic::host
