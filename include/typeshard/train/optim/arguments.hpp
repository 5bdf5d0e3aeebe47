// The plain values that every device's optimizer kernels take.
#pragma once

#include <span>

#include "typeshard/backend/cpu/math.hpp"

namespace typeshard::detail {

// Each device specialises this, apart from `Kernels`, so that only programs that train parse it.
template <Device D>
struct OptimizerKernels;

struct Elements {
  const void* data;
  Index count;
};

// A rule's formula takes one element on a GPU, and a vector on the CPU. The gradient is first multiplied by `scale`.

// The weight becomes the gradient.
struct ScaleRule {
  double scale;

  template <Numeric V>
  TYPESHARD_KERNEL void apply(V& weight, const V& gradient, V& /*first*/, V& /*second*/) const {
    weight = gradient;
  }
};

struct SgdRule {
  double scale, decay, keep, take, direct, through, rate;

  template <Numeric V>
  TYPESHARD_KERNEL void apply(V& weight, const V& gradient, V& momentum, V& /*second*/) const {
    using L = math::Lane<V>;
    const V decayed = gradient + weight * L(decay);
    momentum = momentum * L(keep) + decayed * L(take);
    weight -= (decayed * L(direct) + momentum * L(through)) * L(rate);
  }
};

struct AdamRule {
  double scale, blend1, beta2, blend2, shrink, rate, unbias, epsilon;

  template <Numeric V>
  TYPESHARD_KERNEL void apply(V& weight, const V& gradient, V& exp_avg, V& exp_avg_sq) const {
    using L = math::Lane<V>;
    exp_avg += (gradient - exp_avg) * L(blend1);
    exp_avg_sq = exp_avg_sq * L(beta2) + gradient * L(blend2) * gradient;
    weight = weight * L(shrink) - exp_avg * L(rate) / (math::sqrt(exp_avg_sq) * L(unbias) + L(epsilon));
  }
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
