// One rank's trainer for next-token prediction, which reads no file and prints nothing.
#pragma once

#include <typeshard/pipeline.hpp>

#include "stages.hpp"
#include "training_options.hpp"

namespace lm {

struct StepResult {
  double loss = 0;
  // False if a gradient was not finite, or the batch was empty.
  bool applied = false;
};

// `Parts` has weights and activations of type A, on a `Stage`.
template <class Parts, class A, class Device>
class Trainer {
 public:
  Trainer(const World<Device>& world, const Settings& settings, const TrainingOptions& options)
      : options_(options),
        mesh_(submesh<dp, cp, tp>(world)),
        pipeline_(world, pp{}, options.pipeline(settings.layers)),
        model_(mesh_, options.applied_to(settings), local_parts(pipeline_, settings.layers),
               [&](const auto& part) {
                 if (options.fsdp) fully_shard<dp>(part);
               }),
        optimizer_(world, model_) {
    if (options.zero_bubble) pipeline_.set_schedule(options.schedule());
    if (settings.tied && model_.embed) pipeline_.tie(model_.embed->tokens.weight);
    if (settings.tied && model_.head && !model_.embed) pipeline_.tie(model_.head->scores.weight);
  }

  const Model<Parts>& model() const { return model_; }
  AdamW& optimizer() { return optimizer_; }

  StepResult step(const Batch& batch) {
    const double loss = pipeline_.train(batch.rows, Stages<Parts, A, Device>(mesh_, model_, batch, options_.recompute));
    const bool applied = optimizer_.step({.max_norm = 1}).applied;
    optimizer_.zero_grad();
    for_stateful_blocks([&](const auto& block) { block.end_step(applied); });
    return {loss, applied};
  }

  // The loss alone, by a forward pass that changes nothing.
  double evaluate(const Batch& batch) {
    const double loss = pipeline_.evaluate(batch.rows, Stages<Parts, A, Device>(mesh_, model_, batch, false));
    for_stateful_blocks([&](const auto& block) { block.end_step(false); });
    return loss;
  }

 private:
  // Visits the blocks that accumulate their experts' loads over the micro-batches of a step.
  void for_stateful_blocks([[maybe_unused]] const auto& visit) const {
    if constexpr (requires { &Parts::Block::end_step; }) {
      for (const auto& block : model_.blocks) {
        if (block) visit(*block);
      }
    }
  }

  TrainingOptions options_;
  Stage<Device> mesh_;
  Pipeline<World<Device>, pp> pipeline_;
  Model<Parts> model_;
  AdamW optimizer_;
};

// Calls `body(trainer)` with a trainer of the right family and precision, whose weights are zeros.
template <class Device>
void with_trainer(const World<Device>& world, const Settings& settings, const TrainingOptions& options, auto&& body) {
  const auto in = [&]<class A>(A /*precision*/) {
    with_family<A, A, Stage<Device>>(settings.family, [&]<class Parts>(std::type_identity<Parts> /*parts*/) {
      Trainer<Parts, A, Device> trainer(world, settings, options);
      body(trainer);
    });
  };
  if (options.bf16) {
    in(bf16{});
  } else {
    in(float{});
  }
}

}  // namespace lm
