// Exponentials, logarithms, trigonometry and special functions.
#include <numbers>

#include "lowering/conventions.h"

namespace systolic::lowering {
namespace {

POINTWISE("exp", [](Value x) { return exp(x); });
POINTWISE("exp2", [](Value x) { return pow(2, x); });
POINTWISE("expm1", [](Value x) { return expm1(x); });
POINTWISE("log", [](Value x) { return log(x); });
POINTWISE("log2", [](Value x) { return log(x) / std::numbers::ln2; });
POINTWISE("log10", [](Value x) { return log(x) / std::numbers::ln10; });
POINTWISE("log1p", [](Value x) { return log1p(x); });
POINTWISE("sqrt", [](Value x) { return sqrt(x); });
POINTWISE("rsqrt", [](Value x) { return rsqrt(x); });

POINTWISE("sin", [](Value x) { return sin(x); });
POINTWISE("cos", [](Value x) { return cos(x); });
POINTWISE("tan", [](Value x) { return tan(x); });
POINTWISE("asin", [](Value x) { return special("asin", {x}); });
POINTWISE("acos", [](Value x) { return special("acos", {x}); });
POINTWISE("atan", [](Value x) { return atan2(x, 1); });
POINTWISE("atan2", [](Value y, Value x) { return atan2(y, x); });
POINTWISE("sinh", [](Value x) { return special("sinh", {x}); });
POINTWISE("cosh", [](Value x) { return special("cosh", {x}); });
POINTWISE("tanh", [](Value x) { return tanh(x); });
POINTWISE("asinh", [](Value x) { return special("asinh", {x}); });
POINTWISE("acosh", [](Value x) { return special("acosh", {x}); });
POINTWISE("atanh", [](Value x) { return special("atanh", {x}); });

POINTWISE("erf", [](Value x) { return special("erf", {x}); });
POINTWISE("erfc", [](Value x) { return special("erfc", {x}); });
POINTWISE("erfinv", [](Value x) { return special("erf_inv", {x}); });
POINTWISE("digamma", [](Value x) { return select(x == 0, -1 / x, special("digamma", {x})); });
POINTWISE("lgamma", [](Value x) { return special("lgamma", {x}); });

}  // namespace
}  // namespace systolic::lowering
