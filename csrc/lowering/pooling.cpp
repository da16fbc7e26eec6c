// Max and average pooling over the last two or three dimensions, with their gradients.
#include "lowering/conventions.h"

namespace systolic::lowering {
namespace {

// Up to this many elements in a window, comparing beats scattering.
constexpr int64_t kLargestUnrolledWindow = 27;

Dims last_dims(Value x, int64_t count) {
  require((x.rank() == count + 1 || x.rank() == count + 2) && product(without(x.dims(), {0})) > 0 &&
              (x.size(0) > 0 || x.rank() == count + 2),
          "pooling in {} dimensions cannot take shape [{}]", count, listed(x.dims()));
  require(is_float(x.dtype()) || is_integer(x.dtype()), "pooling needs real numbers");
  return range(x.rank() - count, x.rank());
}

Window window_of(Value x, int64_t count, const Dims& size, const Dims& stride, const Dims& padding,
                 const Dims& dilation, bool ceil_mode) {
  Dims sizes = pick(x.dims(), last_dims(x, count));
  Window w{per_dimension(size, count),
           per_dimension(stride.empty() ? size : stride, count),
           per_dimension(padding, count),
           {},
           per_dimension(dilation, count)};
  for (int64_t i = 0; i < count; ++i) {
    int64_t reach = (w.size[i] - 1) * w.dilation[i] + 1, step = w.stride[i], pad = w.before[i];
    require(w.size[i] > 0 && step > 0 && pad >= 0 && pad <= w.size[i] / 2,
            "bad kernel size, stride or padding");
    int64_t room = sizes[i] + 2 * pad - reach + (ceil_mode ? step - 1 : 0), steps = room / step;
    require(room >= 0, "the output would be empty");
    if (ceil_mode && steps * step >= sizes[i] + pad) --steps;  // The last window must start on the input.
    w.after.push_back(std::max<int64_t>(steps * step + reach - sizes[i] - pad, 0));
  }
  return w;
}

// Each element's position within its plane.
Value plane_positions(Value x, int64_t count) {
  Dims dims = last_dims(x, count), plane = pick(x.dims(), dims);
  return broadcast(reshape(iota({product(plane)}, 0), plane), x.dims(), dims);
}

template <int64_t count>
Values max_pool(Value x, const Dims& size, const Dims& stride, const Dims& padding, const Dims& dilation,
                bool ceil_mode) {
  Window window = window_of(x, count, size, stride, padding, dilation, ceil_mode);
  Values best = reduce_window({x, plane_positions(x, count)}, {lowest(x.dtype()), highest(DType::I32)},
                              window, extreme_with_index(true));
  return {reduce_window(x, window, Fold::Max), best[1].to(DType::I64)};
}

// Each element of `y` on every position of its window, for windows that tile `x`.
Value tiled(Value y, Value x, const Window& w) {
  int64_t leading = x.rank() - std::ssize(w.size);
  Dims split = pick(x.dims(), range(0, leading)), positions = range(0, leading);
  for (int64_t dim = leading; dim < x.rank(); ++dim) {
    positions.push_back(std::ssize(split));
    split = joined(split, {y.size(dim), w.size[dim - leading]});
  }
  return reshape(broadcast(y, split, positions), x.dims());
}

template <int64_t count>
Value max_pool_backward(Value grad, Value x, const Dims& size, const Dims& stride, const Dims& padding,
                        const Dims& dilation, bool ceil_mode, Value indices) {
  Window w = window_of(x, count, size, stride, padding, dilation, ceil_mode);
  require_floats({grad, x});
  require(grad.dims() == indices.dims() && grad.rank() == x.rank(),
          "the gradient and indices differ in shape");
  Dims dims = last_dims(x, count), leading = range(0, dims[0]);
  Value positions = plane_positions(x, count), g = widen(grad);
  indices = indices.to(DType::I32);

  bool tiles = w.stride == w.size && product(w.dilation) == 1 && w.before == Dims(count, 0);
  for (int64_t i = 0; i < count; ++i) tiles &= grad.size(dims[i]) * w.size[i] == x.size(dims[i]);
  if (tiles) return select(tiled(indices, x, w) == positions, tiled(grad, x, w), 0);

  if (product(w.size) > kLargestUnrolledWindow) {
    Value flat = full(joined(pick(x.dims(), leading), {product(pick(x.dims(), dims))}), 0, g.dtype());
    flat = scatter(flat, unsqueeze(indices, indices.rank()), g, {{dims[0]}, 0, leading, leading}, Fold::Sum);
    return reshape(flat, x.dims()).to(x.dtype());
  }
  Value total = full(x.dims(), 0, g.dtype());
  for (int64_t tap = 0; tap < product(w.size); ++tap) {
    // Puts each output where this tap of its window lies.
    auto spread = [&](Value y, Number fill) {
      for (int64_t i = 0, rest = tap; i < count; rest /= w.size[i++]) {
        int64_t start = rest % w.size[i] * w.dilation[i] - w.before[i];
        int64_t after = x.size(dims[i]) - start - (y.size(dims[i]) - 1) * w.stride[i] - 1;
        y = pad(y, constant(fill, y.dtype()), dims[i], start, after, w.stride[i] - 1);
      }
      return y;
    };
    total = total + select(spread(indices, -1) == positions, spread(g, 0), 0);
  }
  return total.to(x.dtype());
}

LOWER_SPATIAL("max_pool2d_with_indices", max_pool<2>);
LOWER_SPATIAL("max_pool3d_with_indices", max_pool<3>);
LOWER_SPATIAL("max_pool2d_with_indices_backward", max_pool_backward<2>);
LOWER_SPATIAL("max_pool3d_with_indices_backward", max_pool_backward<3>);

// `y` divided by the size of each window.
Value averaged(Value y, Value x, const Window& w, bool counts_padding, std::optional<int64_t> divisor) {
  require(divisor != 0, "divisor must be not zero");
  if (divisor) return y / *divisor;
  Value area = constant(1, DType::I32);
  for (int64_t i = 0, dim = x.rank() - std::ssize(w.size); dim < x.rank(); ++i, ++dim) {
    int64_t margin = counts_padding ? w.before[i] : 0;
    Value start = iota(y.dims(), dim) * w.stride[i] - w.before[i];
    area = area * (minimum(start + w.size[i], x.size(dim) + margin) - maximum(start, -margin));
  }
  return y / area.to(y.dtype());
}

template <int64_t count>
Value avg_pool(Value x, const Dims& size, const Dims& stride, const Dims& padding, bool ceil_mode,
               bool counts_padding, std::optional<int64_t> divisor) {
  Window window = window_of(x, count, size, stride, padding, {1}, ceil_mode);
  return averaged(reduce_window(widen(x), window, Fold::Sum), x, window, counts_padding, divisor)
      .to(x.dtype());
}

template <int64_t count>
Value avg_pool_backward(Value grad, Value x, const Dims& size, const Dims& stride, const Dims& padding,
                        bool ceil_mode, bool counts_padding, std::optional<int64_t> divisor) {
  Window w = window_of(x, count, size, stride, padding, {1}, ceil_mode);
  Value g = averaged(widen(grad), x, w, counts_padding, divisor);
  for (int64_t i = 0, dim = x.rank() - count; i < count; ++i, ++dim) {
    int64_t after = x.size(dim) + w.before[i] - (g.size(dim) - 1) * w.stride[i] - 1;
    g = pad(g, constant(0, g.dtype()), dim, w.size[i] - 1 - w.before[i], after, w.stride[i] - 1);
  }
  Dims ones(count, 1), zeros(count, 0);
  return reduce_window(g, {w.size, ones, zeros, zeros, ones}, Fold::Sum).to(x.dtype());
}

LOWER_SPATIAL("avg_pool2d", avg_pool<2>);
LOWER_SPATIAL("avg_pool3d", avg_pool<3>);
LOWER_SPATIAL("avg_pool2d_backward", avg_pool_backward<2>);
LOWER_SPATIAL("avg_pool3d_backward", avg_pool_backward<3>);

}  // namespace
}  // namespace systolic::lowering
