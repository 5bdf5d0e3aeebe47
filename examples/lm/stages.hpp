// A model as the `stages` object of a Pipeline; with one stage and one micro-batch, a plain forward pass.
#pragma once

#include <cstddef>
#include <functional>
#include <typeshard/pipeline.hpp>
#include <vector>

#include "model.hpp"

namespace lm {

template <class Device>
using World = Mesh<Device, pp, dp, cp, tp>;

// The mesh of a model's tensors.
template <class Device>
using Stage = Mesh<Device, dp, cp, tp>;

// One step's global batch. A rank asks only for its own ids.
struct Batch {
  Index rows = 0;
  Index length = 0;
  std::function<Index(Index row, Index position)> id;
  // As in transformers: the target at that position, or -100 for none. Empty if the ids are the targets.
  std::function<Index(Index row, Index position)> label{};
};

template <class M>
LocalParts local_parts(const Pipeline<M, pp>& pipeline, Index layers) {
  LocalParts held{pipeline.is_first(), pipeline.is_last()};
  for (Index layer = 0; layer < layers; ++layer) held.layers.push_back(pipeline.holds(layer));
  return held;
}

// `Parts` has weights and activations of type A, on a `Stage`.
template <class Parts, class A, class Device>
class Stages {
 public:
  using M = Stage<Device>;
  using Ids = TensorOn<Index, Matrix, M, On<dp, Shard<0>>, On<cp, Shard<1>>>;
  using Positions = TensorOn<Index, Vector, M, On<cp, Shard<0>>>;
  // [batch, tokens, hidden]. Between the layers tp splits the tokens too, which is sequence parallelism; so no two
  // ranks send the same bytes to the next stage.
  using Hidden = Tensor<A, Shape<dyn, dyn, dyn>, M, Shard<0>, Shard<1>, Shard<1>>;

  // A row's last token is only a target, and its first only an input. The tokens are put in an order that gives each
  // rank along cp as much attention to compute; the mean loss does not depend on their order.
  Stages(const M& mesh, const Model<Parts>& model, const Batch& batch, bool recomputes)
      : mesh_(mesh),
        model_(model),
        batch_(batch),
        recomputes_(recomputes),
        order_(balanced_order(batch.length - 1, mesh.size(cp{}))),
        positions_(distribute<On<cp, Shard<0>>>(mesh, View{order_.data(), Vector{batch.length - 1}})),
        rotation_(Parts::rotation(model.settings, positions_)),
        mask_(mesh, order_) {}

  auto shape(const MicroBatch& part) const {
    return Shape<dyn, dyn, dyn>{part.rows, batch_.length - 1, model_.settings.hidden};
  }

  // The loss is a mean over the targets of the whole batch, so a micro-batch counts by how many of them it has.
  double weight(const MicroBatch& part) const {
    if (!batch_.label) return static_cast<double>(part.rows);
    double targets = 0;
    for (Index row = part.offset; row < part.offset + part.rows; ++row) {
      for (Index i = 1; i < batch_.length; ++i)
        targets += batch_.label(row, i) != CrossEntropyOptions{}.ignore_index ? 1 : 0;
    }
    return targets;
  }

  // Under FSDP a part has its weights only while it is `Gathered`. Without FSDP, `Gathered` does nothing.
  Hidden input(const MicroBatch& part) const {
    const Gathered use(*model_.embed);
    return redistribute<tp, Shard<1>>((*model_.embed)(ids(batch_.id, part, 0), positions_));
  }

  Hidden layer(Index i, const Hidden& x, const MicroBatch& /*part*/) const {
    const auto run = [this, &block = *model_.blocks[static_cast<std::size_t>(i)]](const Hidden& given) {
      const Gathered use(block);
      return block(given, rotation_, mask_);
    };
    return recomputes_ ? recompute(run, x) : run(x);
  }

  auto loss(const Hidden& x, const MicroBatch& part) const {
    const Gathered use(*model_.head);
    // On a rank that has both, a tied head's weight is in the embedding's FSDP unit.
    const Gathered table(model_.head->scores);
    return cross_entropy((*model_.head)(x), ids(batch_.label ? batch_.label : batch_.id, part, 1));
  }

 private:
  // The id `ahead` tokens after each position.
  Ids ids(const std::function<Index(Index, Index)>& id, const MicroBatch& part, Index ahead) const {
    return tabulate<On<dp, Shard<0>>, On<cp, Shard<1>>>(
        mesh_, Matrix{part.rows, batch_.length - 1},
        [&](Index row, Index i) { return id(part.offset + row, order_[static_cast<std::size_t>(i)] + ahead); });
  }

  M mesh_;
  const Model<Parts>& model_;
  const Batch& batch_;
  bool recomputes_;
  std::vector<Index> order_;
  Positions positions_;
  decltype(Parts::rotation(Settings{}, Positions{})) rotation_;
  CausalMask mask_;
};

}  // namespace lm
