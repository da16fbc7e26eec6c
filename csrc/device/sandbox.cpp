#include "device/sandbox.h"

#include "device/allocator.h"
#include "runtime/client.h"

namespace systolic::device {

Sandbox::Sandbox(std::function<void()> on_read) : rehearsal_(std::move(on_read)) {
  for (int device = 0; device < runtime::client().device_count(); ++device)
    limits_.push_back(runtime::memory(device).limit.exchange(std::numeric_limits<int64_t>::max()));
  for (graph::Graph* graph : graph::Graph::all())
    rehearsal_.adopt(pending_[graph] = graph->replace_pending({}));

  std::unordered_map<graph::ArrayRef, graph::ArrayRef> stand_ins;
  for_each_contents([&](Contents& contents) {
    regions_[contents.first_address] = contents.regions;
    for (Region& region : contents.regions) {
      if (!region.array) continue;
      graph::ArrayRef& stand_in = stand_ins[region.array];
      region.array = stand_in = stand_in ? stand_in : rehearsal_.stand_in(*region.array, contents.device);
    }
  });
}

Sandbox::~Sandbox() {
  for (graph::Graph* graph : graph::Graph::all()) graph->replace_pending(std::move(pending_[graph]));
  auto cause =
      std::make_shared<const Error>(Fault::Runtime, "It was made during a plan, which computes nothing.");
  for_each_contents([&](Contents& contents) {
    if (auto before = regions_.find(contents.first_address); before != regions_.end()) {
      contents.regions = std::move(before->second);
      return;
    }
    for (Region& region : contents.regions) {
      if (region.array) region.array->state = cause;
    }
  });
  for (int device = 0; int64_t limit : limits_) runtime::memory(device++).limit = limit;
}

}  // namespace systolic::device
