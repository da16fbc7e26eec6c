#include "aten/data_dependent.h"

#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/nonzero_static.h>
#include <torch/library.h>

#include <span>

#include "aten/registration.h"

namespace systolic::aten {
namespace {

at::Tensor nonzero(const at::Tensor& self) {
  return at::nonzero_static(self, self.ne(0).sum().item<int64_t>());
}

at::Tensor masked_select(const at::Tensor& self, const at::Tensor& mask) {
  TORCH_CHECK(mask.scalar_type() == at::kBool, "masked_select: expected BoolTensor for mask");
  c10::DimVector sizes = at::infer_size_dimvector(mask.sizes(), self.sizes());
  return self.expand(sizes).reshape(-1).index_select(
      0, aten::nonzero(mask.expand(sizes).reshape(-1)).squeeze(1));
}

// The distinct values, which of them each element is, and how many there are of each.
std::tuple<at::Tensor, at::Tensor, at::Tensor> unique_with_counts(const at::Tensor& self, bool /*sorted*/,
                                                                  bool with_inverse, bool with_counts) {
  auto [values, order] = self.reshape(-1).sort();
  at::Tensor is_first = values.new_ones(values.sizes(), at::kBool), none = order.new_empty({0});
  is_first.slice(0, 1).copy_(values.slice(0, 1).ne(values.slice(0, 0, -1)));
  at::Tensor starts = aten::nonzero(is_first).squeeze(1);
  return {values.index_select(0, starts),
          with_inverse || with_counts ? order.scatter(0, order, is_first.cumsum(0).sub_(1)).view(self.sizes())
                                      : none,
          with_counts ? starts.diff(1, 0, std::nullopt, starts.new_full({1}, self.numel())) : none.clone()};
}

std::tuple<at::Tensor, at::Tensor> unique(const at::Tensor& self, bool sorted, bool with_inverse) {
  auto [values, inverse, counts] = unique_with_counts(self, sorted, with_inverse, false);
  return {values, inverse};
}

at::Tensor& into(at::Tensor& out, const at::Tensor& result) {
  TORCH_CHECK(out.scalar_type() == result.scalar_type(), "Expected out tensor to have dtype ",
              result.scalar_type(), ", but got ", out.scalar_type(), " instead");
  at::native::resize_output(out, result.sizes());
  return out.copy_(result);
}

at::Tensor& nonzero_out(const at::Tensor& self, at::Tensor& out) { return into(out, aten::nonzero(self)); }
at::Tensor& masked_select_out(const at::Tensor& self, const at::Tensor& mask, at::Tensor& out) {
  return into(out, aten::masked_select(self, mask));
}

bool equal(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.eq(b).all().item<bool>();
}

}  // namespace

bool replace_masks_by_indices(const c10::OperatorHandle& op, c10::Stack& stack) {
  if (op.schema().name() != "aten::index" && op.schema().name() != "aten::_index_put_impl_") return false;
  std::span<c10::IValue> arguments = std::span(stack).last(op.schema().arguments().size());
  const at::Tensor& self = arguments[0].toTensor();
  c10::List<std::optional<at::Tensor>> indices;
  bool found = false;
  for (std::optional<at::Tensor> index : arguments[1].toOptionalTensorList()) {
    if (!index || !index->defined() ||
        (index->scalar_type() != at::kBool && index->scalar_type() != at::kByte)) {
      indices.push_back(index);
      continue;
    }
    found = true;
    auto first = static_cast<int64_t>(indices.size());
    TORCH_CHECK_INDEX(
        first + index->dim() <= self.dim() && self.sizes().slice(first, index->dim()) == index->sizes(),
        "The shape of the mask ", index->sizes(), " does not match the shape of the indexed tensor ",
        self.sizes(), " at index ", first);
    for (const at::Tensor& column : index->nonzero().unbind(1)) indices.push_back(column);
  }
  if (found) arguments[1] = indices;
  return found;
}

void register_data_dependent_kernels(torch::Library& library) {
  library.impl("nonzero", TORCH_FN(nonzero));
  library.impl("nonzero.out", TORCH_FN(nonzero_out));
  library.impl("masked_select", TORCH_FN(masked_select));
  library.impl("masked_select.out", TORCH_FN(masked_select_out));
  library.impl("_unique", TORCH_FN(unique));
  library.impl("_unique2", TORCH_FN(unique_with_counts));
  library.impl("equal", TORCH_FN(equal));
}

}  // namespace systolic::aten
