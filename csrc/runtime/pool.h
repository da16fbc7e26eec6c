// The threads that compile. There is one for each core at most, and none while there is nothing to compile.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <memory>

#include "base/host.h"

namespace systolic::runtime {

void submit(std::function<void()> job);

// Drops the jobs that have not begun and waits for the others. A plugin must not be compiling at exit.
void drain_pool();
// Whether that has begun. A job should then stop waiting for other processes.
bool is_draining();

template <class Job>
auto in_background(Job job) {
  auto task = std::make_shared<std::packaged_task<decltype(job())()>>(std::move(job));
  submit([task] { (*task)(); });
  return task->get_future().share();
}

// Throws if the user interrupts. The job goes on.
template <class T>
void wait_interruptibly(const std::shared_future<T>& future) {
  while (future.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) host::hooks.poll();
}

}  // namespace systolic::runtime
