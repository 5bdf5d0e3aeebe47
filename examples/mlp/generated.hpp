// Two small networks on generated weights, tensor- and sequence-parallel.
#pragma once

#include "report.hpp"

namespace mlp {

// LayerNorm, a column-parallel 1024 -> 12, ReLU and a row-parallel 12 -> 11, on a split sequence: the network of
// pytorch/pytorch#129355. Taking the whole input for a piece, or dropping the all-gather, would not compile.
template <class M>
struct SmallNetwork {
  Tensor<float, Shape<64, 16, 1024>, M, Shard<1>> x;
  Tensor<float, Shape<1024>, M, Replicate> scale, shift;
  ColumnParallelLinear<float, 12, 1024, M, tp> first;
  RowParallelLinear<float, 11, 12, M, tp, Partial<>> second;

  explicit SmallNetwork(const M& mesh)
      : x(normal<float, Shard<1>>(mesh, Shape<64, 16, 1024>{}, Key{1})),
        scale(1 + normal<float, Replicate>(mesh, Shape<1024>{}, Key{2}, 0.1)),
        shift(normal<float, Replicate>(mesh, Shape<1024>{}, Key{3}, 0.1)),
        first(mesh, Shape<12, 1024>{}, Key{4}),
        second(mesh, Shape<11, 12>{}, Key{5}) {}

  auto operator()(const Report<M>* report = nullptr) const {
    const auto normed = layer_norm(x, scale, shift, 1e-5);
    const auto gathered = redistribute<tp, Replicate>(normed);
    const auto hidden = relu(first(gathered));
    const auto terms = second(hidden);
    auto y = redistribute<tp, Shard<1>>(terms);
    if (report != nullptr) {
      report->stage("input", x);
      report->stage("LayerNorm", normed);
      report->plan(normed, gathered);
      report->stage("gathered", gathered);
      report->stage("Linear, ReLU", hidden);
      report->stage("Linear", terms);
      report->plan(terms, y);
      report->stage("output", y);
    }
    return y;
  }
};

// x + mlp(rms_norm(x)), as in a Llama layer. 1,373 features divide by no small rank count.
template <class M>
struct SwiGluBlock {
  Tensor<float, Shape<250, 512>, M, Shard<0>> x;
  Tensor<float, Shape<512>, M, Replicate> scale;
  SwiGluMlp<float, 512, 1373, M, tp> mlp;

  explicit SwiGluBlock(const M& mesh)
      : x(normal<float, Shard<0>>(mesh, Shape<250, 512>{}, Key{6})),
        scale(1 + normal<float, Replicate>(mesh, Shape<512>{}, Key{7}, 0.1)),
        mlp(mesh, Shape<512, 1373>{}, Key{8}) {}

  auto operator()(const Report<M>* report = nullptr) const {
    auto y = x + mlp(rms_norm(x, scale, 1e-5));
    if (report != nullptr) {
      report->stage("input", x);
      report->stage("gate and up weight", mlp.gate_up);
      report->stage("down weight", mlp.down.weight);
      report->stage("output", y);
    }
    return y;
  }
};

template <template <class> class Network, class M>
void show(const M& mesh, const std::string& title) {
  const Network<M> network(mesh);
  const Report report(mesh, title);
  const auto y = network(&report);
  report.cost(network);
  report.compare(y, [](const M& one) { return Network<M>(one)(); });
}

}  // namespace mlp
