// Everything besides a program that decides what it compiles to.
#pragma once

#include "base/digest.h"
#include "pjrt/client.h"

namespace systolic::runtime {

// Covers this library's build, the plugin's build, the target with its CPU features, the compile options, and
// the flags that XLA takes from the environment.
Digest toolchain_digest(const pjrt::Client& client);

}  // namespace systolic::runtime
