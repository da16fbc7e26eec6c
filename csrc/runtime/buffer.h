// Device memory, and the account of it.
#pragma once

#include <atomic>
#include <cstddef>

#include "pjrt/client.h"

namespace systolic::runtime {

struct Usage {
  std::atomic<int64_t> bytes, peak_bytes;
};

// What the live buffers of a device hold. A running program's temporaries are not included.
Usage& usage(int device);

class Buffer {
 public:
  Buffer(pjrt::Buffer handle, std::shared_ptr<const hlo::Type> type, int device);
  Buffer(const Buffer&) = delete;
  ~Buffer();

  // Uploads row-major data of shape `dims` into the front of each dimension of `type`.
  static std::shared_ptr<Buffer> upload(const std::byte* data, const hlo::Dims& dims,
                                        std::shared_ptr<const hlo::Type> type, int device);
  // Waits, and writes the first `dims` elements of each dimension in row-major order.
  void download(std::byte* data, const hlo::Dims& dims) const;

  PJRT_Buffer* handle() const { return handle_.get(); }
  const std::shared_ptr<const hlo::Type>& type() const { return type_; }

 private:
  pjrt::Buffer handle_;
  std::shared_ptr<const hlo::Type> type_;
  int device_;
};

}  // namespace systolic::runtime
