// The devices of one plugin, with their buffers and executables. Every method may be called from any thread.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include <functional>
#include "hlo/type.h"
#include "pjrt/plugin.h"

namespace systolic::pjrt {

using Buffer = Owned<PJRT_Buffer>;
using Event = Owned<PJRT_Event>;
using Executable = Owned<PJRT_LoadedExecutable>;

struct Execution {
  std::vector<Buffer> results;
  Event done;
};

// Never destroyed, since buffers may outlive everything else.
class Client {
 public:
  // `cpu_devices` is passed on unless it is zero. If the plugin has fewer than `fewest_devices`, the further
  // indices name its devices again.
  Client(const Plugin& plugin, int64_t cpu_devices, int fewest_devices);

  const Plugin& plugin() const { return plugin_; }
  const std::string& platform() const { return platform_; }
  const std::string& device_kind() const { return device_kind_; }

  int device_count() const { return static_cast<int>(devices_.size()); }
  // The same in every process of a slice.
  int device_id(int device) const;

  // Host data is in row-major order. Both calls are done with it when they return.
  Buffer upload(const void* data, const hlo::Type& type, int device) const;
  void download(PJRT_Buffer* buffer, const hlo::Type& type, void* data) const;
  Buffer copy(PJRT_Buffer* buffer, int device) const;

  Executable compile(const std::string& text, const hlo::Dims& replicas) const;
  // The bytes that a device has, and that a run allocates. Zero if the plugin does not tell.
  int64_t memory_limit(int device) const;
  int64_t memory_needed(const Executable& executable) const;
  std::string serialize(const Executable& executable) const;
  Executable deserialize(std::string_view bytes) const;

  // Returns before the program has run.
  Execution execute(const Executable& executable, std::span<PJRT_Buffer* const> arguments,
                    size_t result_count, int device) const;
  bool is_done(const Event& event) const;
  // Throws the error that the work ended with.
  void await(const Event& event) const;
  // Calls `callback` on some thread when the work ends, however it does.
  void on_end(const Event& event, std::function<void()> callback) const;
  Event readiness(PJRT_Buffer* buffer) const;

 private:
  template <class T>
  Owned<T> own(T* handle) const {
    return {handle, {&plugin_}};
  }

  Owned<PJRT_Executable> unloaded(const Executable& executable) const;

  const Plugin& plugin_;
  PJRT_Client* client_;
  std::vector<PJRT_Device*> devices_;
  std::string platform_, device_kind_;
};

}  // namespace systolic::pjrt
