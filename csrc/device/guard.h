// The current device, and PyTorch's streams and events. A device runs its work in the order recorded, so its
// streams differ only in name.
#pragma once

#include <c10/core/Device.h>

namespace systolic::device {

c10::DeviceIndex current_device();
inline c10::DeviceIndex index_of(c10::Device device) {
  return device.has_index() ? device.index() : current_device();
}

// For PyTorch, which asks even in programs that never use the device and allows no error. One stands for a
// plugin that does not start, whose error is raised when the device is used.
c10::DeviceIndex device_count_or_one() noexcept;

void register_guard();

}  // namespace systolic::device
