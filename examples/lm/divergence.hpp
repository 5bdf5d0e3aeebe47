// Stops a run whose weights have diverged, before they can be saved.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "corpus.hpp"

namespace lm {

/// One bad loss may only mean a hard batch, so the weights are then evaluated on this job's first batch, whose initial
/// loss is known. All ranks see the same losses, and so make the same decision.
class DivergenceCheck {
 public:
  /// `evaluate` gives a batch's loss by a forward pass, and is collective.
  DivergenceCheck(Index vocabulary, std::function<double(const Tokens&)> evaluate)
      : uniform_loss_(std::log(static_cast<double>(vocabulary))), evaluate_(std::move(evaluate)) {}

  /// `loss` is from before the update. A run that will not save may continue with a high loss.
  void after_step(Index step, Tokens batch, double loss, bool was_applied, bool is_saving) {
    constexpr Index most_skipped = 10;
    step_ = step;
    skipped_ = was_applied ? 0 : skipped_ + 1;
    if (skipped_ == most_skipped)
      stop("the gradients were not finite in " + std::to_string(skipped_) + " steps in a row");
    if (first_ && (!was_applied || (is_saving && is_bad(loss)))) check_first_batch();
    if (!was_applied) return;
    if (!first_) {
      first_ = batch;
      first_loss_ = loss;
    }
    unchecked_ = std::move(batch);
  }

  /// Takes a forward pass, since no loss has been computed after the last update.
  void before_save() {
    require_an_update();
    if (!unchecked_) return;
    const double loss = evaluate_(*unchecked_);
    unchecked_.reset();
    if (!std::isfinite(loss)) stop("the loss is not finite");
    if (is_bad(loss)) check_first_batch();
  }

  void require_an_update() const {
    if (!first_ && skipped_ > 0) stop("the gradients were not finite in any step");
  }

 private:
  // Activations that overflow in a norm become zeros, and every token then has the same score.
  bool is_uniform(double loss) const { return std::abs(loss - uniform_loss_) <= 2e-6 * uniform_loss_; }

  // A collapsed model still learns token frequencies and so beats the uniform loss; hence the halfway limit.
  bool is_bad(double loss) const {
    return !std::isfinite(loss) || loss > std::max(1.5 * first_loss_, (first_loss_ + uniform_loss_) / 2) ||
           (is_uniform(loss) && std::abs(first_loss_ - uniform_loss_) > 1e-3);
  }

  void check_first_batch() const {
    const double loss = evaluate_(*first_);
    if (!is_bad(loss)) return;
    stop("the loss on this job's first batch went from " + std::to_string(first_loss_) + " to " + std::to_string(loss) +
         (is_uniform(loss) ? ", that of equal scores for all tokens" : ""));
  }

  [[noreturn]] void stop(const std::string& evidence) const {
    throw typeshard::Error("typeshard: the run has diverged by step " + std::to_string(step_) + ": " + evidence +
                           ". These weights are not saved, and the last save is kept; try a lower --lr");
  }

  double uniform_loss_;
  std::function<double(const Tokens&)> evaluate_;
  std::optional<Tokens> first_;
  double first_loss_ = 0;
  // The batch of the last update, until the weights have been evaluated on it.
  std::optional<Tokens> unchecked_;
  Index step_ = 0;
  Index skipped_ = 0;
};

}  // namespace lm
