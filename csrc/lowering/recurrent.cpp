// The gates of one LSTM or GRU step, with their gradients. PyTorch calls these on accelerators, and has no
// CPU form.
#include <array>

#include "lowering/conventions.h"

namespace systolic::lowering {
namespace {

// The equal parts of [batch, count * width], widened.
template <size_t count>
std::array<Value, count> gates(Value x, Value bias = {}) {
  require_floats({x, bias});
  require(x.rank() == 2 && x.size(1) % count == 0, "shape [{}] does not hold {} gates", listed(x.dims()),
          count);
  Value all = bias ? widen(x) + widen(bias) : widen(x);
  int64_t width = x.size(1) / count, start = 0;
  std::array<Value, count> parts;
  for (Value& part : parts) part = slice(all, 1, std::exchange(start, start + width), width);
  return parts;
}

Values rounded(Values values, DType dtype) {
  for (Value& value : values) value = value ? value.to(dtype) : value;
  return values;
}

LOWER("_thnn_fused_lstm_cell",
      [](Value from_input, Value from_hidden, Value cell, Value input_bias, Value hidden_bias) {
        auto a = gates<4>(from_input, input_bias), b = gates<4>(from_hidden, hidden_bias);
        Value in = logistic(a[0] + b[0]), forget = logistic(a[1] + b[1]), update = tanh(a[2] + b[2]),
              out = logistic(a[3] + b[3]);
        Value next = forget * widen(cell) + in * update;
        return rounded({out * tanh(next), next, concatenate({in, forget, update, out}, 1)}, cell.dtype());
      });

LOWER("_thnn_fused_lstm_cell_backward_impl",
      [](Value grad_hidden, Value grad_cell, Value cell, Value next, Value saved, bool has_bias) {
        auto [in, forget, update, out] = gates<4>(saved);
        Value squashed = tanh(widen(next)), hidden = grad_hidden ? widen(grad_hidden) : full_like(out, 0);
        Value g = hidden * out * (1 - squashed * squashed);
        if (grad_cell) g = g + widen(grad_cell);
        Value all = concatenate({g * update * in * (1 - in), g * widen(cell) * forget * (1 - forget),
                                 g * in * (1 - update * update), hidden * squashed * out * (1 - out)},
                                1);
        return rounded({all, g * forget, has_bias ? sum(all, {0}) : Value()}, cell.dtype());
      });

LOWER("_thnn_fused_gru_cell",
      [](Value from_input, Value from_hidden, Value hidden, Value input_bias, Value hidden_bias) {
        auto a = gates<3>(from_input, input_bias), b = gates<3>(from_hidden, hidden_bias);
        Value reset = logistic(a[0] + b[0]), keep = logistic(a[1] + b[1]), update = tanh(a[2] + reset * b[2]);
        return rounded({update + keep * (widen(hidden) - update),
                        concatenate({reset, keep, update, widen(hidden), b[2]}, 1)},
                       hidden.dtype());
      });

LOWER("_thnn_fused_gru_cell_backward", [](Value grad, Value saved, bool has_bias) {
  auto [reset, keep, update, hidden, from_hidden] = gates<5>(saved);
  Value g = widen(grad), to_update = g * (1 - keep) * (1 - update * update);
  Value to_reset = to_update * from_hidden * reset * (1 - reset),
        to_keep = g * (hidden - update) * keep * (1 - keep);
  Value a = concatenate({to_reset, to_keep, to_update}, 1),
        b = concatenate({to_reset, to_keep, to_update * reset}, 1);
  return rounded({a, b, g * keep, has_bias ? sum(a, {0}) : Value(), has_bias ? sum(b, {0}) : Value()},
                 grad.dtype());
});

}  // namespace
}  // namespace systolic::lowering
