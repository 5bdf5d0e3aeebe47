// The plain values that every device's optimizer kernels take.
#pragma once

#include "typeshard/core/device.hpp"
#include "typeshard/core/element.hpp"

namespace typeshard::detail {

// Each device specialises this, apart from `Kernels`, so that only programs that train parse it.
template <Device D>
struct OptimizerKernels;

struct Elements {
  const void* data;
  Index count;
};

// In every rule, the gradient is first multiplied by `scale`.

// The weight becomes the gradient.
struct ScaleRule {
  double scale;
};

// g += decay * w; first = keep * first + take * g; w -= rate * (direct * g + through * first)
struct SgdRule {
  double scale, decay, keep, take, direct, through, rate;
};

// first += blend1 * (g - first); second = beta2 * second + blend2 * g * g;
// w = shrink * w - rate * first / (sqrt(second) * unbias + epsilon)
struct AdamRule {
  double scale, blend1, beta2, blend2, shrink, rate, unbias, epsilon;
};

// One piece of one parameter. The weight and its gradient have one element type T, and the rest has Wide<T>.
template <class Rule>
struct Update {
  Index count;
  void* weight;
  // If it is null, only `master` is brought up to date.
  const void* gradient;
  // Null, or a 16-bit weight's value at full precision. An element that does not round to the weight is taken from
  // the weight instead, so that a new master, and one whose weight was overwritten, need no other care.
  void* master;
  // Null where the rule keeps no such state.
  void* first;
  void* second;
  Rule rule;
};

}  // namespace typeshard::detail
