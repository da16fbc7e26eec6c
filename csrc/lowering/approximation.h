// Polynomials that stand in for smooth functions. They are fitted when an operator is lowered, so there are
// no tables, and each dtype gets the degree that it needs.
#pragma once

#include "lowering/conventions.h"

namespace systolic::lowering {

using Curve = std::function<long double(long double)>;

// `curve` at `x`, which is clamped to [low, high]. The error is small beside the curve's largest value there.
Value approximated(const Curve& curve, double low, double high, Value x);

}  // namespace systolic::lowering
