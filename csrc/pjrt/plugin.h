// A loaded PJRT plugin, and the one way to call it.
#pragma once

#include <pjrt_c_api.h>

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

namespace systolic::pjrt {

// Plugins are never unloaded: their threads outlive any use of them.
class Plugin {
 public:
  // Loads and initializes the library at `path`, once per process.
  static const Plugin& load(const std::string& path);

  const std::string& path() const { return path_; }

  void discard(PJRT_Error* error) const;
  // Null if the plugin has none of that type.
  const PJRT_Extension_Base* extension(PJRT_Extension_Type type) const;

  // Use PJRT_CALL.
  template <class Args, class Entry>
  Args call(const char* name, size_t offset, Entry* PJRT_Api::* entry, size_t size, Args args) const {
    args.struct_size = size;
    // An older plugin has a shorter table.
    if (offset >= api_->struct_size || !(api_->*entry)) missing(name);
    if (PJRT_Error* error = (api_->*entry)(&args)) raise(error);
    return args;
  }

 private:
  explicit Plugin(std::string path);
  [[noreturn]] void missing(const char* name) const;
  [[noreturn]] void raise(PJRT_Error* error) const;

  std::string path_;
  const PJRT_Api* api_ = nullptr;
};

// Calls PJRT_<name> with the given fields, throws its error if any, and returns the filled arguments.
#define PJRT_CALL(plugin, name, ...)                                                    \
  (plugin).call("PJRT_" #name, offsetof(PJRT_Api, PJRT_##name), &PJRT_Api::PJRT_##name, \
                PJRT_##name##_Args_STRUCT_SIZE, PJRT_##name##_Args{__VA_ARGS__})

// A forked child has none of a plugin's threads, so it must not call into it, not even to free.
bool in_forked_child();

// Destroys what a plugin made.
struct Release {
  const Plugin* plugin = nullptr;
  void operator()(PJRT_Buffer* buffer) const noexcept;
  void operator()(PJRT_Event* event) const noexcept;
  void operator()(PJRT_Executable* executable) const noexcept;
  void operator()(PJRT_LoadedExecutable* executable) const noexcept;
};

template <class T>
using Owned = std::unique_ptr<T, Release>;

std::string serialized(const Owned<PJRT_Executable>& executable);

// StableHLO text as the C API takes it. The text must outlive the result.
PJRT_Program as_program(const std::string& text);

}  // namespace systolic::pjrt
