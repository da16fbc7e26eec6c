// Copying, joining, padding and reordering.
#include <algorithm>

#include "lowering/conventions.h"

namespace systolic::lowering {
namespace {

LOWER_SPATIAL("cat", [](Values parts, int64_t dim) {
  require(!parts.empty(), "torch.cat(): expected a non-empty list of Tensors");
  DType dtype = Context::current().common_dtype();
  // PyTorch lets an empty vector stand beside tensors of any shape.
  std::erase_if(parts, [](Value part) { return part.dims() == Dims{0}; });
  for (Value& part : parts) part = part.to(dtype);
  return parts.empty() ? full({0}, 0, dtype) : concatenate(parts, wrap(dim, parts[0].rank()));
});

LOWER_SPATIAL("constant_pad_nd", [](Value x, const Dims& amounts, const Scalar& fill) {
  require(amounts.size() % 2 == 0 && std::ssize(amounts) <= 2 * x.rank(),
          "the padding does not fit the input's dimensions");
  Value value = fill.as(x.dtype());
  for (int64_t i = 0; i < std::ssize(amounts); i += 2)
    x = pad(x, value, x.rank() - 1 - i / 2, amounts[i], amounts[i + 1]);
  return x;
});

LOWER_ALIKE("flip",
            [](Value x, const Dims& dims) { return dims.empty() ? x : reverse(x, reduced_dims(x, dims)); });

LOWER("repeat", [](Value x, const Dims& repeats) {
  require(std::ssize(repeats) >= x.rank(), "there are fewer repeats than dimensions");
  Dims sizes = joined(Dims(repeats.size() - x.rank(), 1), x.dims()), split, positions, whole;
  for (size_t i = 0; i < sizes.size(); ++i) {
    split = joined(split, {repeats[i], sizes[i]});
    positions.push_back(std::ssize(split) - 1);
    whole.push_back(repeats[i] * sizes[i]);
  }
  return reshape(broadcast(reshape(x, sizes), split, positions), whole);
});

// How far each element is above the main diagonal, less `diagonal`.
Value above(Value x, int64_t diagonal) {
  require(x.rank() >= 2, "the input must have at least 2 dimensions");
  return iota(x.dims(), x.rank() - 1) - iota(x.dims(), x.rank() - 2) -
         std::clamp(diagonal, -x.size(-2), x.size(-1));
}

LOWER("tril", [](Value x, int64_t diagonal) { return select(above(x, diagonal) <= 0, x, 0); });
LOWER("triu", [](Value x, int64_t diagonal) { return select(above(x, diagonal) >= 0, x, 0); });

}  // namespace
}  // namespace systolic::lowering
