#include "lowering/matrices.h"

#include <algorithm>

namespace systolic::lowering {

void require_matrices(const Values& matrices) {
  require_one_dtype(matrices);
  for (Value a : matrices) {
    require(a.rank() >= 2 && is_inexact(a.dtype()) && widened(a.dtype()) == a.dtype(),
            "expected a matrix of float32, float64 or complex numbers");
  }
}

void require_square(Value a) {
  require_matrices({a});
  require(a.size(-1) == a.size(-2), "expected square matrices");
}

Dims batch_of(Value a) { return pick(a.dims(), range(0, a.rank() - 2)); }

std::pair<Value, Value> with_one_batch(Value a, Value b) {
  Dims batch =
      broadcast_together({full(batch_of(a), 0, a.dtype()), full(batch_of(b), 0, a.dtype())})[0].dims();
  return {broadcast(a, joined(batch, {a.size(-2), a.size(-1)})),
          broadcast(b, joined(batch, {b.size(-2), b.size(-1)}))};
}

Value by_columns(Value a) {
  Context::current().lay_out(a, joined(range(0, a.rank() - 2), {a.rank() - 1, a.rank() - 2}));
  return a;
}

Value identity_like(Value a, int64_t rows, int64_t columns) {
  Value ones = (iota({rows, columns}, 0) == iota({rows, columns}, 1)).to(a.dtype());
  return broadcast(ones, joined(batch_of(a), {rows, columns}));
}

Value diagonal(Value a) {
  a = first_columns(a, std::min(a.size(-2), a.size(-1)));
  return sum(select(row_indices(a) == column_indices(a), a, 0), {a.rank() - 2});
}

Value matrix_product(Value a, Value b) {
  auto [left, right] = with_one_batch(a, b);
  Dims batch = range(0, left.rank() - 2);
  return dot(left, right, {{left.rank() - 1}, {left.rank() - 2}, batch, batch}, Precision::Highest);
}

Value solved(Value a, Value b, Triangle triangle, bool left) {
  require_matrices({a, b});
  require(a.size(-1) == a.size(-2) && a.size(-1) == b.size(left ? -2 : -1),
          "the matrices' sizes do not agree");
  std::tie(a, b) = with_one_batch(a, b);
  return b.numel() == 0 ? b : solve_triangular(a, b, triangle, left);
}

Value orthogonal_factor(Value reflectors, Value scales, int64_t columns) {
  if (scales.numel() == 0) return identity_like(reflectors, reflectors.size(-2), columns);
  Value zero = constant(0, reflectors.dtype());
  return householder_product(pad(reflectors, zero, reflectors.rank() - 1, 0, columns - reflectors.size(-1)),
                             scales);
}

Lu lu_factor(Value a, bool pivots) {
  require_matrices({a});
  int64_t down = a.rank() - 2, across = down + 1, steps = std::min(a.size(down), a.size(across));
  Value swaps = full(joined(batch_of(a), {steps}), 0, DType::I32);
  if (a.numel() == 0) return {a, swaps, full(batch_of(a), 0, DType::I32)};
  Values done = repeat(steps, {a, swaps}, [&](Value k, const Values& state) -> Values {
    Value x = state[0], row = row_indices(x), column = column_indices(x);
    Value candidates = dynamic_slice(x, across, k, 1), place = row_indices(candidates);
    Value size = is_complex(x.dtype()) ? abs(real(candidates)) + abs(imag(candidates)) : abs(candidates);
    Value best = reduce({select(pivots ? place >= k : place == k, size, -1), place},
                        {-1, highest(DType::I32)}, {down}, extreme_with_index(true))[1];
    Value is_best = row == unsqueeze(best, down), leading = sum(select(is_best, x, 0), {down}, true);
    x = select(row == k, leading, select(is_best, dynamic_slice(x, down, k, 1), x));
    Value pivot = dynamic_slice(leading, across, k, 1);
    Value factors = dynamic_slice(x, across, k, 1) / select(pivot == 0, 1, pivot);
    x = select((row > k) & (column >= k), select(column == k, factors, x - factors * leading), x);
    return {x, dynamic_update(state[1], best + 1, down, k)};
  });
  Value first_zero =
      reduce(select(diagonal(done[0]) == 0, iota(swaps.dims(), down), steps), {down}, Fold::Min);
  return {done[0], done[1], select(first_zero == steps, 0, first_zero + 1)};
}

Value row_order(Value pivots, int64_t rows) {
  require(pivots.dtype() == DType::I32 && pivots.rank() > 0, "pivots must be int32");
  int64_t last = pivots.rank() - 1;
  Value start = iota(replaced(pivots.dims(), last, rows), last);
  if (pivots.numel() == 0) return start;
  Context::current().check((pivots < 1) | (pivots > rows), Fault::Runtime,
                           "Pivots must all be between 1 and the number of rows");
  return repeat(pivots.size(last), {start}, [&](Value k, const Values& state) -> Values {
    Value order = state[0], place = iota(order.dims(), last);
    Value is_other = place == dynamic_slice(pivots, last, k, 1) - 1;
    Value other = sum(select(is_other, order, 0), {last}, true);
    return {select(place == k, other, select(is_other, dynamic_slice(order, last, k, 1), order))};
  })[0];
}

Value checked_info(Value info, bool checks, const std::string& message) {
  if (checks) Context::current().check(info, Fault::LinAlg, message);
  return info;
}

}  // namespace systolic::lowering
