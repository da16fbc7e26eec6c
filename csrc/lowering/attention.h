// What attention's two forms share. Arrays on the queries' side are [batch, key heads, queries' heads in a
// group, queries, ...], so that keys and values are never repeated.
#pragma once

#include "lowering/conventions.h"
#include "lowering/random.h"

namespace systolic::lowering {

struct Attention {
  // The query and the bias are grouped. The bias may be absent, and broadcasts to the scores.
  Value query, key, value, bias;
  double scale, dropout;
  bool is_causal;
  Values seed;

  // Contracts the last dimension of `x` with dimension `dim` of keys or values.
  static Value with_keys(Value x, Value keys, int64_t dim) {
    return dot(x.to(keys.dtype()), keys, {{4}, {dim}, {0, 1}, {0, 1}}, Context::current().precision());
  }
  static Value over_queries(Value x, Value y) {
    return dot(x.to(y.dtype()), y, {{2, 3}, {2, 3}, {0, 1}, {0, 1}}, Context::current().precision());
  }

  // With `lead`, the first query stands that many places after the first key.
  Value scores(Value lead = {}) const {
    Value all = with_keys(query, key, 3) * scale;
    if (bias) all = all + bias.to(all.dtype());
    if (!is_causal) return all;
    Value place = iota(all.dims(), 3);
    return select(iota(all.dims(), 4) <= (lead ? place + lead : place), all, -INFINITY);
  }

  Value dropped(Value x) const {
    if (dropout == 0) return x;
    Value p = constant(dropout, x.dtype());
    return select(bernoulli(seed, x.dims(), 1 - p), x * dropout_scale(p), 0);
  }

  // Widened: of the query, the key, the value and the scores. `overlap` is the sum of the output times its
  // gradient.
  Values gradients(Value weights, Value grad, Value overlap) const {
    Value to_scores = weights * (dropped(with_keys(grad, value, 3)) - overlap);
    return {with_keys(to_scores, key, 2) * scale, over_queries(to_scores, query) * scale,
            over_queries(dropped(weights), grad), to_scores};
  }
};

// In blocks, with memory that is linear in the lengths (Rabe and Staats, 2021; Dao et al., 2022).
// Gives the output and the logarithm of each query's sum.
Values blockwise_attention(const Attention& attention);
// Gives the gradients of the query, the key, the value and, if it is wanted, the bias.
Values blockwise_gradients(const Attention& attention, Value grad, Value overlap, Value logsumexp,
                           bool of_bias);

}  // namespace systolic::lowering
