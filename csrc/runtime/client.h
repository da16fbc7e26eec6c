// The process's one PJRT client, started on first use.
#pragma once

#include "pjrt/client.h"

namespace systolic::runtime {

// Throws if the plugin does not start, and tries again on the next call. Also throws in a forked child.
const pjrt::Client& client();
bool is_started();

// Starts the client only if the settings do not tell.
int device_count();

}  // namespace systolic::runtime
