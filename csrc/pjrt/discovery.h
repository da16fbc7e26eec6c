// Which plugin runs the programs.
#pragma once

#include <functional>
#include <string>

#include "pjrt/plugin.h"

namespace systolic::pjrt {

// What the Python package found on this machine. A path is empty if its distribution is not installed.
struct Machine {
  int tpu_chips = 0;
  std::string libtpu;
  std::string cpu_plugin;
  int local_ranks = 1;                       // The processes that a launcher has started on this host.
  std::function<void()> join_slice = [] {};  // Call before libtpu is started on chips.
};

inline Machine machine;

enum class Platform { Tpu, Cpu, Other };

// By SYSTOLIC_PLUGIN, or else by the hardware. Loads nothing.
Platform chosen_platform();

// Never gives the CPU plugin in place of a TPU that is there but does not work.
const Plugin& load_chosen_plugin();

// For its compiler, which needs no chip.
const Plugin& load_libtpu();

}  // namespace systolic::pjrt
