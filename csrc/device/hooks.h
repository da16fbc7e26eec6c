// Makes the device known to PyTorch.
#pragma once

namespace systolic::device {

// Registers the allocator, the guard and the hooks. Loads no plugin and starts no thread.
void register_device();

}  // namespace systolic::device
