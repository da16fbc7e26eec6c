#include "pjrt/plugin.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>

#include "base/error.h"

namespace systolic::pjrt {
namespace {

std::atomic<bool> forked;

template <class Destroy>
void destroy(Destroy&& call) noexcept {
  if (forked) return;
  try {
    call();
  } catch (const Error&) {
    // A plugin that cannot free something has leaked it; there is nobody to tell.
  }
}

}  // namespace

const Plugin& Plugin::load(const std::string& path) {
  static std::mutex mutex;
  static auto& loaded = *new std::map<std::string, const Plugin*>;
  std::error_code ignored;
  std::string resolved = std::filesystem::weakly_canonical(std::filesystem::absolute(path), ignored);
  std::lock_guard lock(mutex);
  const Plugin*& plugin = loaded[resolved];
  if (!plugin) {
    plugin = new Plugin(resolved);
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
  }
  return *plugin;
}

Plugin::Plugin(std::string path) : path_(std::move(path)) {
  void* library = dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) fail(Fault::Runtime, "it cannot be loaded ({})", dlerror());
  auto get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"));
  require(get_api != nullptr, "it is not a PJRT plugin (it has no GetPjrtApi)");
  api_ = get_api();
  require(api_ != nullptr, "its GetPjrtApi returned nothing");
  require(api_->pjrt_api_version.major_version == PJRT_API_MAJOR,
          "it has PJRT API {}.{}, and Systolic needs {}.x", api_->pjrt_api_version.major_version,
          api_->pjrt_api_version.minor_version, PJRT_API_MAJOR);
  PJRT_CALL(*this, Plugin_Initialize);
}

void Plugin::missing(const char* name) const { fail(Fault::Runtime, "{} does not provide {}", path_, name); }

const PJRT_Extension_Base* Plugin::extension(PJRT_Extension_Type type) const {
  const PJRT_Extension_Base* found = api_->extension_start;
  while (found && found->type != type) found = found->next;
  return found;
}

void Plugin::discard(PJRT_Error* error) const {
  PJRT_Error_Destroy_Args destroy{.struct_size = PJRT_Error_Destroy_Args_STRUCT_SIZE, .error = error};
  api_->PJRT_Error_Destroy(&destroy);
}

void Plugin::raise(PJRT_Error* error) const {
  PJRT_Error_Message_Args message{.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE, .error = error};
  api_->PJRT_Error_Message(&message);
  std::string text(message.message, message.message_size);
  PJRT_Error_GetCode_Args code{.struct_size = PJRT_Error_GetCode_Args_STRUCT_SIZE, .error = error};
  bool exhausted = !api_->PJRT_Error_GetCode(&code) && code.code == PJRT_Error_Code_RESOURCE_EXHAUSTED;
  exhausted |= text.find("Out of memory") != std::string::npos;  // The CPU plugin gives it no such code.
  discard(error);
  throw Error(exhausted ? Fault::OutOfMemory : Fault::Runtime, text);
}

bool in_forked_child() { return forked; }

void Release::operator()(PJRT_Buffer* buffer) const noexcept {
  destroy([&] { PJRT_CALL(*plugin, Buffer_Destroy, .buffer = buffer); });
}
void Release::operator()(PJRT_Event* event) const noexcept {
  destroy([&] { PJRT_CALL(*plugin, Event_Destroy, .event = event); });
}
void Release::operator()(PJRT_Executable* executable) const noexcept {
  destroy([&] { PJRT_CALL(*plugin, Executable_Destroy, .executable = executable); });
}
void Release::operator()(PJRT_LoadedExecutable* executable) const noexcept {
  destroy([&] { PJRT_CALL(*plugin, LoadedExecutable_Destroy, .executable = executable); });
}

std::string serialized(const Owned<PJRT_Executable>& executable) {
  auto made =
      PJRT_CALL(*executable.get_deleter().plugin, Executable_Serialize, .executable = executable.get());
  std::unique_ptr<PJRT_SerializedExecutable, void (*)(PJRT_SerializedExecutable*)> owner(
      made.serialized_executable, made.serialized_executable_deleter);
  return {made.serialized_bytes, made.serialized_bytes_size};
}

PJRT_Program as_program(const std::string& text) {
  constexpr std::string_view kFormat = "mlir";
  return {.struct_size = PJRT_Program_STRUCT_SIZE,
          .code = const_cast<char*>(text.data()),
          .code_size = text.size(),
          .format = kFormat.data(),
          .format_size = kFormat.size()};
}

}  // namespace systolic::pjrt
