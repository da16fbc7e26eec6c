// Arrays whose dimensions hold padding, and the ways to move between paddings.
//
// A dimension is a list of factors, outermost first, each with a bound and perhaps a runtime length. Most
// have one factor, and so hold their elements in front and the padding behind. Merging a batch with a padded
// length gives two, which leaves the padding where it is and keeps the reshape free.
#pragma once

#include "hlo/builder.h"

namespace systolic::hlo {

struct Factor {
  int64_t length;  // In the program at hand. Nothing emitted may depend on it unless it equals the bound.
  int64_t bound;
  Value input = {};  // The length as an int32 scalar, if it may differ from the bound.

  Value runtime_length() const { return input ? input : constant(length, DType::I32); }
  bool operator==(const Factor& other) const { return bound == other.bound && input.is(other.input); }
};

using Layout = std::vector<Factor>;

inline Layout exact(int64_t size) { return {{size, size}}; }
bool is_exact(const Layout& layout);
int64_t bound(const Layout& layout);

// For each stored position of the dimension, which element it holds. Meaningless in the padding.
Value element_indices(const Layout& layout);

// `x` cut or extended to `size` along `dim`.
Value fit(Value x, int64_t dim, int64_t size);

struct Padded {
  Value value;
  std::vector<Layout> layouts;

  // The same elements, with `dim` laid out as `target`.
  Padded with(int64_t dim, const Layout& target) const;
  // The same elements, with `fill` in the padding of `dim`.
  Padded masked(int64_t dim, Number fill) const;
};

Dims bounds(const std::vector<Layout>& layouts);

// Reshapes the elements of `x`. Keeps its factors where the new dimensions are made of them, and otherwise
// lays the result out as `wanted`, which has one factor for each dimension.
Padded reshape(const Padded& x, const std::vector<Layout>& wanted);

}  // namespace systolic::hlo
