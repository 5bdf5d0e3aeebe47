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
  // Likewise, and each may be empty.
  std::function<Index(Index row, Index position)> attention_mask{}, position_id{};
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
        order_(balanced_order<cp>(batch.length - 1, mesh)) {}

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
    return redistribute<tp, Shard<1>>((*model_.embed)(ids(batch_.id, part, 0), context(part).positions));
  }

  Hidden layer(Index i, const Hidden& x, const MicroBatch& part) const {
    const auto run = [own = context(part), &block = *model_.blocks[static_cast<std::size_t>(i)]](const Hidden& given) {
      const Gathered use(block);
      return block(given, own.rotation, own.mask);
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
  // What all the layers share for one micro-batch.
  struct Context {
    Index offset = -1, rows = -1;
    Ids positions;
    decltype(Parts::rotation(Settings{}, Ids{})) rotation;
    AttentionMask mask;
  };

  // Without padding or positions, micro-batches of one size have the same.
  const Context& context(const MicroBatch& part) const {
    const Index offset = batch_.attention_mask || batch_.position_id ? part.offset : 0;
    if (latest_.offset == offset && latest_.rows == part.rows) return latest_;
    const Matrix shape{part.rows, batch_.length - 1};
    const auto listed = [&](const std::function<Index(Index, Index)>& value) {
      std::vector<Index> list;
      for (Index row = offset; value && row < offset + part.rows; ++row) {
        for (Index i = 0; i + 1 < batch_.length; ++i) list.push_back(value(row, i));
      }
      return list;
    };
    const Ids positions =
        ids(batch_.position_id ? batch_.position_id : [](Index /*row*/, Index i) { return i; }, part, 0);
    const MaskOptions lists{
        .attention_mask = listed(batch_.attention_mask), .position_ids = listed(batch_.position_id), .order = order_};
    return latest_ = {offset, part.rows, positions, Parts::rotation(model_.settings, positions), {mesh_, shape, lists}};
  }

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
  mutable Context latest_;
};

}  // namespace lm
