#include "runtime/verifier.h"

#include <atomic>
#include <mutex>

#include "base/error.h"
#include "base/settings.h"

namespace systolic::runtime {
namespace {

struct Scope {
  const pjrt::Topology* topology;
  std::vector<pjrt::Report> reports;
};

std::mutex mutex;
std::vector<Scope> scopes;
std::atomic<bool> any_scope;

}  // namespace

const pjrt::Topology* verification_target() {
  if (std::lock_guard lock(mutex); !scopes.empty()) return scopes.back().topology;
  return settings().verify.empty() ? nullptr : &pjrt::Topology::named(settings().verify);
}

bool is_verifying() { return any_scope || !settings().verify.empty(); }

void begin_verification(const std::string& topology) {
  const pjrt::Topology& target = pjrt::Topology::named(topology);
  std::lock_guard lock(mutex);
  scopes.push_back({&target, {}});
  any_scope = true;
}

std::vector<pjrt::Report> end_verification() {
  std::lock_guard lock(mutex);
  require(!scopes.empty(), "no verification is under way");
  std::vector<pjrt::Report> reports = std::move(scopes.back().reports);
  scopes.pop_back();
  any_scope = !scopes.empty();
  return reports;
}

void note_verified_launch(const pjrt::Report& report) {
  std::lock_guard lock(mutex);
  if (!scopes.empty()) scopes.back().reports.push_back(report);
}

}  // namespace systolic::runtime
