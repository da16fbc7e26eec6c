// Scaled dot-product attention and its gradients, with masks, dropout and grouped queries.
#include <cmath>

#include "lowering/conventions.h"
#include "lowering/random.h"

namespace systolic::lowering {
namespace {

// Arrays on the queries' side are [batch, key heads, queries' heads in a group, queries, ...], so that keys
// and values are never repeated.
class Attention {
 public:
  Attention(Value query, Value key, Value value, Value bias, bool is_causal, std::optional<double> scale)
      : query_(query), key_(key), scale_(scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))))) {
    require_floats({query, key, value});
    require(query.rank() == 4 && key.rank() == 4 && key.size(1) > 0 && query.size(1) % key.size(1) == 0,
            "the queries' heads are no multiple of the keys'");
    Value scores = with_keys(grouped(query), key, 3) * scale_;
    if (bias) scores = scores + grouped(broadcast(bias.to(scores.dtype()), ungrouped(scores).dims()));
    if (is_causal) scores = select(iota(scores.dims(), 4) <= iota(scores.dims(), 3), scores, -INFINITY);
    // A query that may see no key gives zeros.
    Value peak = amax(scores, {4}, true), is_blind = peak == -INFINITY;
    peak = select(is_blind, 0, peak);
    Value unscaled = exp(below(scores, peak)), total = select(is_blind, 1, sum(unscaled, {4}, true));
    weights = unscaled / total;
    logsumexp = reshape(log(total) + peak, without(query.dims(), {3}));
  }

  Value grouped(Value x) const {
    return reshape(x, {x.size(0), key_.size(1), x.size(1) / key_.size(1), x.size(2), x.size(3)});
  }
  Value ungrouped(Value x) const { return reshape(x, {x.size(0), query_.size(1), x.size(3), x.size(4)}); }

  // Contracts the last dimension of `x` with dimension `dim` of keys or values.
  static Value with_keys(Value x, Value keys, int64_t dim) {
    return dot(x.to(keys.dtype()), keys, {{4}, {dim}, {0, 1}, {0, 1}}, Context::current().precision());
  }
  static Value over_queries(Value x, Value y) {
    return dot(x.to(y.dtype()), y, {{2, 3}, {2, 3}, {0, 1}, {0, 1}}, Context::current().precision());
  }

  Value dropped(Value x, double probability, const Values& key) const {
    if (probability == 0) return x;
    Value p = constant(probability, x.dtype());
    return select(bernoulli(key, x.dims(), 1 - p), x * dropout_scale(p), 0);
  }

  double scale() const { return scale_; }

  Value weights, logsumexp;

 private:
  Value query_, key_;
  double scale_;
};

LOWER_ALIKE("_scaled_dot_product_fused_attention_overrideable", [](Value query, Value key, Value value,
                                                                   Value bias, double dropout, bool is_causal,
                                                                   Unused, std::optional<double> scale) {
  Attention attention(query, key, value, bias, is_causal, scale);
  Values seed = dropout == 0 ? Values(2) : Context::current().random_key();
  Value output = Attention::with_keys(attention.dropped(attention.weights, dropout, seed), value, 2);
  return Values{attention.ungrouped(output).to(query.dtype()),
                attention.logsumexp,
                {},
                {},
                {},
                {},
                seed[0],
                seed[1],
                {}};
});

// The weights are computed again as the forward pass did. Within one program XLA merges the two; across two,
// only the inputs are kept in between.
LOWER("_scaled_dot_product_fused_attention_overrideable_backward",
      [](Value grad, Value query, Value key, Value value, Value bias, const Dims& mask, Value output, Unused,
         Unused, Unused, Unused, Unused, double dropout, bool is_causal, Value seed_low, Value seed_high,
         std::optional<double> scale) {
        Attention attention(query, key, value, bias, is_causal, scale);
        Values seed{seed_low, seed_high};
        DType dtype = query.dtype();
        Value g = attention.grouped(grad),
              mean_grad = sum(widen(g) * widen(attention.grouped(output)), {4}, true);
        Value to_scores = attention.weights *
                          (attention.dropped(Attention::with_keys(g, value, 3), dropout, seed) - mean_grad);
        return Values{
            (attention.ungrouped(Attention::with_keys(to_scores, key, 2)) * attention.scale()).to(dtype),
            (Attention::over_queries(to_scores, attention.grouped(query)) * attention.scale()).to(dtype),
            Attention::over_queries(attention.dropped(attention.weights, dropout, seed), g).to(dtype),
            bias && mask[3] ? sum_to(attention.ungrouped(to_scores), bias.dims()).to(bias.dtype()) : Value()};
      });

}  // namespace
}  // namespace systolic::lowering
