// The host's hooks, for CPython.
#pragma once

#include <string>
#include <vector>

namespace systolic::bindings {

// Frames whose files lie under one of `library_folders` are not the user's.
void install_host_hooks(std::vector<std::string> library_folders);

}  // namespace systolic::bindings
