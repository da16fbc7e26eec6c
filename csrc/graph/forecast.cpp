#include "graph/forecast.h"

#include "graph/schedule.h"

namespace systolic::graph {
namespace {

constexpr size_t kFewestPrograms = 8, kMostPrograms = 4096;
constexpr int kMostMisses = 3;

Digest kernels_of(std::span<const Node> nodes) {
  Digest digest;
  for (const Node& node : nodes) digest.add(node.kernel->skeleton);
  return digest;
}

}  // namespace

void Forecast::note(const Segment& segment) {
  if (launched_.size() < kMostPrograms)
    launched_.push_back({segment.nodes.size(), segment.kernels, segment.outline});
}

void Forecast::end_cut(bool was_read) {
  if (!was_read) expected_.clear();
  if (was_read && launched_.size() >= kFewestPrograms) expected_.swap(launched_);
  launched_.clear();
  misses_ = has_begun_ = false;
  due_ = needed_for(0);
}

size_t Forecast::needed_for(size_t part) const {
  return part + 1 < expected_.size() ? expected_[part].count + expected_[part + 1].count : kNever;
}

std::vector<size_t> Forecast::ready(std::span<Node> nodes) {
  std::vector<size_t> ends;
  uint64_t pass = new_pass();
  for (size_t part = launched_.size(), begin = 0;; ++part) {
    due_ = needed_for(part);
    if (nodes.size() - begin < due_) return ends;
    const Part& next = expected_[part];
    if (Segment(nodes.subspan(begin, next.count), pass).outline != next.outline) {
      due_ = ++misses_ < kMostMisses ? nodes.size() - begin + due_ : kNever;
      return ends;
    }
    has_begun_ = true;
    ends.push_back(begin += next.count);
  }
}

std::vector<size_t> Forecast::remaining_ends(std::span<const Node> nodes) const {
  std::vector<size_t> ends;
  size_t begin = 0;
  for (size_t part = launched_.size(); has_begun_ && part + 1 < expected_.size(); ++part) {
    const Part& next = expected_[part];
    if (nodes.size() - begin < next.count || kernels_of(nodes.subspan(begin, next.count)) != next.kernels)
      break;
    ends.push_back(begin += next.count);
  }
  for (size_t end : program_ends(nodes.subspan(begin))) ends.push_back(begin + end);
  return ends;
}

}  // namespace systolic::graph
