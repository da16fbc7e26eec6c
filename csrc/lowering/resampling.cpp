// Interpolation and adaptive average pooling, with their gradients. Each acts on one dimension at a time.
#include <algorithm>

#include "lowering/conventions.h"

namespace systolic::lowering {
namespace {

// For each output position, [outputs, taps]: the input positions that it reads, and their weights.
struct Taps {
  Value positions, weights;
};

struct Axis {
  int64_t inputs, outputs;
  DType dtype;
  bool aligns_corners;
  double scale;  // Zero if the user gave a size.

  // How far apart the outputs lie on the input.
  double step() const {
    if (aligns_corners)
      return outputs > 1 ? static_cast<double>(inputs - 1) / static_cast<double>(outputs - 1) : 0;
    return scale > 0 ? 1 / scale : static_cast<double>(inputs) / static_cast<double>(outputs);
  }
};

using Method = Taps (*)(const Axis&);

Taps nearest(const Axis& axis) {
  Value output = iota({axis.outputs, 1}, 0);
  Value position = axis.outputs == axis.inputs       ? output
                   : axis.outputs == 2 * axis.inputs ? output / 2
                                                     : (output.to(DType::F32) * axis.step()).to(DType::I32);
  return {minimum(position, axis.inputs - 1), full(output.dims(), 1, axis.dtype)};
}

Taps linear(const Axis& axis) {
  Value output = iota({axis.outputs, 2}, 0, axis.dtype), tap = iota({axis.outputs, 2}, 1);
  Value source = axis.outputs == axis.inputs ? output
                 : axis.aligns_corners       ? output * axis.step()
                                             : maximum((output + 0.5) * axis.step() - 0.5, 0);
  Value left = minimum(floor(source), axis.inputs - 1), share = minimum(source - left, 1);
  return {minimum(left.to(DType::I32) + tap, axis.inputs - 1), select(tap == 0, 1 - share, share)};
}

Taps average(const Axis& axis) {
  if (axis.inputs * (axis.outputs + 1) > highest(DType::I32).integer()) decline("a dimension is too long");
  Dims dims{axis.outputs, axis.inputs / axis.outputs + (axis.inputs % axis.outputs ? 2 : 0)};
  Value output = iota(dims, 0), first = output * axis.inputs / axis.outputs;
  Value end = ((output + 1) * axis.inputs + (axis.outputs - 1)) / axis.outputs,
        position = first + iota(dims, 1);
  return {minimum(position, end - 1), select(position < end, 1 / (end - first).to(axis.dtype), 0)};
}

Value weighted(Value x, const Taps& taps, int64_t dim) {
  Value weights = broadcast(taps.weights, x.dims(), {dim, dim + 1});
  return select(weights == 0, 0, x * weights);
}

// Resamples the last dimensions of `x` to `sizes`. As a gradient, it goes back to `sizes` from those of `x`.
Value resample(Value x, const Dims& sizes, Method method, bool is_gradient, bool aligns_corners = false,
               const std::vector<double>& scales = {0, 0, 0}) {
  require_floats({x});
  int64_t first = x.rank() - std::ssize(sizes);
  require(first == 2 || (first == 1 && method == average), "the input has the wrong number of dimensions");
  Value y = widen(x);
  for (int64_t dim = first; dim < x.rank(); ++dim) {
    int64_t size = sizes[dim - first];
    require(size > 0 && x.size(dim) > 0 && x.size(1) > 0, "sizes must be positive");
    Axis axis{x.size(dim), size, y.dtype(), aligns_corners, scales.at(dim - first)};
    if (is_gradient) std::swap(axis.inputs, axis.outputs);
    Taps taps = method(axis);
    if (!is_gradient) {
      y = sum(weighted(take(y, taps.positions, dim), taps, dim), {dim + 1});
      continue;
    }
    Value spread = unsqueeze(y, dim + 1);
    spread = weighted(broadcast(spread, replaced(spread.dims(), dim + 1, taps.positions.size(1))), taps, dim);
    y = scatter(full(replaced(y.dims(), dim, size), 0, y.dtype()), unsqueeze(taps.positions, 2), spread,
                {{dim}, dim}, Fold::Sum);
  }
  return y.to(x.dtype());
}

LOWER_SPATIAL("upsample_nearest1d upsample_nearest2d upsample_nearest3d",
              [](Value x, const Dims& sizes, double a, double b, double c) {
                return resample(x, sizes, nearest, false, false, {a, b, c});
              });
LOWER_SPATIAL("upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward",
              [](Value grad, Unused, const Dims& input, double a, double b, double c) {
                return resample(grad, without(input, {0, 1}), nearest, true, false, {a, b, c});
              });
LOWER_SPATIAL("upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
              [](Value x, const Dims& sizes, bool aligns, double a, double b, double c) {
                return resample(x, sizes, linear, false, aligns, {a, b, c});
              });
LOWER_SPATIAL("upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward",
              [](Value grad, Unused, const Dims& input, bool aligns, double a, double b, double c) {
                return resample(grad, without(input, {0, 1}), linear, true, aligns, {a, b, c});
              });

template <int64_t count>
Value adaptive_avg_pool_backward(Value grad, Value x) {
  return resample(grad, pick(x.dims(), range(x.rank() - count, x.rank())), average, true);
}

LOWER_SPATIAL("_adaptive_avg_pool2d _adaptive_avg_pool3d",
              [](Value x, const Dims& sizes) { return resample(x, sizes, average, false); });
LOWER_SPATIAL("_adaptive_avg_pool2d_backward", adaptive_avg_pool_backward<2>);
LOWER_SPATIAL("_adaptive_avg_pool3d_backward", adaptive_avg_pool_backward<3>);

}  // namespace
}  // namespace systolic::lowering
