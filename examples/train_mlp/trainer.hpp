// A residual MLP that learns which of its first inputs is the largest, with data, tensor and sequence parallelism.
#pragma once

#include <cstdint>
#include <vector>

#include "typeshard/train.hpp"

namespace train_mlp {

using namespace typeshard;

struct dp : Axis<"dp"> {};
struct tp : Axis<"tp"> {};

// Most rank counts split these unevenly.
inline constexpr Index tokens = 45;
inline constexpr Index hidden = 22;
inline constexpr Index ffn = 67;
inline constexpr Index classes = 10;

template <class M>
struct Block {
  TensorOn<float, Shape<hidden>, M> norm;
  GeluMlp<float, hidden, ffn, M, tp> mlp;

  Block(const M& mesh, Key key)
      : norm(tabulate<Replicate, Replicate>(mesh, Shape<hidden>{}, [](Index /*i*/) { return 1.0F; })),
        mlp(mesh, Shape<hidden, ffn>{}, key) {}

  void parameters(auto& list) const {
    list.add("norm", norm);
    list.add("mlp", mlp);
  }
};

template <class M>
struct Network {
  // The tokens are split by dp, and between the MLPs by tp too.
  using Activations = Tensor<float, Shape<tokens, hidden>, M, Shard<0>, Shard<0>>;

  std::vector<Block<M>> blocks;
  ColumnParallelLinear<float, classes, hidden, M, tp> head;

  Network(const M& mesh, Key key, bool with_fsdp)
      : blocks{Block<M>(mesh, key.fold(0)), Block<M>(mesh, key.fold(1))},
        head(mesh, Shape<classes, hidden>{}, key.fold(2)) {
    if (!with_fsdp) return;
    for (const Block<M>& block : blocks) fully_shard<dp>(block);
    fully_shard<dp>(head);
  }

  void parameters(auto& list) const {
    list.add("blocks", blocks);
    list.add("head", head);
  }

  auto operator()(Activations x) const {
    for (const Block<M>& block : blocks) {
      const Gathered use(block);
      x = x + block.mlp(rms_norm(x, block.norm, 1e-5));
    }
    const Gathered use(head);
    return head(x);
  }
};

// An input in [-2, 2), by a hash that is easy to repeat in Python.
inline float input(Key key, Index step, Index token, Index feature) {
  std::uint64_t z = key.seed() + static_cast<std::uint64_t>((step * tokens + token) * hidden + feature);
  for (int round = 0; round < 3; ++round) z = (z ^ (z >> 29U)) * 0x9e3779b97f4a7c15U;
  return static_cast<float>(z >> 48U) / 16384 - 2;
}

inline Index label(Key key, Index step, Index token) {
  Index best = 0;
  for (Index feature = 1; feature < classes; ++feature) {
    if (input(key, step, token, feature) > input(key, step, token, best)) best = feature;
  }
  return best;
}

template <class M>
struct Trainer {
  M mesh;
  Network<M> network;
  AdamW optimizer;

  Trainer(const M& ranks, Key key, bool with_fsdp)
      : mesh(ranks), network(ranks, key, with_fsdp), optimizer(ranks, network, {.learning_rate = 3e-3}) {}

  // Trains on batch `number`, and returns its loss. Each rank generates only its own tokens.
  float step(Key key, Index number) {
    const auto x = tabulate<Shard<0>, Shard<0>>(mesh, Shape<tokens, hidden>{},
                                                [&](Index token, Index i) { return input(key, number, token, i); });
    const auto labels =
        tabulate<Shard<0>, Replicate>(mesh, Shape<tokens>{}, [&](Index token) { return label(key, number, token); });
    const auto loss = cross_entropy(network(x), labels);
    backward(loss);
    if (!optimizer.step({.max_norm = 1}).applied) throw Error("typeshard: the gradients are not finite");
    optimizer.zero_grad();
    return to_vector(loss)[0];
  }
};

}  // namespace train_mlp
