#include "pjrt/topology.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <span>

#include "base/error.h"
#include "pjrt/discovery.h"
#include "pjrt/options.h"

namespace systolic::pjrt {

const Topology& Topology::named(const std::string& name) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::string, const Topology*>;
  std::lock_guard lock(mutex);
  const Topology*& topology = known[name];
  if (!topology) topology = new Topology(name);
  return *topology;
}

Topology::Topology(std::string name) : name_(std::move(name)), plugin_(load_libtpu()) {
  try {
    description_ = PJRT_CALL(plugin_, TopologyDescription_Create, .topology_name = name_.data(),
                             .topology_name_size = name_.size())
                       .topology;
  } catch (const Error& error) {
    fail(Fault::Value,
         "libtpu knows no TPU topology '{}' ({}). Give SYSTOLIC_VERIFY or torch.tpu.verify one such as "
         "v4:2x2x1, "
         "v5e:2x2, v5p:2x2x1, v6e:2x2 or tpu7x:2x2x1.",
         name_, error.what());
  }
  auto devices = PJRT_CALL(plugin_, TopologyDescription_GetDeviceDescriptions, .topology = description_);
  device_count_ = static_cast<int64_t>(devices.num_descriptions);
}

Report Topology::compile(const std::string& text, hlo::Dims replicas) const {
  require(std::ssize(replicas) <= device_count_, "it has {} devices, and a collective has {} ranks",
          device_count_, replicas.size());
  if (std::ranges::any_of(replicas, [&](int64_t id) { return id >= device_count_; }))
    replicas = hlo::range(0, std::ssize(replicas));
  PJRT_Program program = as_program(text);
  std::string options = compile_options("tpu", replicas);
  Owned<PJRT_Executable> executable(
      PJRT_CALL(plugin_, Compile, .topology = description_, .program = &program,
                .compile_options = options.data(), .compile_options_size = options.size())
          .executable,
      {&plugin_});
  auto memory = PJRT_CALL(plugin_, Executable_GetCompiledMemoryStats, .executable = executable.get());
  Report report{.argument_bytes = memory.argument_size_in_bytes,
                .output_bytes = memory.output_size_in_bytes,
                .aliased_bytes = memory.alias_size_in_bytes,
                .temporary_bytes = memory.temp_size_in_bytes,
                .peak_bytes = memory.peak_memory_in_bytes};
  auto costs = PJRT_CALL(plugin_, Executable_GetCostAnalysis, .executable = executable.get());
  for (const PJRT_NamedValue& cost : std::span(costs.properties, costs.num_properties)) {
    std::string_view key(cost.name, cost.name_size);
    if (key == "flops") report.flops = cost.float_value;
    if (key == "bytes accessed") report.bytes_accessed = cost.float_value;
  }
  return report;
}

}  // namespace systolic::pjrt
