#include "runtime/timeline.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <utility>

namespace systolic::runtime::timeline {
namespace {

std::mutex mutex;
auto& ended = *new std::vector<Stretch>;

int64_t now() { return std::chrono::system_clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }

}  // namespace

void start() {
  std::lock_guard lock(mutex);
  ended.clear();
  is_on = true;
}

std::vector<Stretch> stop() {
  std::lock_guard lock(mutex);
  is_on = false;
  std::ranges::sort(ended, {}, &Stretch::end);
  std::map<std::pair<int, Row>, int64_t> free_at;
  for (Stretch& each : ended)
    each.begin = std::max(each.begin, std::exchange(free_at[{each.device, each.row}], each.end));
  return std::exchange(ended, {});
}

std::function<void()> begin(std::string name, int device, Row row) {
  return [stretch = Stretch{std::move(name), device, row, cause, now(), 0}] {
    std::lock_guard lock(mutex);
    if (is_on) ended.emplace_back(stretch).end = now();
  };
}

}  // namespace systolic::runtime::timeline
