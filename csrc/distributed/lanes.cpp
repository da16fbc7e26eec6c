#include "distributed/lanes.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "base/host.h"

namespace systolic::distributed {
namespace {

struct Lanes {
  std::mutex mutex;
  std::condition_variable idle;
  std::unordered_map<Digest, std::deque<std::function<void()>>, DigestHash> busy;
};

Lanes& lanes = *new Lanes;

void work(Digest lane) {
  std::unique_lock lock(lanes.mutex);
  for (auto& jobs = lanes.busy.at(lane); !jobs.empty();) {
    std::function<void()> job = std::move(jobs.front());
    jobs.pop_front();
    lock.unlock();
    job();
    job = nullptr;
    lock.lock();
  }
  lanes.busy.erase(lane);
  lanes.idle.notify_all();
}

void wait_until(const std::function<bool()>& holds, std::chrono::milliseconds patience) {
  host::Paused paused;
  std::unique_lock lock(lanes.mutex);
  lanes.idle.wait_for(lock, patience, holds);
}

}  // namespace

void run_in_lane(const Digest& lane, std::function<void()> job) {
  std::lock_guard lock(lanes.mutex);
  if (!lanes.busy.contains(lane)) std::thread(work, lane).detach();
  lanes.busy[lane].push_back(std::move(job));
}

void drain_lane(const Digest& lane, std::chrono::milliseconds patience) {
  wait_until([&] { return !lanes.busy.contains(lane); }, patience);
}

void drain_lanes(std::chrono::milliseconds patience) {
  wait_until([] { return lanes.busy.empty(); }, patience);
}

}  // namespace systolic::distributed
