// A dry rank's traffic and memory are a real rank's, and its FLOPs and times are what the sizes say.
#include <doctest/doctest.h>

#include <cstddef>
#include <vector>

#include "support/ranks.hpp"
#include "support/splits.hpp"
#include "typeshard/checkpoint.hpp"
#include "typeshard/dry_run.hpp"
#include "typeshard/train.hpp"
#include "typeshard/transformer.hpp"

namespace {

using namespace support;
using namespace typeshard;

using DryLine = Mesh<Dry, tp>;
using DryPlane = Mesh<Dry, dp, tp>;
using DryCube = Mesh<Dry, dp, cp, tp>;
using Matrix = Shape<dyn, dyn>;
using S0 = Shard<0>;
using S1 = Shard<1>;

constexpr Hardware like_real{.is_gpu = !std::same_as<Device, Cpu>};

// Round numbers, and no cost but the one that a test looks at.
constexpr Hardware plain{.flops_per_second = 1e6,
                         .memory_bytes_per_second = 1e30,
                         .kernel_latency = 0,
                         .ranks_per_host = 4,
                         .within_host = {1e6, 0},
                         .between_hosts = {1e4, 0}};

template <class M>
struct Layer {
  TensorOn<bf16, Shape<dyn, dyn, dyn, dyn>, M, On<tp, S0>> query;
  TensorOn<bf16, Shape<dyn, dyn, dyn>, M, On<tp, S0>> key;
  TensorOn<bf16, Shape<dyn, dyn, dyn, dyn>, M, On<tp, S1>> output;
  TensorOn<bf16, Shape<dyn>, M> norm;

  explicit Layer(const M& mesh)
      : query(zeros<bf16, On<tp, S0>>(mesh, Shape<dyn, dyn, dyn, dyn>{3, 2, 4, 10})),
        key(zeros<bf16, On<tp, S0>>(mesh, Shape<dyn, dyn, dyn>{3, 4, 10})),
        output(zeros<bf16, On<tp, S1>>(mesh, Shape<dyn, dyn, dyn, dyn>{10, 3, 2, 4})),
        norm(zeros<bf16, On<tp, Replicate>>(mesh, Shape<dyn>{10})) {}

  void parameters(auto& list) const {
    list.add("query", query);
    list.add("key", key);
    list.add("output", output);
    list.add("norm", norm);
  }

