// Sorting and searching.
#include "lowering/conventions.h"

namespace systolic::lowering {
namespace {

// Integers that are ordered as PyTorch orders `x`: NaN last, and the two zeros equal.
Value sort_key(Value x) {
  require(!is_complex(x.dtype()), "complex numbers have no order");
  if (!is_float(x.dtype())) return x;
  DType integer = x.dtype() == DType::F64 ? DType::I64 : DType::I32;
  Value bits = bitcast(widen(x), integer), magnitude = bits & highest(integer);
  return select(is_nan(x), highest(integer), select(bits < 0, -magnitude, magnitude));
}

Values sorted(Value x, int64_t dim, bool descending) {
  dim = wrap(dim, x.rank());
  Value key = sort_key(x);
  if (x.rank() == 0) return {x, constant(0, DType::I64)};
  Values all = sort({descending ? ~key : key, x, iota(x.dims(), dim)}, dim);
  return {all[1], all[2].to(DType::I64)};
}

LOWER_ALIKE("sort.stable",
            [](Value x, Unused, int64_t dim, bool descending) { return sorted(x, dim, descending); });

LOWER("topk", [](Value x, int64_t count, int64_t dim, bool largest) {
  dim = wrap(dim, x.rank());
  require(count >= 0 && count <= at_least_1d(x).size(dim) && x.dtype() != DType::Bool,
          "selected index k out of range");
  Values all = sorted(x, dim, largest);
  return x.rank() == 0 ? all : Values{slice(all[0], dim, 0, count), slice(all[1], dim, 0, count)};
});

LOWER("isin.Tensor_Tensor", [](Value x, Value set, Unused, bool invert) {
  if (x.dtype() != set.dtype()) decline("the dtypes differ");
  require(x.dtype() != DType::Bool && !is_complex(x.dtype()), "isin needs real numbers");
  Value found = reduce(unsqueeze(x, x.rank()) == reshape(set, {set.numel()}), {x.rank()}, Fold::Max);
  return invert ? ~found : found;
});

}  // namespace
}  // namespace systolic::lowering
