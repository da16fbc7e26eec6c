// The parts that numbers are made of: signs, exponents and mantissas, and those of complex numbers.
#include "lowering/conventions.h"

namespace systolic::lowering {
namespace {

Value bits_of(Value x) { return bitcast(x, x.dtype() == DType::F64 ? DType::I64 : DType::I32); }
Value sign_bit(Value x) { return is_float(x.dtype()) ? bits_of(x) < 0 : x < 0; }

POINTWISE("signbit", sign_bit);
POINTWISE("copysign.Tensor", [](Value x, Value other) { return select(sign_bit(other), -abs(x), abs(x)); });
POINTWISE("isposinf", [](Value x) { return is_float(x.dtype()) ? x == INFINITY : x != x; });
POINTWISE("isneginf", [](Value x) { return is_float(x.dtype()) ? x == -INFINITY : x != x; });
POINTWISE("nextafter", [](Value from, Value to) {
  DType dtype = Context::current().common_dtype();
  return special("next_after", {from.to(dtype), to.to(dtype)});
});

LOWER_ALIKE("frexp.Tensor", [](Value input) {
  require_floats({input});
  Value x = widen(input), bits = bits_of(x), is_regular = is_finite(x) & (x != 0);
  int64_t width = x.dtype() == DType::F64 ? 52 : 23, field = x.dtype() == DType::F64 ? 0x7FF : 0xFF,
          half = field / 2 - 1;
  Value mantissa = bitcast((bits & ~(field << width)) | (half << width), x.dtype());
  return Values{select(is_regular, mantissa, x).to(input.dtype()),
                select(is_regular, ((bits >> width) & field) - half, 0).to(DType::I32)};
});

Value from_parts(Value real, Value imaginary) {
  if (widened(real.dtype()) != real.dtype()) decline("there is no 32-bit complex dtype");
  return complex(real, imaginary);
}

LOWER("complex", from_parts);
LOWER("polar",
      [](Value radius, Value angle) { return from_parts(radius * cos(angle), radius * sin(angle)); });
POINTWISE("angle", [](Value x) {
  if (is_complex(x.dtype())) return atan2(imag(x), real(x));
  return select(is_nan(x), x, (x < 0).to(x.dtype()) * std::numbers::pi);
});

}  // namespace
}  // namespace systolic::lowering
