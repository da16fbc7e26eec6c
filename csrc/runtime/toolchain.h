// Everything besides a program that decides what it compiles to.
#pragma once

#include "base/digest.h"
#include "pjrt/client.h"

namespace systolic::runtime {

// Covers this library's build, the plugin's build, the target with its CPU features, the compile options, and
// the flags that XLA takes from the environment.
// A topology tells all of it, so the key for a TPU can be made with no chip.
Digest toolchain_digest(const pjrt::Plugin& plugin, const std::string& platform,
                        const std::string& device_kind);

}  // namespace systolic::runtime
