// The optimizers' fused=True forms, and the gradient scaler. Their other forms are made of elementwise
// operators.
#include "lowering/conventions.h"

namespace systolic::lowering {
namespace {

// One parameter's update, under a gradient scaler if there is one.
class Update {
 public:
  Update(Value parameter, Value gradient, bool maximize, Value scale, Value found_inf)
      : weight(widen(parameter)), grad(widen(gradient)), found_inf_(found_inf) {
    require_floats({parameter, gradient});
    if (scale) {
      grad = grad / reshape(scale, {}).to(grad.dtype());
      store(gradient, grad);
    }
    if (maximize) grad = -grad;
  }

  Value number(const Scalar& scalar) const { return scalar.as(weight.dtype()); }

  // A step whose gradients overflowed changes nothing.
  void store(Value argument, Value value) const {
    value = value.to(argument.dtype());
    Context::current().assign(argument,
                              found_inf_ ? select(reshape(found_inf_, {}) == 1, argument, value) : value);
  }

  Value weight, grad;

 private:
  Value found_inf_;
};

template <bool decoupled>
Values adam(const Values& parameters, const Values& grads, const Values& means, const Values& squares,
            const Values& peaks, const Values& steps, const Scalar& lr, const Scalar& beta1,
            const Scalar& beta2, const Scalar& decay, const Scalar& eps, bool amsgrad, bool maximize,
            Value scale, Value found_inf) {
  for (size_t i = 0; i < parameters.size(); ++i) {
    Update u(parameters[i], grads.at(i), maximize, scale, found_inf);
    Value step = reshape(steps.at(i), {}).to(u.weight.dtype()), b1 = u.number(beta1), b2 = u.number(beta2);
    Value weight = decoupled ? u.weight * (1 - u.number(lr) * u.number(decay)) : u.weight;
    Value grad = decoupled ? u.grad : u.grad + u.number(decay) * weight;
    Value average = b1 * widen(means.at(i)) + (1 - b1) * grad,
          square = b2 * widen(squares.at(i)) + (1 - b2) * grad * grad;
    u.store(means[i], average);
    u.store(squares[i], square);
    if (amsgrad) {
      square = maximum(square, widen(peaks.at(i)));
      u.store(peaks[i], square);
    }
    Value spread = sqrt(square) / sqrt(1 - pow(b2, step)) + u.number(eps);
    u.store(parameters[i], weight - u.number(lr) / (1 - pow(b1, step)) * average / spread);
  }
  return {};
}

LOWER("_fused_adam_ _fused_adam_.tensor_lr", adam<false>);
LOWER("_fused_adamw_ _fused_adamw_.tensor_lr", adam<true>);

LOWER("_fused_sgd_ _fused_sgd_.tensor_lr",
      [](const Values& parameters, const Values& grads, const Values& velocities, const Scalar& decay,
         const Scalar& momentum, const Scalar& lr, const Scalar& dampening, bool nesterov, bool maximize,
         bool is_first, Value scale, Value found_inf) {
        for (size_t i = 0; i < parameters.size(); ++i) {
          Update u(parameters[i], grads.at(i), maximize, scale, found_inf);
          Value grad = u.grad + u.number(decay) * u.weight;
          if (!velocities.empty()) {
            Value velocity =
                is_first ? grad
                         : u.number(momentum) * widen(velocities.at(i)) + (1 - u.number(dampening)) * grad;
            u.store(velocities[i], velocity);
            grad = nesterov ? grad + u.number(momentum) * velocity : velocity;
          }
          u.store(parameters[i], u.weight - u.number(lr) * grad);
        }
        return Values();
      });

LOWER("_fused_adagrad_ _fused_adagrad_.tensor_lr",
      [](const Values& parameters, const Values& grads, const Values& squares, const Values& steps,
         const Scalar& lr, const Scalar& lr_decay, const Scalar& decay, const Scalar& eps, bool maximize,
         Value scale, Value found_inf) {
        for (size_t i = 0; i < parameters.size(); ++i) {
          Update u(parameters[i], grads.at(i), maximize, scale, found_inf);
          Value grad = u.grad + u.number(decay) * u.weight, total = widen(squares.at(i)) + square(grad);
          Value rate =
              u.number(lr) / (1 + (reshape(steps.at(i), {}).to(grad.dtype()) - 1) * u.number(lr_decay));
          u.store(squares[i], total);
          u.store(parameters[i], u.weight - rate * grad / (sqrt(total) + u.number(eps)));
        }
        return Values();
      });

LOWER("_amp_foreach_non_finite_check_and_unscale_", [](const Values& grads, Value found_inf, Value factor) {
  Value found = found_inf;
  for (Value grad : grads) {
    require_floats({grad});
    found = select(any(~is_finite(grad)), 1, found);
    Context::current().assign(grad,
                              (widen(grad) * reshape(factor, {}).to(widened(grad.dtype()))).to(grad.dtype()));
  }
  Context::current().assign(found_inf, found);
  return Values();
});

LOWER("_amp_update_scale_",
      [](Value scale, Value streak, Value found_inf, double growth, double backoff, int64_t interval) {
        Value overflowed = reshape(found_inf, {}) != 0, grows = reshape(streak, {}) + 1 == interval;
        Context::current().assign(streak, select(overflowed | grows, 0, streak + 1));
        return select(overflowed, scale * backoff,
                      select(grows & is_finite(scale * growth), scale * growth, scale));
      });

}  // namespace
}  // namespace systolic::lowering
