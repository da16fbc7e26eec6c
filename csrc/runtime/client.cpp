#include "runtime/client.h"

#include <atomic>
#include <cstdio>
#include <filesystem>
#include <mutex>

#include "base/error.h"
#include "base/settings.h"
#include "pjrt/discovery.h"
#include "runtime/memory.h"

namespace systolic::runtime {
namespace {

std::atomic<const pjrt::Client*> started;

const pjrt::Client* start() {
  const pjrt::Plugin& plugin = pjrt::load_chosen_plugin();
  std::error_code ignored;
  bool on_cpu = std::filesystem::equivalent(plugin.path(), pjrt::machine.cpu_plugin, ignored);
  const pjrt::Client* client = nullptr;
  try {
    client = new pjrt::Client(plugin, on_cpu ? settings().devices : 0, pjrt::machine.local_ranks);
  } catch (const Error& error) {
    fail(Fault::Runtime,
         "The PJRT plugin {} did not start: {}. Check that no other process is using its devices, or set "
         "SYSTOLIC_PLUGIN=cpu to run without them.",
         plugin.path(), error.what());
  }
  measure_capacity(*client);
  if (on_cpu && settings().plugin.empty()) {
    std::fputs("systolic: no TPU was found, so the \"tpu\" device runs on XLA's CPU plugin.\n", stderr);
  }
  return client;
}

}  // namespace

const pjrt::Client& client() {
  if (!started) {
    if (pjrt::machine.tpu_chips > 0 && pjrt::chosen_platform() == pjrt::Platform::Tpu)
      pjrt::machine.join_slice();
    static std::mutex mutex;
    std::lock_guard lock(mutex);
    if (!started) started = start();
  }
  require(!pjrt::in_forked_child(),
          "The \"tpu\" device cannot be used in a process that was forked after its first use. Start the "
          "process with multiprocessing's 'spawn' method.");
  return *started;
}

bool is_started() { return started != nullptr; }

int device_count() {
  if (started) return started.load()->device_count();
  switch (pjrt::chosen_platform()) {
    case pjrt::Platform::Cpu: return std::max(settings().devices, pjrt::machine.local_ranks);
    case pjrt::Platform::Tpu:  // Starting would wait for the other ranks.
      if (pjrt::machine.local_ranks > 1) return pjrt::machine.local_ranks;
      [[fallthrough]];
    default: return client().device_count();
  }
}

}  // namespace systolic::runtime
