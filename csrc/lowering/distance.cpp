// Distances between rows, with their gradients.
#include "lowering/conventions.h"

namespace systolic::lowering {
namespace {

// [..., rows of a, rows of b, columns]
Value differences(Value a, Value b) {
  require_floats({a, b});
  require(a.rank() >= 2 && b.rank() >= 2 && a.size(-1) == b.size(-1),
          "expected matrices with equal numbers of columns");
  return widen(unsqueeze(a, a.rank() - 1)) - widen(unsqueeze(b, b.rank() - 2));
}

Value length(Value difference, double order) {
  require(order >= 0, "p must be non-negative");
  return maximum(norm(difference, order, {difference.rank() - 1}), 0);
}

Value to_difference(Value grad, Value difference, double order, Value distance) {
  Value size = abs(difference), whole = as_coordinates(widen(distance));
  Value slope = order == 0          ? full_like(size, 0)
                : order == 1        ? full_like(size, 1)
                : std::isinf(order) ? (size == amax(size, {size.rank() - 1}, true)).to(size.dtype())
                : order == 2        ? size / whole
                                    : pow(size / whole, order - 1);
  return select(size == 0, 0, as_coordinates(widen(grad)) * sign(difference) * slope);
}

LOWER("_cdist_forward",
      [](Value a, Value b, double order) { return length(differences(a, b), order).to(a.dtype()); });
LOWER("_cdist_backward", [](Value grad, Value a, Value b, double order, Value distance) {
  Value each = to_difference(grad, differences(a, b), order, distance);
  return sum(each, {each.rank() - 2}).to(a.dtype());
});

// The two rows of each pair, in the order of the upper triangle.
std::pair<Value, Value> pairs_of(Value x) {
  require_floats({x});
  int64_t rows = x.size(0);
  require(x.rank() == 2, "pdist needs a matrix");
  if (rows * rows > highest(DType::I32).integer()) decline("there are too many pairs for 32-bit indices");
  Value row = iota({rows}, 0), starts = row * (2 * rows - 1 - row) / 2,
        pair = iota({rows * (rows - 1) / 2}, 0);
  Value first = search_sorted(starts, pair, true) - 1;
  return {first, pair - take(starts, first, 0) + first + 1};
}

LOWER("_pdist_forward", [](Value x, double order) {
  auto [first, second] = pairs_of(x);
  return length(take(widen(x), first, 0) - take(widen(x), second, 0), order).to(x.dtype());
});
LOWER("_pdist_backward", [](Value grad, Value x, double order, Value distance) {
  auto [first, second] = pairs_of(x);
  Value each = to_difference(grad, take(widen(x), first, 0) - take(widen(x), second, 0), order, distance);
  Value total = scatter(full(x.dims(), 0, each.dtype()), as_coordinates(first), each, {{0}}, Fold::Sum);
  return scatter(total, as_coordinates(second), -each, {{0}}, Fold::Sum).to(x.dtype());
});

}  // namespace
}  // namespace systolic::lowering
