// Puts the device's work in torch.profiler's traces: the host's part as ranges beside PyTorch's own, and the
// device's on rows of its own.
#pragma once

namespace systolic::profiler {

void register_profiler();

}  // namespace systolic::profiler
