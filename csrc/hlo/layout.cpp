#include "hlo/layout.h"

#include <algorithm>

#include "hlo/arithmetic.h"
#include "hlo/movement.h"
#include "hlo/structured.h"

namespace systolic::hlo {
namespace {

int64_t length(const Layout& layout) {
  int64_t result = 1;
  for (const Factor& factor : layout) result *= factor.length;
  return result;
}

// Each stored position's coordinate along each factor.
Values coordinates(const Layout& layout) {
  Value position = iota({bound(layout)}, 0);
  Values result(layout.size());
  for (size_t i = layout.size(); i-- > 1;) {
    result[i] = position % layout[i].bound;
    position = position / layout[i].bound;
  }
  result[0] = position;
  return result;
}

Value stored_positions(const Layout& layout, Value elements) {
  Value position = constant(0, DType::I32);
  int64_t stride = 1;
  for (size_t i = layout.size(); i-- > 1;) {
    position = position + elements % layout[i].runtime_length() * stride;
    elements = elements / layout[i].runtime_length();
    stride *= layout[i].bound;
  }
  return position + elements * stride;
}

// Several dimensions as one. Exact neighbours become one factor, so that equal layouts compare equal.
Layout merged(std::span<const Layout> layouts) {
  Layout result;
  for (const Layout& layout : layouts) {
    for (const Factor& factor : layout) {
      if (factor.input) {
        result.push_back(factor);
      } else if (!result.empty() && !result.back().input) {
        result.back() = exact(result.back().length * factor.length)[0];
      } else if (factor.length != 1) {
        result.push_back(factor);
      }
    }
  }
  return result.empty() ? exact(1) : result;
}

// Deals the factors of `whole` out to dimensions with the lengths of `wanted`, if no padded one must be
// split.
std::optional<std::vector<Layout>> dealt(Layout whole, std::span<const Layout> wanted) {
  std::vector<Layout> result;
  auto next = whole.begin();
  for (const Layout& target : wanted) {
    Layout layout;
    for (int64_t missing = length(target); missing > 1; missing /= layout.back().length) {
      if (missing % next->length == 0) {
        layout.push_back(*next++);
      } else if (!next->input && next->length % missing == 0) {
        layout.push_back(exact(missing)[0]);
        *next = exact(next->length / missing)[0];
      } else {
        return std::nullopt;
      }
    }
    result.push_back(layout.empty() ? exact(1) : layout);
  }
  return result;
}

}  // namespace

bool is_exact(const Layout& layout) {
  return std::ranges::none_of(layout, [](const Factor& factor) { return static_cast<bool>(factor.input); });
}

int64_t bound(const Layout& layout) {
  int64_t result = 1;
  for (const Factor& factor : layout) result *= factor.bound;
  return result;
}

Dims bounds(const std::vector<Layout>& layouts) {
  Dims dims;
  for (const Layout& layout : layouts) dims.push_back(bound(layout));
  return dims;
}

Value element_indices(const Layout& layout) {
  Values along = coordinates(layout);
  Value index = along[0];
  for (size_t i = 1; i < layout.size(); ++i) index = index * layout[i].runtime_length() + along[i];
  return index;
}

Value fit(Value x, int64_t dim, int64_t size) {
  return size <= x.size(dim) ? slice(x, dim, 0, size)
                             : pad(x, constant(0, x.dtype()), dim, 0, size - x.size(dim));
}

Padded Padded::with(int64_t dim, const Layout& target) const {
  const Layout& source = layouts[dim];
  if (source == target) return *this;
  Padded result = *this;
  result.layouts[dim] = target;
  if (source.size() == 1 && target.size() == 1) {
    result.value = fit(value, dim, target[0].bound);
  } else {
    // XLA clamps the positions that the padding asks for.
    result.value = take(value, stored_positions(source, element_indices(target)), dim);
  }
  return result;
}

Padded Padded::masked(int64_t dim, Number fill) const {
  const Layout& layout = layouts[dim];
  if (is_exact(layout)) return *this;
  Values along = coordinates(layout);
  Value real;
  for (size_t i = 0; i < layout.size(); ++i) {
    if (!layout[i].input) continue;
    Value inside = along[i] < layout[i].input;
    real = real ? real & inside : inside;
  }
  return {select(broadcast(real, value.dims(), {dim}), value, fill), layouts};
}

Padded reshape(const Padded& x, const std::vector<Layout>& wanted) {
  if (x.value.numel() == 0) return {full(bounds(wanted), 0, x.value.dtype()), wanted};
  // Split both shapes into the shortest runs of dimensions that hold the same elements.
  std::vector<Layout> result, runs;
  std::vector<std::pair<int64_t, Layout>> moves;
  for (size_t from = 0, to = 0; from < x.layouts.size() || to < wanted.size();) {
    size_t first_from = from, first_to = to;
    int64_t have = from < x.layouts.size() ? length(x.layouts[from++]) : 1;
    int64_t need = to < wanted.size() ? length(wanted[to++]) : 1;
    while (have != need) have < need ? have *= length(x.layouts[from++]) : need *= length(wanted[to++]);
    std::span<const Layout> targets = std::span(wanted).subspan(first_to, to - first_to);
    runs.push_back(merged(std::span(x.layouts).subspan(first_from, from - first_from)));
    if (auto kept = dealt(runs.back(), targets)) {
      result.insert(result.end(), kept->begin(), kept->end());
    } else {
      moves.emplace_back(runs.size() - 1, merged(targets));
      result.insert(result.end(), targets.begin(), targets.end());
    }
  }
  Padded moved = moves.empty() ? x : Padded{reshape(x.value, bounds(runs)), runs};
  for (const auto& [dim, target] : moves) moved = moved.with(dim, target);
  return {reshape(moved.value, bounds(result)), result};
}

}  // namespace systolic::hlo
