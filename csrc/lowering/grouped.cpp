// Products in which each group of rows, columns or terms has a matrix of its own, as a mixture of experts
// has.
#include "lowering/conventions.h"

namespace systolic::lowering {
namespace {

// `x` for each group along a new first dimension, with zeros where `dim` is outside that group.
Value by_group(Value x, int64_t dim, Value ends) {
  Dims dims = joined({ends.size(0)}, x.dims());
  Value begins = slice(pad(ends, constant(0, ends.dtype()), 0, 1, 0), 0, 0, ends.size(0)),
        place = iota(dims, dim + 1);
  return select((place >= broadcast(begins, dims, {0})) & (place < broadcast(ends, dims, {0})),
                broadcast(x, dims), 0);
}

// The CPU plugin has no ragged product, so every group meets every row. The offsets stay on the device.
LOWER("_grouped_mm", [](Value a, Value b, Value ends, Value bias, std::optional<DType> dtype) {
  require_floats({a, b});
  require(a.rank() >= 2 && a.rank() <= 3 && b.rank() >= 2 && b.rank() <= 3,
          "expected matrices, or batches of them");
  require(!bias && dtype.value_or(a.dtype()) == a.dtype(), "a bias or another dtype is not supported");
  require(a.rank() + b.rank() == 6 ? !ends : ends && ends.rank() == 1 && ends.dtype() == DType::I32,
          "offsets must be an int32 vector, and are for matrices alone");
  Contraction batched{{2}, {1}, {0}, {0}}, summed{{0, 2}, {0, 1}};
  auto product = [&](Value x, Value y, const Contraction& contraction) {
    return dot(x, y, contraction, Context::current().precision()).to(a.dtype());
  };
  if (!ends) return product(a, b, batched);
  if (b.rank() == 3) return product(by_group(a, 0, ends), b, summed);
  if (a.rank() == 3) return product(a, by_group(b, 1, ends), summed);
  return product(by_group(a, 1, ends), by_group(b, 0, ends), batched);
});

}  // namespace
}  // namespace systolic::lowering
