#include "lowering/conventions.h"

#include <algorithm>
#include <limits>

namespace systolic::lowering {

int64_t wrap(int64_t dim, int64_t rank) {
  rank = std::max<int64_t>(rank, 1);
  if (dim < -rank || dim >= rank) {
    fail(Fault::Index, "Dimension out of range (expected to be in range of [{}, {}], but got {})", -rank,
         rank - 1, dim);
  }
  return dim < 0 ? dim + rank : dim;
}

Dims reduced_dims(Value x, const Dims& dims) {
  Dims wrapped;
  for (int64_t dim : dims) {
    require(!contains(wrapped, wrap(dim, x.rank())), "dim {} appears multiple times in the list of dims",
            dim);
    wrapped.push_back(wrap(dim, x.rank()));
  }
  std::ranges::sort(wrapped);
  return dims.empty() || x.rank() == 0 ? range(0, x.rank()) : wrapped;
}

Value at_least_1d(Value x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

Dims per_dimension(const Dims& values, int64_t count) {
  require(values.size() == 1 || std::ssize(values) == count, "expected 1 or {} numbers, but got [{}]", count,
          listed(values));
  return values.size() == 1 ? Dims(count, values[0]) : values;
}

Value restored(Value reduced, const Dims& dims, bool keep) {
  if (!keep) return reduced;
  int64_t rank = reduced.rank() + std::ssize(dims);
  Dims sizes;
  for (int64_t dim = 0, next = 0; dim < rank; ++dim)
    sizes.push_back(contains(dims, dim) ? 1 : reduced.size(next++));
  return reshape(reduced, sizes);
}

Value sum(Value x, const Dims& dims, bool keep) { return restored(reduce(x, dims, Fold::Sum), dims, keep); }
Value mean(Value x, const Dims& dims, bool keep) {
  return sum(x, dims, keep) / product(pick(x.dims(), dims));
}
Value amax(Value x, const Dims& dims, bool keep) { return restored(reduce(x, dims, Fold::Max), dims, keep); }

Value sum_to(Value x, const Dims& dims) {
  int64_t leading = x.rank() - std::ssize(dims);
  Dims summed = range(0, leading);
  for (int64_t dim = leading; dim < x.rank(); ++dim) {
    if (dims[dim - leading] != x.size(dim)) summed.push_back(dim);
  }
  return reshape(sum(x, summed), dims);
}

Body extreme_with_index(bool largest) {
  return [largest](const Values& pairs) -> Values {
    Value a = pairs[0], i = pairs[1], b = pairs[2], j = pairs[3];
    Value better = largest ? a > b : a < b, tied = a == b;
    if (is_float(a.dtype())) {
      better = better | (is_nan(a) & ~is_nan(b));
      tied = tied | (is_nan(a) & is_nan(b));
    }
    Value first = better | (tied & (i < j));
    return {select(first, a, b), select(first, i, j)};
  };
}

void require_one_dtype(const Values& tensors) {
  for (Value tensor : tensors) {
    if (!tensor) continue;
    require(tensor.dtype() == tensors[0].dtype(), "expected tensors of one dtype, but got {} and {}",
            spelling(tensors[0].dtype()), spelling(tensor.dtype()));
  }
}

void require_floats(const Values& tensors) {
  require_one_dtype(tensors);
  require(is_float(tensors[0].dtype()), "expected floating-point tensors, but got {}",
          spelling(tensors[0].dtype()));
}

Value checked_index(Value index, int64_t size, bool counts_from_end, Fault fault,
                    const std::string& message) {
  require(index.dtype() == DType::I64 || index.dtype() == DType::I32, "indices must be int64 or int32");
  if (size > std::numeric_limits<int32_t>::max())
    decline("the indexed dimension is too long for 32-bit indices");
  if (index.numel() == 0) return index.to(DType::I32);
  if (size == 0) fail(fault, "an empty dimension cannot be indexed");
  Value valid = (index >= (counts_from_end ? -size : 0)) & (index < size);
  Context::current().check(select(valid, 0, index), fault, message);
  index = index.to(DType::I32);
  return select(valid, counts_from_end ? select(index < 0, index + size, index) : index, -1);
}

}  // namespace systolic::lowering
