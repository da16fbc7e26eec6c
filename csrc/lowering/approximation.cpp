#include "lowering/approximation.h"

#include <algorithm>

namespace systolic::lowering {

Value approximated(const Curve& curve, double low, double high, Value x) {
  constexpr int kNodes = 48;
  std::vector<long double> coefficients(kNodes);
  long double peak = 0;
  for (int node = 0; node < kNodes; ++node) {
    long double angle = std::numbers::pi_v<long double> * (node + 0.5L) / kNodes;
    long double y = curve(low + (high - low) * (1 + std::cos(angle)) / 2);
    peak = std::max(peak, std::abs(y));
    for (int k = 0; k < kNodes; ++k) coefficients[k] += y * std::cos(k * angle) * (k ? 2 : 1) / kNodes;
  }
  while (coefficients.size() > 1 && std::abs(coefficients.back()) < peak * epsilon(x.dtype()) / 8)
    coefficients.pop_back();

  // Clenshaw's recurrence for a series of Chebyshev polynomials.
  Value t = (clamp(x, low, high) - (low + high) / 2) * (2 / (high - low)), next = full_like(x, 0),
        after = next;
  for (size_t k = coefficients.size() - 1; k > 0; --k)
    after = std::exchange(next, 2 * t * next - after + static_cast<double>(coefficients[k]));
  return t * next - after + static_cast<double>(coefficients[0]);
}

}  // namespace systolic::lowering
