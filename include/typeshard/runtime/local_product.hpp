// One rank's product of two pieces, as the code that divides products into chunks sees it: without types.
#pragma once

#include <utility>

#include "typeshard/runtime/array.hpp"

namespace typeshard::detail {

namespace autograd {
struct GradKernels;
}

struct LocalProduct {
  // As `ProductLabels` numbers them. Their boxes give the sizes. The bias may be an empty handle.
  Array piece[4];
  // Writes `piece[output]`, and gives it memory if it has none.
  void (*kernel)(const LocalProduct& product) = nullptr;
  CallSite site{};
  int output = 2;
  // Adds to the output instead, without the bias. The output is float or double.
  bool adds = false;
  // Set if the output is an operand's gradient.
  const autograd::GradKernels* gradients = nullptr;
  // The sum of two pieces of the output's type, in a's memory if nothing else holds that.
  Array (*add)(Array a, const Array& b, const CallSite& site) = nullptr;

  void run() const { kernel(*this); }
};

}  // namespace typeshard::detail
