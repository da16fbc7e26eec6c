#include "device/boundary.h"

#include <c10/util/Exception.h>

#include "base/host.h"

namespace systolic::device {

void rethrow_for_pytorch(const Error& error) {
  switch (error.fault()) {
    case Fault::Value: C10_THROW_ERROR(ValueError, error.what());
    case Fault::Index: C10_THROW_ERROR(IndexError, error.what());
    case Fault::Unsupported: C10_THROW_ERROR(NotImplementedError, error.what());
    case Fault::OutOfMemory: C10_THROW_ERROR(OutOfMemoryError, error.what());
    case Fault::LinAlg: C10_THROW_ERROR(LinAlgError, error.what());
    case Fault::Distributed: C10_THROW_ERROR(DistBackendError, error.what());
    default: C10_THROW_ERROR(Error, error.what());
  }
}

void emit_warnings() {
  for (const std::string& message : host::take_warnings()) TORCH_WARN(message);
}

}  // namespace systolic::device
