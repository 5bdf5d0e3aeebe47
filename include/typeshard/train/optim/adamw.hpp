// AdamW: Adam with decoupled weight decay.
#pragma once

#include "typeshard/train/optim/optimizer.hpp"

namespace typeshard {

/// As in `torch.optim.AdamW`.
struct AdamWOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
};

namespace detail {

struct AdamWMethod {
  using Options = AdamWOptions;
  using Rule = AdamRule;
  static constexpr const char* name = "AdamW";
  static constexpr const char* moment_names[] = {"exp_avg", "exp_avg_sq"};

  static void check(const Options& o, const CallSite& site) {
    require_amount("learning_rate", o.learning_rate, site);
    require_amount("eps", o.eps, site);
    require_amount("weight_decay", o.weight_decay, site);
    require_option(o.beta1 >= 0 && o.beta1 < 1, "beta1", o.beta1, "in [0, 1)", site);
    require_option(o.beta2 >= 0 && o.beta2 < 1, "beta2", o.beta2, "in [0, 1)", site);
  }

  static int moments(const Options& /*o*/) { return 2; }

  static Rule rule(const Options& o, Index step, double scale) {
    const double correction1 = 1 - power(o.beta1, step);
    const double correction2 = 1 - power(o.beta2, step);
    return {scale,
            1 - o.beta1,
            o.beta2,
            1 - o.beta2,
            1 - o.learning_rate * o.weight_decay,
            o.learning_rate / correction1,
            1 / __builtin_sqrt(correction2),
            o.eps};
  }

 private:
  // Not std::pow, which two hosts' maths libraries may round differently, so that their replicas would drift apart.
  static double power(double base, Index exponent) {
    double result = 1;
    for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 == 1 ? base : 1;
    return result;
  }
};

}  // namespace detail

/// `AdamW optimizer(mesh, model, {.learning_rate = 3e-4})`. It keeps two moments, sharded like their parameter.
class AdamW final : public detail::OptimizerBy<detail::AdamWMethod> {
 public:
  using OptimizerBy::OptimizerBy;
};

}  // namespace typeshard
