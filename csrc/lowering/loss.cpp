// Losses and their gradients.
#include "lowering/conventions.h"

namespace systolic::lowering {
namespace {

constexpr int64_t kNone = 0, kMean = 1;  // ATen's reductions. The third is the sum.

// What each target picks out of the classes, by comparison rather than by gathering, so that it fuses with
// the softmax before it.
struct Targets {
  Targets(Value x, Value target, Value weight, int64_t ignored) : classes(x.rank() == 1 ? 0 : 1) {
    require_floats({x, weight});
    require(target.dtype() == DType::I64 || target.dtype() == DType::U8, "targets must be int64");
    require(x.rank() == 1 || x.rank() == 2 || x.rank() == 4, "the input has {} dimensions", x.rank());
    if (x.rank() == 1 && target.rank() == 1) target = reshape(target, {});
    require(target.dims() == without(x.dims(), {classes}), "the input and targets differ in shape");
    require(!weight || weight.numel() == x.size(classes), "there must be one weight for each class");
    target = target.to(DType::I64);
    counted = target != ignored;
    Value index = checked_index(select(counted, target, 0), x.size(classes), false, Fault::Index,
                                "Target {} is out of bounds.");
    picked = restored(select(counted, index, -1), {classes}) == iota(x.dims(), classes);
    weights = counted.to(widened(x.dtype()));
    if (weight) weights = select(counted, take(reshape(widen(weight), {weight.numel()}), index, 0), 0);
  }

  int64_t classes;
  Value counted, picked, weights;
};

LOWER("nll_loss_forward nll_loss2d_forward", [](Value x, Value target, Value weight, int64_t reduction,
                                                int64_t ignored) {
  Targets targets(x, target, weight, ignored);
  Value losses = -sum(select(targets.picked, widen(x), 0), {targets.classes}) * targets.weights;
  Value total = sum(targets.weights);
  if (reduction == kNone)
    return Values{losses.to(x.dtype()), (x.rank() == 1 ? total : full_like(total, 0)).to(x.dtype())};
  return Values{(reduction == kMean ? sum(losses) / total : sum(losses)).to(x.dtype()), total.to(x.dtype())};
});

LOWER("nll_loss_backward nll_loss2d_backward",
      [](Value grad, Value x, Value target, Value weight, int64_t reduction, int64_t ignored, Value total) {
        Targets targets(x, target, weight, ignored);
        Value g = reduction == kMean ? widen(grad) / widen(total) : widen(grad);
        return select(targets.picked, restored(-g * targets.weights, {targets.classes}), 0).to(x.dtype());
      });

LOWER("mse_loss", [](Value x, Value target, int64_t reduction) {
  if (x.dtype() != target.dtype()) decline("the dtypes differ");
  require_floats({x});
  Value error = widen(x) - widen(target), losses = error * error;
  return (reduction == kNone   ? losses
          : reduction == kMean ? sum(losses) / losses.numel()
                               : sum(losses))
      .to(x.dtype());
});

LOWER("mse_loss_backward", [](Value grad, Value x, Value target, int64_t reduction) {
  if (x.dtype() != target.dtype() || x.dtype() != grad.dtype()) decline("the dtypes differ");
  double scale = reduction == kMean ? 2.0 / static_cast<double>(x.numel()) : 2.0;
  return (scale * (widen(x) - widen(target)) * widen(grad)).to(x.dtype());
});

}  // namespace
}  // namespace systolic::lowering
