// PyTorch's conventions for dimensions, reductions and indices, which every family of operators shares.
#pragma once

#include "lowering/lowering.h"

namespace systolic::lowering {

// Negative dimensions count from the end, and a tensor with no dimensions answers to 0 and -1.
int64_t wrap(int64_t dim, int64_t rank);
// The dimensions that an operator reduces: all of them if none is named.
Dims reduced_dims(Value x, const Dims& dims);
// A tensor with no dimensions as one of a single element.
Value at_least_1d(Value x);
// A list such as a stride, where one number stands for all dimensions.
Dims per_dimension(const Dims& values, int64_t count);

// Gives `reduced` back the dimensions that it lost, with size 1.
Value restored(Value reduced, const Dims& dims, bool keep = true);
Value sum(Value x, const Dims& dims, bool keep = false);
Value mean(Value x, const Dims& dims, bool keep = false);
Value amax(Value x, const Dims& dims, bool keep = false);
inline Value sum(Value x) { return sum(x, range(0, x.rank())); }
// `x - peak`, but exactly zero at the peak even if XLA fuses a product in `x` into the subtraction.
inline Value below(Value x, Value peak) { return select(x == peak, peak - peak, x - peak); }
// Undoes a broadcast from `dims`.
Value sum_to(Value x, const Dims& dims);
// Combines (value, index) pairs into the largest or smallest. NaN wins, and then the lowest index.
Body extreme_with_index(bool largest);

// That the tensors present have one dtype. For require_floats, also that it is a floating-point one.
void require_one_dtype(const Values& tensors);
void require_floats(const Values& tensors);

// An index as int32, or -1 where it is out of range, which makes the next read raise `fault`. A scatter skips
// such an index, and a gather reads the first element in its place.
Value checked_index(Value index, int64_t size, bool counts_from_end, Fault fault, const std::string& message);

}  // namespace systolic::lowering
