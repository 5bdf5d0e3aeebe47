// What stays the same over many steps, and on any number of threads.
#include <doctest/doctest.h>

#include <cstdint>
#include <typeshard/train.hpp>
#include <typeshard/transformer.hpp>
#include <vector>

#include "support/ranks.hpp"

namespace {

using namespace support;
using namespace typeshard;

// Has an operation for each kind of kernel that shares out its work.
template <class M>
struct Network {
  VocabParallelEmbedding<float, dyn, dyn, M, tp> table;
  LayerNorm<float, dyn, M> norm;
  SwiGluMlp<float, dyn, dyn, M, tp> mlp;

  Network(const M& mesh, Index words, Index hidden)
      : table(mesh, Shape<dyn, dyn>{words, hidden}, Key{1}),
        norm(mesh, Shape<dyn>{hidden}, 1e-5),
        mlp(mesh, Shape<dyn, dyn>{hidden, hidden + 3}, Key{2}) {}

  void parameters(auto& list) const {
    list.add("table", table);
    list.add("norm", norm);
    list.add("mlp", mlp);
  }

  auto loss(const M& mesh, Index tokens, Index step) const {
    const Index words(table.weight.template extent<0>());
    const auto ids =
        tabulate<On<dp, Shard<0>>>(mesh, Shape<dyn>{tokens}, [&](Index i) { return (i * i + step) % words; });
    const Gathered use(*this);
    const auto x = dropout(table(ids), 0.1, Key{static_cast<std::uint64_t>(step)});
    const auto y = softmax<1>(x) + silu(mlp(norm(x))) * norm.bias + mlp(x);
    return cross_entropy(table.tied_head()(y), ids) + redistribute<dp, Replicate>(mean(y));
  }
};

TEST_CASE("a long run holds no more memory than a short one, and asks the system for none") {
  on_mesh<Plane>({2, 1}, [](Plane mesh) {
    const Network network(mesh, 7, 4);
    fully_shard<dp>(network);
    AdamW optimizer(mesh, network);
    const auto after = [&](Index steps) {
      for (Index step = 0; step < steps; ++step) {
        backward(network.loss(mesh, 5, step));
        optimizer.step();
        optimizer.zero_grad();
      }
      return mesh.memory();
    };
    const MemoryUse early = after(3);
    const MemoryUse late = after(60);
    CHECK(optimizer.steps() == 63);
    CHECK(late.bytes_in_use == early.bytes_in_use);
    CHECK(late.peak_bytes == early.peak_bytes);
    CHECK(late.system_allocations == early.system_allocations);

    // Even between the two passes.
    const auto loss = network.loss(mesh, 5, 0);
    Parameters(network).freeze();
    backward(loss);
    CHECK(optimizer.step().grad_norm == 0);
  });
}

#ifndef TYPESHARD_TEST_CUDA
TEST_CASE("training gives the same bits on any number of threads") {
  const auto trained = [](int threads) {
    std::vector<float> values;
    const auto body = [&](Plane mesh) {
      const Network network(mesh, 131, 141);
      AdamW optimizer(mesh, network);
      const auto loss = network.loss(mesh, 251, 0);
      backward(loss);
      const auto norm = static_cast<float>(optimizer.step().grad_norm);
      for (const auto& more : {to_vector(loss), to_vector(network.table.weight), to_vector(network.table.weight.grad()),
                               to_vector(network.norm.weight.grad()), to_vector(network.mlp.gate_up.grad())}) {
        values.insert(values.end(), more.begin(), more.end());
      }
      values.push_back(norm);
    };
    launch<Plane>({1, 1}, body, {.threads = threads});
    return values;
  };
  const bool is_same = trained(3) == trained(1);
  CHECK(is_same);
}
#endif

}  // namespace
