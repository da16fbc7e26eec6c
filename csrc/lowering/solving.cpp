// Linear systems and inverses.
#include "lowering/matrices.h"

namespace systolic::lowering {
namespace {

constexpr const char* kSingular = "The matrix is singular: diagonal element {} of its factor is zero.";

LOWER("linalg_solve_triangular", [](Value a, Value b, bool upper, bool left, bool unit) {
  return by_columns(solved(a, b, {!upper, unit}, left));
});
LOWER("triangular_solve", [](Value b, Value a, bool upper, bool transposes, bool unit) {
  require_matrices({a, b});
  return Values{by_columns(solved(transposes ? transposed(a) : a, b, {upper == transposes, unit})),
                by_columns(with_one_batch(a, b).first)};
});

Value cholesky_solve(Value b, Value factor, bool upper) {
  return by_columns(solved(factor, solved(factor, b, {!upper, false, upper}), {!upper, false, !upper}));
}

LOWER("_cholesky_solve_helper", cholesky_solve);
LOWER("cholesky_inverse", [](Value factor, bool upper) {
  require_square(factor);
  Value pivots = diagonal(factor);
  checked_info(select(pivots == 0, iota(pivots.dims(), pivots.rank() - 1) + 1, 0), true, kSingular);
  return cholesky_solve(identity_like(factor, factor.size(-1), factor.size(-1)), factor, upper);
});

Value lu_solve(Value factors, Value pivots, Value b, bool left, bool is_adjoint) {
  require_square(factors);
  require_matrices({factors, b});
  require(pivots.dims() == without(factors.dims(), {factors.rank() - 1}),
          "the pivots do not belong to the factors");
  if (!left) return adjoint(lu_solve(factors, pivots, adjoint(b), true, !is_adjoint));
  require(b.size(-2) == factors.size(-1), "the matrices' sizes do not agree");
  b = with_one_batch(factors, b).second;
  int64_t down = b.rank() - 2;
  Value order = as_coordinates(broadcast(row_order(pivots, b.size(down)), without(b.dims(), {down + 1})));
  Indexing rows{{down}, 0, range(0, down), range(0, down)};
  if (!is_adjoint) return solved(factors, solved(factors, gather(b, order, rows), {true, true}), {false});
  Value x = solved(factors, solved(factors, b, {false, false, true}), {true, true, true});
  return scatter(x, order, x, rows, std::nullopt);
}

LOWER("linalg_lu_solve", [](Value factors, Value pivots, Value b, bool left, bool is_adjoint) {
  Value x = lu_solve(factors, pivots, b, left, is_adjoint);
  return left ? by_columns(x) : x;
});
LOWER("_linalg_solve_ex", [](Value a, Value b, bool left, bool checks) {
  require_square(a);
  bool is_vector = b.rank() == 1 || b.dims() == without(a.dims(), {a.rank() - 1});
  require(left || !is_vector, "a vector cannot stand on the left");
  Lu lu = lu_factor(a);
  Value x = lu_solve(lu.factors, lu.pivots, is_vector ? unsqueeze(b, b.rank()) : b, left, false);
  if (is_vector) x = without_last(x);
  return Values{left && x.rank() > 1 ? by_columns(x) : x, by_columns(lu.factors), lu.pivots,
                checked_info(lu.info, checks, kSingular)};
});
LOWER("linalg_inv_ex", [](Value a, bool checks) {
  require_square(a);
  Lu lu = lu_factor(a);
  return Values{
      by_columns(lu_solve(lu.factors, lu.pivots, identity_like(a, a.size(-1), a.size(-1)), true, false)),
      checked_info(lu.info, checks, kSingular)};
});

}  // namespace
}  // namespace systolic::lowering
