// Discrete Fourier transforms, one dimension at a time.
#include <algorithm>

#include "hlo/algorithms.h"
#include "lowering/conventions.h"

namespace systolic::lowering {
namespace {

Value along(Value x, int64_t dim, Fourier kind, int64_t length) {
  require(length > 0 && widened(x.dtype()) == x.dtype() && is_inexact(x.dtype()) &&
              is_complex(x.dtype()) == (kind != Fourier::FromReal),
          "the signal is empty, or of the wrong dtype");
  return move_dim(fourier(move_dim(x, dim, x.rank() - 1), kind, length), x.rank() - 1, dim);
}

Value along_all(Value x, const Dims& dims, Fourier kind) {
  for (int64_t dim : dims) x = along(x, dim, kind, x.size(dim));
  return x;
}

// ATen's normalizations divide by the signal's size to the power of 0, 1/2 and 1. XLA's inverses have already
// divided by it.
Value normalized(Value y, const Dims& sizes, int64_t normalization, bool is_inverse) {
  double power = (is_inverse ? 1 : 0) - static_cast<double>(normalization) / 2;
  return power == 0 ? y : y * std::pow(static_cast<double>(product(sizes)), power);
}

// The CPU makes the transformed dimensions the innermost, and of those the one that it halves.
Value laid_out(Value y, Dims dims, bool halves) {
  std::sort(dims.begin(), dims.end() - halves);
  Context::current().lay_out(y, joined(without(range(0, y.rank()), dims), dims));
  return y;
}

Dims all_but_last(const Dims& dims) {
  require(!dims.empty(), "there is no dimension to transform");
  return {dims.begin(), dims.end() - 1};
}

LOWER("_fft_c2c", [](Value x, const Dims& dims, int64_t normalization, bool forward) {
  Value y = along_all(x, dims, forward ? Fourier::Forward : Fourier::Inverse);
  return laid_out(normalized(y, pick(x.dims(), dims), normalization, !forward), dims, false);
});

LOWER("_fft_r2c", [](Value x, const Dims& dims, int64_t normalization, bool is_one_sided) {
  require_floats({x});
  Dims others = all_but_last(dims);
  Value y = is_one_sided ? along(x, dims.back(), Fourier::FromReal, x.size(dims.back()))
                         : along(complex(x, constant(0, x.dtype())), dims.back(), Fourier::Forward,
                                 x.size(dims.back()));
  return laid_out(
      normalized(along_all(y, others, Fourier::Forward), pick(x.dims(), dims), normalization, false), dims,
      true);
});

LOWER("_fft_c2r", [](Value x, const Dims& dims, int64_t normalization, int64_t length) {
  Value y = along_all(x, all_but_last(dims), Fourier::Inverse);
  y = slice(y, dims.back(), 0, length / 2 + 1);
  // A real signal has no imaginary part at the two ends of its spectrum. Plugins differ in what they make of
  // one.
  Value frequency = iota(y.dims(), dims.back());
  y = complex(real(y), select((frequency == 0) | (2 * frequency == length), 0, imag(y)));
  y = along(y, dims.back(), Fourier::ToReal, length);
  return laid_out(normalized(y, pick(y.dims(), dims), normalization, true), {dims.back()}, true);
});

}  // namespace
}  // namespace systolic::lowering
