#include "graph/family.h"

#include <utility>

#include "base/digest.h"

namespace systolic::graph {

std::vector<uint64_t> Family::observe(const hlo::Dims& numbers) {
  std::lock_guard lock(mutex_);
  if (first_.empty()) first_ = numbers;
  if (marks_.empty() && numbers == first_) return {};
  marks_.resize(numbers.size());
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (marks_[i] == 0 && numbers[i] == first_[i]) continue;
    marks_[i] = Digest().add(marks_[i]).add(first_[i]).add(numbers[i]).word() | 1;
  }
  return marks_;
}

bool Family::grants_exact(int64_t uses) {
  std::lock_guard lock(mutex_);
  if (uses < uses_before_exact_) return false;
  uses_before_exact_ *= 2;
  return true;
}

int64_t Family::count_use(uint64_t cut) {
  std::lock_guard lock(mutex_);
  return uses_ += std::exchange(last_cut_, cut) != cut;
}

}  // namespace systolic::graph
