// Filling a tensor, and ranges. PyTorch's own factories make an empty tensor and call these.
#include <algorithm>
#include <cmath>

#include "lowering/conventions.h"

namespace systolic::lowering {
namespace {

LOWER("zero_", [](Value x) { return full_like(x, 0); });
LOWER("fill_.Scalar fill_.Tensor",
      [](Value x, const Scalar& fill) { return broadcast(fill.as(x.dtype()), x.dims()); });

LOWER("arange.start_out", [](Number start, Number end, Number step, Value out) {
  DType dtype = out.dtype();
  double steps = std::ceil((end.real() - start.real()) / step.real());
  require((is_float(dtype) || is_integer(dtype)) && std::isfinite(steps) && steps < 9e18 &&
              (end.real() - start.real()) * step.real() >= 0,
          "the range has no end");
  auto count = static_cast<int64_t>(steps);
  if (dtype == DType::I64) {
    require(step.integer() != 0, "step must be nonzero");
    count =
        (end.integer() - start.integer() + step.integer() - (step.integer() > 0 ? 1 : -1)) / step.integer();
  }
  bool is_small = std::max({std::abs(start.real()), std::abs(end.real()), std::abs(step.real())}) < (1 << 30);
  DType wide = is_float(dtype) ? widened(dtype) : is_small ? DType::I32 : DType::I64;
  return (iota({count}, 0, wide) * step + start).to(dtype);
});

// Each half counts from its own end, so both ends are exact.
LOWER("linspace.out", [](const Scalar& first, const Scalar& last, int64_t count, Value out) {
  DType dtype = out.dtype(), wide = is_inexact(dtype) ? widened(dtype) : DType::F64;
  require(count >= 0 && (dtype != DType::Bool || count < 2), "the number of steps must be non-negative");
  Value start = first.as(dtype).to(wide), end = last.as(dtype).to(wide), place = iota({count}, 0);
  Value step = exact_quotient(end - start, std::max<int64_t>(count - 1, 1));
  return select(place < std::max<int64_t>(count / 2, 1), start + step * place.to(wide),
                end - step * (count - 1 - place).to(wide))
      .to(dtype);
});

LOWER("eye.m_out", [](int64_t rows, int64_t columns, Value out) {
  require(rows >= 0 && columns >= 0, "sizes cannot be negative");
  return (iota({rows, columns}, 0) == iota({rows, columns}, 1)).to(out.dtype());
});
LOWER("eye.out", [](int64_t size, Value out) {
  require(size >= 0, "sizes cannot be negative");
  return (iota({size, size}, 0) == iota({size, size}, 1)).to(out.dtype());
});

template <bool is_lower>
Value triangle_indices(int64_t rows, int64_t columns, int64_t offset, std::optional<DType> dtype) {
  constexpr int64_t kLargest = 1 << 15;
  if (std::min(rows, columns) <= 0 || std::max({rows, columns, offset, -offset}) > kLargest ||
      (dtype && dtype != DType::I64 && dtype != DType::I32))
    decline("the triangle is empty, huge or not of integers");
  int64_t count = 0;
  for (int64_t row = 0; row < rows; ++row) {
    int64_t edge = std::clamp<int64_t>(row + offset + is_lower, 0, columns);
    count += is_lower ? edge : columns - edge;
  }
  Value edge = clamp(iota({rows}, 0) + offset + is_lower, 0, columns), place = iota({1, count}, 1);
  Value ends = scan(is_lower ? edge : columns - edge, 0, Fold::Sum), row = search_sorted(ends, place, true);
  Value column = place + take(is_lower ? edge - ends : columns - ends, row, 0);
  return concatenate({row, column}, 0).to(dtype.value_or(DType::I64));
}
LOWER("tril_indices", triangle_indices<true>);
LOWER("triu_indices", triangle_indices<false>);

LOWER("_assert_async _assert_async.msg", [](Value x, const std::string& message) {
  require(x.numel() == 1, "Boolean value of a Tensor that is not one element is ambiguous");
  Context::current().check(
      x == 0, Fault::Runtime,
      message.empty() ? "Expected Tensor with single nonzero value, but got zero" : message);
  return Values();
});

}  // namespace
}  // namespace systolic::lowering
