// Stochastic gradient descent, with momentum.
#pragma once

#include "typeshard/train/optim/optimizer.hpp"

namespace typeshard {

/// As in `torch.optim.SGD`.
struct SgdOptions {
  double learning_rate = 1e-3;
  double momentum = 0;
  double dampening = 0;
  /// Added to the gradient, as an L2 penalty.
  double weight_decay = 0;
  bool nesterov = false;
};

namespace detail {

struct SgdMethod {
  using Options = SgdOptions;
  using Rule = SgdRule;
  static constexpr const char* name = "Sgd";
  static constexpr const char* moment_names[] = {"momentum_buffer", nullptr};

  static void check(const Options& o, const CallSite& site) {
    require_amount("learning_rate", o.learning_rate, site);
    require_amount("momentum", o.momentum, site);
    require_amount("weight_decay", o.weight_decay, site);
    require_option(o.dampening >= 0 && o.dampening <= 1, "dampening", o.dampening, "in [0, 1]", site);
    require_option(!o.nesterov || o.momentum > 0, "momentum", o.momentum, "positive with nesterov", site);
    require_option(!o.nesterov || o.dampening == 0, "dampening", o.dampening, "0 with nesterov", site);
  }

  static int moments(const Options& o) { return o.momentum > 0 ? 1 : 0; }

  // The first gradient enters the buffer undamped.
  static Rule rule(const Options& o, Index step, double scale) {
    if (o.momentum == 0) return {scale, o.weight_decay, 1, 0, 1, 0, o.learning_rate};
    const double take = step == 1 ? 1 : 1 - o.dampening;
    if (o.nesterov) return {scale, o.weight_decay, o.momentum, take, 1, o.momentum, o.learning_rate};
    return {scale, o.weight_decay, o.momentum, take, 0, 1, o.learning_rate};
  }
};

}  // namespace detail

/// `Sgd optimizer(mesh, model, {.learning_rate = 0.1, .momentum = 0.9})`. Without momentum it keeps no buffer.
class Sgd final : public detail::OptimizerBy<detail::SgdMethod> {
 public:
  using OptimizerBy::OptimizerBy;
};

}  // namespace typeshard