  template <class X>
  X operator()(const X& x, const CausalMask& mask) const {
    const Gathered use(*this);
    const auto normed = rms_norm(x, norm, 1e-5);
    const auto k = linear(normed, key);
    return x + redistribute<tp, Replicate>(linear<3>(ring_attention(linear(normed, query), k, k, mask), output));
  }
};

template <class M>
void train(const M& mesh, bool with_fsdp) {
  const std::vector<Layer<M>> layers{Layer<M>(mesh), Layer<M>(mesh)};
  for (const Layer<M>& layer : layers) {
    if (with_fsdp) fully_shard<dp>(layer);
  }
  AdamW optimizer(mesh, layers);
  const CausalMask mask(mesh, balanced_order(21, mesh.size(cp{})));
  for (int step = 0; step < 2; ++step) {
    auto x = zeros<bf16, S0, S1, Replicate>(mesh, Shape<dyn, dyn, dyn>{3, 21, 10});
    for (const Layer<M>& layer : layers) x = layer(x, mask);
    backward(sum(x));
    optimizer.step();
    optimizer.zero_grad();
  }
}

TEST_CASE("every rank of a dry run has the traffic and the peak memory of a real one") {
  for (const Sizes& sizes : {Sizes{1, 1, 1}, {2, 1, 1}, {1, 1, 4}, {1, 3, 1}, {2, 2, 1}, {2, 1, 2}}) {
    for (const bool with_fsdp : {false, true}) {
      on_mesh<Cube>(sizes, [&](const Cube& mesh) {
        const auto run = [&](const auto& ranks) {
          train(ranks, with_fsdp);
          train(split_view(ranks, ranks.size()), with_fsdp);
        };
        run(mesh);
        const DryReport dry = dry_run<DryCube>(sizes, mesh.rank(), run, like_real);
        Traffic total;
        for (const AxisTraffic& axis : dry.traffic) {
          total.collectives += axis.collectives;
          total.bytes_received += axis.bytes_received;
        }
        CHECK(total.collectives == mesh.traffic().collectives);
        CHECK(total.bytes_received == mesh.traffic().bytes_received);
        CHECK(dry.peak.total() == mesh.memory().peak_bytes);
      });
    }
  }
}

TEST_CASE("terabytes on a million ranks take no memory, and read as zeros") {
  const DryReport report = dry_run<DryPlane>({1 << 17, 8}, 77777, [](const DryPlane& mesh) {
    CHECK(mesh.coordinate(dp{}) == 9722);
    const auto x = tabulate<S0, S1>(mesh, Matrix{Index{1} << 37, 1 << 20}, [](Index, Index) -> float { throw 0; });
    restart_dry_report(mesh);
    CHECK(to_vector(redistribute<tp, Replicate>(zeros<float, Replicate, S0>(mesh, Shape<dyn>{9}))) ==
          std::vector(9, 0.F));
    const auto whole = redistribute<tp, Replicate>(x);
  });
  CHECK(report.peak.activations == 9 * (Index{4} << 37));
  CHECK(report.traffic.size() == 1);
  CHECK(report.over("tp").collectives == 2);
  CHECK(report.over("tp").bytes_received == 7 * (Index{4} << 37) + Index{7} * 4);
  CHECK(report.over("dp").collectives == 0);
}

TEST_CASE("the peak is told by kind") {
  constexpr Index count = Index{1} << 20;
  for (const bool with_fsdp : {false, true}) {
    dry_run<DryPlane>({4, 1}, 1, [&](const DryPlane& mesh) {
      const auto w = zeros<bf16, Replicate, Replicate>(mesh, Matrix{1024, 1024});
      if (with_fsdp) fully_shard<dp>(w);
      AdamW optimizer(mesh, w);
      const auto pass = [&] {
        const Gathered use(w);
        backward(sum(linear(zeros<bf16, S0, Replicate>(mesh, Matrix{8, 1024}), w)));
      };
      pass();
      optimizer.step();
      const Gathered use(w);
      restart_dry_report(mesh);
      const auto x = zeros<float, Replicate, Replicate>(mesh, Matrix{10, 10});
      const PeakMemory peak = dry_report(mesh).peak;
      const Index own = with_fsdp ? count / 4 : count;
      CHECK(peak.total() >= mesh.memory().bytes_in_use);
      CHECK(peak.parameters == 2 * own);
      CHECK(peak.gradients == 2 * own);
      CHECK(peak.optimizer_state == 12 * own);
      CHECK(peak.gathered_parameters == (with_fsdp ? 2 * count : 0));
      CHECK(peak.activations == 400);
    });
  }
}

TEST_CASE("FLOPs are those of the products, and of the pairs that the mask leaves") {
  const auto multiply = [](const DryLine& mesh) {
    const auto x = zeros<bf16, Replicate>(mesh, Matrix{5, 7}).requires_grad();
    backward(sum(linear(x, zeros<bf16, S0>(mesh, Matrix{11, 7}).requires_grad())));
  };
  CHECK(dry_run<DryLine>(3, 2, multiply).flops == 3 * 2 * 5 * 7 * 3);

  for (const Index balanced_for : {1, 4}) {
    std::vector<double> flops;
    flops.reserve(4);
    for (Index rank = 0; rank < 4; ++rank) {
      flops.push_back(dry_run<DryCube>({1, 4, 1}, rank, [&](const DryCube& mesh) {
                        const auto q =
                            zeros<bf16, S0, S1, Shard<2>>(mesh, Shape<dyn, dyn, dyn, dyn, dyn>{1, 64, 1, 1, 8});
                        const auto k = zeros<bf16, S0, S1, Shard<2>>(mesh, Shape<dyn, dyn, dyn, dyn>{1, 64, 1, 8});
                        ring_attention(q, k, k, CausalMask(mesh, balanced_order(64, balanced_for)));
                      }).flops);
    }
    CHECK(flops[0] + flops[1] + flops[2] + flops[3] == 64.0 * 65 / 2 * 32);
    CHECK(flops[0] == (balanced_for == 4 ? flops[3] : 16.0 * 17 / 2 * 32));
  }
}

TEST_CASE("a transfer takes the time of its slower link, and a started one hides behind computing") {
  const auto gather = [](const DryLine& mesh) {
    redistribute<Replicate>(zeros<float, S0>(mesh, Matrix{mesh.size(), 250}));
  };
  CHECK(dry_run<DryLine>(4, 1, gather, plain).seconds == doctest::Approx(3e-3));
  // Each of the four ranks of a host fetches one of the other host's pieces.
  CHECK(dry_run<DryLine>(8, 1, gather, plain).seconds == doctest::Approx(0.1));

  const DryReport overlapped = dry_run<DryLine>(
      4, 0,
      [](const DryLine& mesh) {
        const auto x = zeros<bf16, Replicate>(mesh, Matrix{10, 10});
        auto pending = start_redistribute<Replicate>(zeros<float, S0>(mesh, Matrix{4, 250}));
        linear(x, x);
        pending.wait();
      },
      plain);
  CHECK(overlapped.compute_seconds == doctest::Approx(2e-3));
  CHECK(overlapped.seconds == doctest::Approx(3e-3));
  CHECK(overlapped.over("tp").exposed_seconds == doctest::Approx(1e-3));
}

struct Crashing {
  static constexpr Signature signature{"ij->ij"};
  void kernel(auto out, auto x) const { out.data()[0] = x.data()[0]; }
  void backward(auto dx, auto g, auto /*x*/) const { dx.data()[0] = g.data()[0]; }
};

TEST_CASE("a user's kernels are not called, and launch runs every rank dry") {
  launch<DryLine>(2, [](const DryLine& mesh) {
    const auto x = zeros<float, S0>(mesh, Matrix{4, 3}).requires_grad();
    backward(sum(apply_op(Crashing{}, x)));
    CHECK(to_vector(x.grad()) == std::vector(12, 0.F));
    CHECK(dry_report(mesh).over("tp").bytes_received == mesh.traffic().bytes_received);
  });
}

TEST_CASE("a dry run refuses what a real one does, and bad arguments") {
  const auto mismatch = [](const DryLine& mesh) {
    linear(zeros<bf16, Replicate>(mesh, Matrix{2, 3}), zeros<bf16, S0>(mesh, Matrix{2, 4}));
  };
  CHECK(mentions(error_of([&] { dry_run<DryLine>(4096, 4095, mismatch); }), "on rank 4095"));
  const auto save = [](const DryLine& mesh) { SafetensorsWriter(mesh).write("no such folder/zeros.safetensors"); };
  CHECK(mentions(error_of([&] { dry_run<DryLine>(4, 0, save); }), "nothing to save"));
  CHECK(mentions(error_of([&] { dry_run<DryLine>(4, 4, mismatch); }), "there is no rank 4 in a mesh of 4"));
  CHECK(
      mentions(error_of([&] { dry_run<DryLine>(4, 0, mismatch, {.ranks_per_host = 0}); }), "Hardware::ranks_per_host"));
}

}  // namespace
