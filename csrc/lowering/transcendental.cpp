// Exponentials, logarithms and trigonometry.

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
POINTWISE("logaddexp", log_add_exp);
POINTWISE("logaddexp2", [](Value a, Value b) {
  return log_add_exp(a * std::numbers::ln2, b * std::numbers::ln2) / std::numbers::ln2;
});
POINTWISE("xlogy.Tensor", [](Value x, Value y) { return select((x == 0) & ~is_nan(y), 0, x * log(y)); });
POINTWISE("special_xlog1py", [](Value x, Value y) { return select((x == 0) & ~is_nan(y), 0, x * log1p(y)); });
POINTWISE("hypot", [](Value a, Value b) {
  return select((abs(a) == INFINITY) | (abs(b) == INFINITY), INFINITY, abs(complex(a, b)));
});
POINTWISE("sqrt", [](Value x) { return sqrt(x); });
POINTWISE("rsqrt", [](Value x) { return rsqrt(x); });

POINTWISE("sin", [](Value x) { return sin(x); });
POINTWISE("cos", [](Value x) { return cos(x); });
POINTWISE("tan", [](Value x) { return tan(x); });
POINTWISE("asin", [](Value x) { return special("asin", {x}); });
POINTWISE("acos", [](Value x) { return special("acos", {x}); });
POINTWISE("atan", [](Value x) { return is_complex(x.dtype()) ? special("atan", {x}) : atan2(x, 1); });
POINTWISE("atan2", [](Value y, Value x) { return atan2(y, x); });
POINTWISE("sinh", [](Value x) { return special("sinh", {x}); });
POINTWISE("cosh", [](Value x) { return special("cosh", {x}); });
POINTWISE("tanh", [](Value x) { return tanh(x); });
POINTWISE("asinh", [](Value x) { return special("asinh", {x}); });
POINTWISE("acosh", [](Value x) { return special("acosh", {x}); });
POINTWISE("atanh", [](Value x) { return special("atanh", {x}); });

}  // namespace
}  // namespace systolic::lowering
