// torch.Generator for the device. Its state is a seed and a count of the keys drawn from it, and lives on the
// host.
#pragma once

#include <ATen/core/Generator.h>

namespace systolic::device {

at::Generator new_generator(c10::DeviceIndex device);
const at::Generator& default_generator(c10::DeviceIndex device);

// Draws the key for one random operator, from the device's default generator if none is given.
uint64_t next_key(const std::optional<at::Generator>& generator, c10::DeviceIndex device);

}  // namespace systolic::device
