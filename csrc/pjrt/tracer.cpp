#include "pjrt/tracer.h"

#include "base/error.h"

namespace systolic::pjrt {
namespace {

// The extension's header is in no wheel, so its ABI is declared here.
struct OfError {
  size_t size = sizeof(OfError);
  void* reserved = nullptr;
  void* error;
  const char* message = nullptr;
  size_t message_size = 0;
};

struct Creation {
  size_t size = sizeof(Creation);
  const char* options;
  size_t options_size;
  void* handle = nullptr;
};

struct OfHandle {
  size_t size = sizeof(OfHandle);
  void* handle;
};

struct Collection {
  size_t size = sizeof(Collection);
  void* handle;
  const char* bytes = nullptr;
  size_t byte_count = 0;
};

}  // namespace

struct Tracer::Api {
  size_t size;
  void* reserved;
  void (*destroy_error)(OfError*);
  void (*describe_error)(OfError*);
  void* error_code;
  void* (*create)(Creation*);
  void* (*destroy)(OfHandle*);
  void* (*start)(OfHandle*);
  void* (*stop)(OfHandle*);
  void* (*collect)(Collection*);
};

std::unique_ptr<Tracer> Tracer::start(const Plugin& plugin) {
  struct Extension {
    PJRT_Extension_Base base;
    const Api* api;
  };
  const auto* extension = reinterpret_cast<const Extension*>(plugin.extension(PJRT_Extension_Type_Profiler));
  if (!extension || !extension->api) return nullptr;

  // ProfileOptions of version 1, with the host's tracer at level 2, the device's at 1, and the programs' HLO.
  constexpr std::string_view kOptions = "\x10\x02\x18\x01\x28\x01\x38\x01";
  std::unique_ptr<Tracer> tracer(new Tracer(*extension->api));
  Creation creation{.options = kOptions.data(), .options_size = kOptions.size()};
  tracer->check(tracer->api_.create(&creation));
  OfHandle own{.handle = tracer->handle_ = creation.handle};
  tracer->check(tracer->api_.start(&own));
  return tracer;
}

Tracer::~Tracer() {
  OfHandle own{.handle = handle_};
  if (handle_) api_.destroy(&own);
}

std::string Tracer::stop() {
  OfHandle own{.handle = handle_};
  check(api_.stop(&own));
  Collection collection{.handle = handle_};
  check(api_.collect(&collection));
  // The size that it gives is one too many.
  return collection.byte_count ? std::string(collection.bytes, collection.byte_count - 1) : "";
}

void Tracer::check(void* error) const {
  if (!error) return;
  OfError about{.error = error};
  api_.describe_error(&about);
  std::string message(about.message, about.message_size);
  api_.destroy_error(&about);
  throw Error(Fault::Runtime, message);
}

}  // namespace systolic::pjrt
