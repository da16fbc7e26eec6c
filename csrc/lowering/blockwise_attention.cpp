#include "lowering/attention.h"

namespace systolic::lowering {
namespace {

// The loops see only whole blocks, and the keys' count as a value, so lengths within a block share a program.
class Blocks {
 public:
  explicit Blocks(const Attention& attention)
      : whole(attention),
        size(product(without(attention.query.dims(), {3, 4})) > 4 ? 256 : 512),
        key_count_(constant(attention.key.size(2), DType::I32)) {
    whole.query = in_whole_blocks(whole.query, 3);
    whole.key = in_whole_blocks(whole.key, 2);
    whole.value = in_whole_blocks(whole.value, 2);
    if (whole.bias) whole.bias = in_whole_blocks(in_whole_blocks(whole.bias, 3), 4);
    rows = (whole.query.size(3) + size - 1) / size;
    columns = (whole.key.size(2) + size - 1) / size;
  }

  // A dimension of 1 broadcasts, and so is neither padded nor cut.
  Value in_whole_blocks(Value x, int64_t dim) const {
    return x.size(dim) == 1 ? x : pad(x, constant(0, x.dtype()), dim, 0, (size - x.size(dim) % size) % size);
  }
  Value block_of(Value x, int64_t dim, Value index) const {
    return x.size(dim) == 1 ? x : dynamic_slice(x, dim, index * size, size);
  }
  Value with_block(Value x, Value block, int64_t dim, Value index) const {
    return x.size(dim) == 1 ? block : dynamic_update(x, block.to(x.dtype()), dim, index * size);
  }

  // Those queries' attention to those keys, and its scores.
  std::pair<Attention, Value> at(Value row, Value column) const {
    Attention part = whole;
    part.query = block_of(whole.query, 3, row);
    part.key = block_of(whole.key, 2, column);
    part.value = block_of(whole.value, 2, column);
    if (part.bias) part.bias = block_of(block_of(whole.bias, 3, row), 4, column);
    if (part.dropout != 0) part.seed[1] = part.seed[1] + (row * columns + column).to(DType::U32);
    Value scores = part.scores((row - column) * size);
    return {part, select(iota(scores.dims(), 4) < key_count_ - column * size, scores, -INFINITY)};
  }

  // How many blocks take part.
  double count() const {
    int64_t total = 0;
    for (int64_t row = 0; row < rows; ++row) total += whole.is_causal ? std::min(row + 1, columns) : columns;
    return static_cast<double>(total);
  }

  Attention whole;
  int64_t size;  // Smaller for many heads, so that a step's scores stay near the matrix units.
  int64_t rows, columns;

 private:
  Value key_count_;
};

}  // namespace

// What has one number for each query crosses the loops without a last dimension, which a TPU would pad to
// 128.
Values blockwise_attention(const Attention& attention) {
  Blocks blocks(attention);
  DType wide = widened(attention.query.dtype());
  Dims dims = replaced(blocks.whole.query.dims(), 4, attention.value.size(3)),
       block = replaced(dims, 3, blocks.size);
  Values start{full(dims, 0, attention.query.dtype()), full(without(dims, {4}), 0, wide)};
  Values all = repeat(blocks.rows, start, [&](Value row, const Values& done) -> Values {
    // The weighted values and the weights' sum, both relative to the highest score so far, and that score.
    Values none{full(block, 0, wide), full(replaced(block, 4, 1), 0, wide),
                full(replaced(block, 4, 1), -INFINITY, wide)};
    Operand count = attention.is_causal ? Operand(minimum(row + 1, blocks.columns)) : blocks.columns;
    Values sums = repeat(
        count, none,
        [&](Value column, const Values& state) -> Values {
          auto [part, scores] = blocks.at(row, column);
          Value peak = maximum(state[2], amax(scores, {4}, true)), base = select(peak == -INFINITY, 0, peak);
          Value weights = exp(below(scores, base)), decay = exp(state[2] - base);
          return {state[0] * decay + Attention::with_keys(part.dropped(weights), part.value, 2),
                  state[1] * decay + sum(weights, {4}, true), peak};
        },
        {}, blocks.count() / static_cast<double>(blocks.rows));
    Value is_blind = sums[2] == -INFINITY;
    return {blocks.with_block(done[0], sums[0] / select(is_blind, 1, sums[1]), 3, row),
            blocks.with_block(done[1], without_last(select(is_blind, 0, log(sums[1]) + sums[2])), 3, row)};
  });
  return {slice(all[0], 3, 0, attention.query.size(3)), slice(all[1], 3, 0, attention.query.size(3))};
}

Values blockwise_gradients(const Attention& attention, Value grad, Value overlap, Value logsumexp,
                           bool of_bias) {
  Blocks blocks(attention);
  const Attention& whole = blocks.whole;
  DType wide = widened(grad.dtype());
  grad = blocks.in_whole_blocks(grad, 3);
  overlap = blocks.in_whole_blocks(without_last(overlap), 3);
  logsumexp = pad(without_last(logsumexp), constant(INFINITY, wide), 3, 0, grad.size(3) - logsumexp.size(3));
  Values start{full(whole.query.dims(), 0, wide), full_like(whole.key, 0), full_like(whole.value, 0),
               full(of_bias ? whole.bias.dims() : Dims(), 0, wide)};
  Values all = repeat(blocks.columns, start, [&](Value column, const Values& done) -> Values {
    Value first = attention.is_causal ? column : constant(0, DType::I32);
    auto zeros = [&](Value like) { return full(blocks.block_of(like, 2, column).dims(), 0, wide); };
    Values sums = repeat(
        blocks.rows - first,
        {done[0], zeros(done[1]), zeros(done[2]), of_bias ? blocks.block_of(done[3], 4, column) : done[3]},
        [&](Value index, const Values& state) -> Values {
          Value row = first + index;
          auto [part, scores] = blocks.at(row, column);
          Values parts =
              part.gradients(exp(scores - unsqueeze(blocks.block_of(logsumexp, 3, row), 4)),
                             blocks.block_of(grad, 3, row), unsqueeze(blocks.block_of(overlap, 3, row), 4));
          auto added = [&](Value x, Value y) {
            return blocks.with_block(x, blocks.block_of(x, 3, row) + y, 3, row);
          };
          return {added(state[0], parts[0]), state[1] + parts[1], state[2] + parts[2],
                  of_bias ? added(state[3], sum_to(parts[3], part.bias.dims())) : state[3]};
        },
        {}, blocks.count() / static_cast<double>(blocks.columns));
    return {sums[0], blocks.with_block(done[1], sums[1], 2, column).to(grad.dtype()),
            blocks.with_block(done[2], sums[2], 2, column).to(grad.dtype()),
            of_bias ? blocks.with_block(done[3], sums[3], 4, column) : done[3]};
  });
  return {
      slice(all[0], 3, 0, attention.query.size(3)), slice(all[1], 2, 0, attention.key.size(2)),
      slice(all[2], 2, 0, attention.key.size(2)),
      of_bias ? slice(slice(all[3], 3, 0, attention.bias.size(3)), 4, 0, attention.bias.size(4)) : Value()};
}

}  // namespace systolic::lowering
