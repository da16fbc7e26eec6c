// Operators whose results' shapes depend on data. The device counts, the host reads the count, and the device
// does the rest.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace systolic::aten {

// In a call of advanced indexing, turns each mask into the indices of its true elements. False if there is
// none.
bool replace_masks_by_indices(const c10::OperatorHandle& op, c10::Stack& stack);

}  // namespace systolic::aten
