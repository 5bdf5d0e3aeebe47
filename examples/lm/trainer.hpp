// One rank's share of training a model on next-token prediction. It reads no file and prints nothing.
#pragma once

#include <cstddef>
#include <functional>
#include <typeshard/train.hpp>
#include <vector>

#include "model.hpp"
#include "training_options.hpp"

namespace lm {

template <class Device>
using World = Mesh<Device, pp, dp, cp, tp>;

// What a model lies on.
template <class Device>
using Stage = Mesh<Device, dp, cp, tp>;

// One step's global batch. A rank asks only for its own ids.
struct Batch {
  Index rows = 0;
  Index length = 0;
  std::function<Index(Index row, Index position)> id;
};

struct StepResult {
  float loss = 0;
  // False if a gradient was not finite.
  bool applied = false;
};

// `Parts` has weights and activations of type A, on a `Stage`.
template <class Parts, class A, class Device>
class Trainer {
 public:
  using M = Stage<Device>;
  using Ids = TensorOn<Index, Matrix, M, On<dp, Shard<0>>, On<cp, Shard<1>>>;
  using Positions = TensorOn<Index, Vector, M, On<cp, Shard<0>>>;
  // [batch, tokens, hidden]. Between the layers tp splits the tokens too, which is sequence parallelism.
  using Hidden = Tensor<A, Shape<dyn, dyn, dyn>, M, Shard<0>, Shard<1>, Shard<1>>;

  // What the parts need to know of the order of the tokens.
  struct Context {
    std::vector<Index> order;
    Positions positions;
    decltype(Parts::rotation(Settings{}, positions)) rotation;
    CausalMask mask;
  };

  Trainer(const World<Device>& world, const Settings& settings, const TrainingOptions& options)
      : options_(options),
        mesh_(submesh<dp, cp, tp>(world)),
        model_(mesh_, settings, {},
               [&](const auto& part) {
                 if (options.fsdp) fully_shard<dp>(part);
               }),
        optimiser_(world, model_) {}

  const Model<Parts>& model() const { return model_; }
  AdamW& optimiser() { return optimiser_; }

  StepResult step(const Batch& batch) {
    const float loss = find_gradients(batch);
    const bool applied = optimiser_.step({.max_norm = 1}).applied;
    optimiser_.zero_grad();
    return {loss, applied};
  }

 private:
  // Returns the mean loss over the global batch.
  float find_gradients(const Batch& batch) const {
    // A row's last token is only a target, and its first only an input.
    const Context context = context_for(batch.length - 1);
    Hidden x = embed(ids(batch, context, 0), context);
    for (std::size_t i = 0; i < model_.blocks.size(); ++i) x = layer(i, x, context);
    const auto mean = loss(std::exchange(x, {}), ids(batch, context, 1));
    backward(mean);
    return to_vector(mean)[0];
  }

  Context context_for(Index tokens) const {
    const std::vector<Index> order = balanced_order(tokens, options_.cp);
    const Positions positions = distribute<On<cp, Shard<0>>>(mesh_, View{order.data(), Vector{tokens}});
    return {order, positions, Parts::rotation(model_.settings, positions), CausalMask(mesh_, order)};
  }

  // The ids `ahead` of each position.
  Ids ids(const Batch& batch, const Context& context, Index ahead) const {
    return tabulate<On<dp, Shard<0>>, On<cp, Shard<1>>>(
        mesh_, Matrix{batch.rows, batch.length - 1},
        [&](Index row, Index i) { return batch.id(row, context.order[static_cast<std::size_t>(i)] + ahead); });
  }

  // Under FSDP a part has its weights while it is `Gathered`. Without it, that does nothing.
  Hidden embed(const Ids& tokens, const Context& context) const {
    const Gathered use(*model_.embed);
    return redistribute<tp, Shard<1>>((*model_.embed)(tokens, context.positions));
  }

  Hidden layer(std::size_t i, const Hidden& x, const Context& context) const {
    const auto run = [&block = *model_.blocks[i], rotation = context.rotation,
                      mask = context.mask](const Hidden& input) {
      const Gathered use(block);
      return block(input, rotation, mask);
    };
    return options_.recompute ? recompute(run, x) : run(x);
  }

  auto loss(const Hidden& x, const Ids& targets) const {
    const Gathered use(*model_.head);
    // A tied table is in the embedding's unit.
    const Gathered table(model_.head->scores);
    return cross_entropy((*model_.head)(x), targets);
  }

  TrainingOptions options_;
  M mesh_;
  Model<Parts> model_;
  AdamW optimiser_;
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
