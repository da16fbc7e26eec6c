#include "pjrt/client.h"

#include <algorithm>

#include "base/error.h"
#include "pjrt/options.h"

namespace systolic::pjrt {
namespace {

// In the order of hlo::DType.
constexpr PJRT_Buffer_Type kElementTypes[] = {
    PJRT_Buffer_Type_PRED, PJRT_Buffer_Type_S8,       PJRT_Buffer_Type_S16,    PJRT_Buffer_Type_S32,
    PJRT_Buffer_Type_S64,  PJRT_Buffer_Type_U8,       PJRT_Buffer_Type_U16,    PJRT_Buffer_Type_U32,
    PJRT_Buffer_Type_U64,  PJRT_Buffer_Type_F8E4M3FN, PJRT_Buffer_Type_F8E5M2, PJRT_Buffer_Type_F16,
    PJRT_Buffer_Type_BF16, PJRT_Buffer_Type_F32,      PJRT_Buffer_Type_F64,    PJRT_Buffer_Type_C64,
    PJRT_Buffer_Type_C128,
};

}  // namespace

Client::Client(const Plugin& plugin, int64_t cpu_devices, int fewest_devices) : plugin_(plugin) {
  constexpr std::string_view kCount = "cpu_device_count";
  PJRT_NamedValue count{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                        .name = kCount.data(),
                        .name_size = kCount.size(),
                        .type = PJRT_NamedValue_kInt64,
                        .int64_value = cpu_devices,
                        .value_size = 1};
  client_ =
      PJRT_CALL(plugin, Client_Create, .create_options = &count, .num_options = cpu_devices ? 1U : 0U).client;
  auto devices = PJRT_CALL(plugin, Client_AddressableDevices, .client = client_);
  devices_.assign(devices.addressable_devices, devices.addressable_devices + devices.num_addressable_devices);
  require(!devices_.empty(), "it offers no device");
  for (size_t i = 0; device_count() < fewest_devices; ++i) devices_.push_back(devices_[i]);

  auto name = PJRT_CALL(plugin, Client_PlatformName, .client = client_);
  platform_.assign(name.platform_name, name.platform_name_size);
  auto* description = PJRT_CALL(plugin, Device_GetDescription, .device = devices_[0]).device_description;
  auto kind = PJRT_CALL(plugin, DeviceDescription_Kind, .device_description = description);
  device_kind_.assign(kind.device_kind, kind.device_kind_size);
}

int Client::device_id(int device) const {
  auto* description =
      PJRT_CALL(plugin_, Device_GetDescription, .device = devices_.at(device)).device_description;
  return PJRT_CALL(plugin_, DeviceDescription_Id, .device_description = description).id;
}

Buffer Client::upload(const void* data, const hlo::Type& type, int device) const {
  auto made = PJRT_CALL(plugin_, Client_BufferFromHostBuffer, .client = client_, .data = data,
                        .type = kElementTypes[static_cast<int>(type.dtype)], .dims = type.dims.data(),
                        .num_dims = type.dims.size(),
                        .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall,
                        .device = devices_.at(device));
  Buffer buffer = own(made.buffer);
  if (Event done = own(made.done_with_host_buffer)) await(done);
  return buffer;
}

void Client::download(PJRT_Buffer* buffer, const hlo::Type& type, void* data) const {
  // The CPU plugin's buffers are row-major, and it would wake one more thread to copy them.
  if (PJRT_CALL(plugin_, Buffer_IsOnCpu, .buffer = buffer).is_on_cpu) {
    await(readiness(buffer));
    void* memory =
        PJRT_CALL(plugin_, Buffer_OpaqueDeviceMemoryDataPointer, .buffer = buffer).device_memory_ptr;
    std::copy_n(static_cast<const std::byte*>(memory), type.bytes(), static_cast<std::byte*>(data));
    return;
  }
  // A TPU's own layout is often not row-major.
  hlo::Dims minor_to_major = hlo::range(0, type.rank());
  std::ranges::reverse(minor_to_major);
  PJRT_Buffer_MemoryLayout layout{.struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
                                  .tiled = {.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE,
                                            .minor_to_major = minor_to_major.data(),
                                            .minor_to_major_size = minor_to_major.size()},
                                  .type = PJRT_Buffer_MemoryLayout_Type_Tiled};
  await(own(PJRT_CALL(plugin_, Buffer_ToHostBuffer, .src = buffer, .host_layout = &layout, .dst = data,
                      .dst_size = static_cast<size_t>(type.bytes()))
                .event));
}

Buffer Client::copy(PJRT_Buffer* buffer, int device) const {
  return own(PJRT_CALL(plugin_, Buffer_CopyToDevice, .buffer = buffer, .dst_device = devices_.at(device))
                 .dst_buffer);
}

Executable Client::compile(const std::string& text, const hlo::Dims& replicas) const {
  PJRT_Program program = as_program(text);
  std::string options = compile_options(platform_, replicas);
  return own(PJRT_CALL(plugin_, Client_Compile, .client = client_, .program = &program,
                       .compile_options = options.data(), .compile_options_size = options.size())
                 .executable);
}

Owned<PJRT_Executable> Client::unloaded(const Executable& executable) const {
  return own(
      PJRT_CALL(plugin_, LoadedExecutable_GetExecutable, .loaded_executable = executable.get()).executable);
}

int64_t Client::memory_limit(int device) const try {
  auto stats = PJRT_CALL(plugin_, Device_MemoryStats, .device = devices_.at(device));
  return stats.bytes_limit_is_set ? stats.bytes_limit : 0;
} catch (const Error&) {
  return 0;
}

int64_t Client::memory_needed(const Executable& executable) const try {
  auto stats =
      PJRT_CALL(plugin_, Executable_GetCompiledMemoryStats, .executable = unloaded(executable).get());
  return stats.temp_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes;
} catch (const Error&) {
  return 0;
}

std::string Client::serialize(const Executable& executable) const { return serialized(unloaded(executable)); }

Executable Client::deserialize(std::string_view bytes) const {
  return own(PJRT_CALL(plugin_, Executable_DeserializeAndLoad, .client = client_,
                       .serialized_executable = bytes.data(), .serialized_executable_size = bytes.size())
                 .loaded_executable);
}

Execution Client::execute(const Executable& executable, std::span<PJRT_Buffer* const> arguments,
                          size_t result_count, int device) const {
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE};
  std::vector<PJRT_Buffer*> results(result_count);
  PJRT_Buffer* const* argument_list = arguments.data();
  PJRT_Buffer** result_list = results.data();
  PJRT_Event* done = nullptr;
  PJRT_CALL(plugin_, LoadedExecutable_Execute, .executable = executable.get(), .options = &options,
            .argument_lists = &argument_list, .num_devices = 1, .num_args = arguments.size(),
            .output_lists = &result_list, .device_complete_events = &done,
            .execute_device = devices_.at(device));
  Execution execution{{}, own(done)};
  execution.results.reserve(result_count);
  for (PJRT_Buffer* result : results) execution.results.push_back(own(result));
  return execution;
}

bool Client::is_done(const Event& event) const {
  return PJRT_CALL(plugin_, Event_IsReady, .event = event.get()).is_ready;
}

void Client::await(const Event& event) const { PJRT_CALL(plugin_, Event_Await, .event = event.get()); }

void Client::on_end(const Event& event, std::function<void()> callback) const {
  struct Waiter {
    const Plugin& plugin;
    std::function<void()> callback;
  };
  auto* waiter = new Waiter{plugin_, std::move(callback)};
  auto end = [](PJRT_Error* error, void* argument) {
    std::unique_ptr<Waiter> waiter(static_cast<Waiter*>(argument));
    if (error) waiter->plugin.discard(error);
    waiter->callback();
  };
  PJRT_CALL(plugin_, Event_OnReady, .event = event.get(), .callback = end, .user_arg = waiter);
}

Event Client::readiness(PJRT_Buffer* buffer) const {
  return own(PJRT_CALL(plugin_, Buffer_ReadyEvent, .buffer = buffer).event);
}

}  // namespace systolic::pjrt
