// Parameters list a model once; FSDP gives the one-device gradients, in the promised collectives and memory.
#include <doctest/doctest.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "support/gradients.hpp"
#include "typeshard/train.hpp"

namespace {

using namespace support;
using namespace typeshard;

// FSDP runs along dp, and cp is plain data parallelism.
template <class... P>
using Weights = TensorOn<float, Shape<dyn, dyn>, Cube, P...>;
using Tokens = Tensor<float, Shape<dyn, dyn>, Cube, S0, S0, S0>;

struct Block {
  TensorOn<float, Shape<dyn>, Cube> norm;
  GeluMlp<float, dyn, dyn, Cube, tp> mlp;

  void parameters(auto& list) const {
    list.add("norm", norm);
    list.add("mlp", mlp);
  }

  Tokens operator()(const Tokens& x) const {
    const Gathered use(*this);
    return x + mlp(rms_norm(x, norm, 1e-5));
  }
};

struct Model {
  Weights<> first, last;
  TensorOn<float, Shape<>, Cube> gain;
  std::vector<Block> blocks;

  Model(const Cube& mesh, Index hidden, Index ffn, std::uint64_t layers = 3)
      : first(place<Weights<>>(mesh, smooth({hidden, hidden}, 1))),
        last(first),
        gain(place<decltype(gain)>(mesh, reference::scalar(0.5))) {
    for (std::uint64_t i = 0; i < layers; ++i) {
      blocks.push_back(
          {place<decltype(Block::norm)>(mesh, smooth({hidden}, 2)), {mesh, Shape<dyn, dyn>{hidden, ffn}, Key{i}}});
    }
    Parameters(*this).requires_grad();
  }

  void parameters(auto& list) const {
    list.add("first", first);
    list.add("blocks", blocks);
    list.add("last", last);
    list.add("gain", gain);
  }

  void shard(const FsdpOptions& options = {}) const {
    for (const Block& block : blocks) fully_shard<dp>(block, options);
    fully_shard<dp>(*this, options);
  }

  auto loss(Index stream, bool recomputes = false) const {
    const Gathered use(*this);
    Tokens x = linear(place<Tokens>(first.mesh(), smooth({7, Index(first.extent<1>())}, stream)), first);
    for (const Block& block : blocks) x = recomputes ? recompute(block, x) : block(x);
    return sum(tanh(linear(x, last))) * gain;
  }

  Values gradients() const {
    Values all;
    const auto add = [&](const auto& w) {
      for (const double value : values_of(gather_grad(w))) all.push_back(value);
    };
    add(first);
    add(gain);
    for (const Block& block : blocks) {
      add(block.norm);
      add(block.mlp.up.weight);
      add(block.mlp.up.bias);
      add(block.mlp.down.weight);
      add(block.mlp.down.bias);
    }
    return all;
  }
};

Index collectives_of(const Cube& mesh, const auto& action) {
  const Index before = mesh.traffic().collectives;
  action();
  return mesh.traffic().collectives - before;
}

struct rest : Axis<"rest"> {};

// Of two micro-batches, on this rank alone.
Values one_device_gradients(const Cube& mesh, Index hidden, Index ffn) {
  const Cube alone = submesh<dp, cp, tp>(refactor<rest, dp, cp, tp>(mesh, {mesh.size(), 1, 1, 1}));
  const Model model(alone, hidden, ffn);
  backward(model.loss(1) + model.loss(2));
  return model.gradients();
}

TEST_CASE("a model's tensors are listed once each, by path") {
  on_mesh<Cube>({1, 1, 1}, [](Cube mesh) {
    const Model model(mesh, 2, 2, 1);
    using Names = std::vector<std::string>;
    Parameters list(model);
    CHECK(list.names() == Names{"first", "blocks.0.norm", "blocks.0.mlp.up.weight", "blocks.0.mlp.up.bias",
                                "blocks.0.mlp.down.weight", "blocks.0.mlp.down.bias", "gain"});
    CHECK(list.filter([](const std::string& name) { return name.ends_with("norm"); }).names() ==
          Names{"blocks.0.norm"});
    CHECK(mentions(error_of([&] { list.add("gain", clone(model.gain)); }), "two tensors are listed under one name"));

    Parameters others;
    others.add("absent", std::unique_ptr<Block>());
    others.add("empty", Tokens());
    others.add("present", &model.gain);
    others.buffer("count", zeros<Index, R, R, R>(mesh, Shape<>{}));
    CHECK(others.names() == Names{"present", "count"});
  });
}

TEST_CASE("replicated, fully sharded and hybrid gradients equal one device's, beside tensor and sequence parallelism") {
  for (const Sizes& sizes : {Sizes{1, 1, 1}, {2, 1, 1}, {4, 1, 1}, {2, 2, 1}, {2, 1, 2}, {3, 2, 2}}) {
    on_mesh_and_view<Cube>(sizes, [](Cube mesh) {
      const Values expected = one_device_gradients(mesh, 5, 3);
      for (int variant = 0; variant < 4; ++variant) {
        const Model model(mesh, 5, 3);
        if (variant > 0) model.shard({.keep_gathered = variant == 2});
        const auto both = [&] {
          for (const Index stream : {1, 2}) backward(model.loss(stream, variant == 3));
        };
        both();
        expect_close(model.gradients(), expected, 1e-5);
        Parameters(model).zero_grad();
        accumulate_grad(mesh, both);
        expect_close(model.gradients(), expected, 1e-5);
      }
    });
  }
}

TEST_CASE("a unit costs one all-gather and one reduce-scatter, and another gather unless it is kept") {
  on_mesh<Cube>({2, 1, 1}, [](Cube mesh) {
    constexpr Index units = 4;
    constexpr Index bytes = Index{4 * 4 + 3 * (4 + 2 * 4 * 6 + 6 + 4)} * 4;
    for (int variant = 0; variant < 3; ++variant) {
      const Model model(mesh, 4, 6);
      model.shard({.keep_gathered = variant == 1});
      const Index resting = mesh.memory().bytes_in_use;
      for (int step = 0; step < 3; ++step) {
        Expect expect(mesh);
        const auto loss = model.loss(1, variant == 2);
        expect.spent({units, bytes / 2});
        backward(loss);
        // The scalar gain is not split, and its sum is the last collective.
        const Index gathers = variant == 1 ? 0 : 1;
        expect.spent({units * (1 + gathers) + 1, bytes / 2 * (1 + gathers) + 4});
        Parameters(model).zero_grad();
        CHECK(mesh.memory().bytes_in_use == resting + 4);
      }
    }
  });
}

TEST_CASE("the next unit is on its way while this one is used, and both are freed afterwards") {
  on_mesh<Cube>({2, 1, 1}, [](Cube mesh) {
    const Model model(mesh, 4, 6);
    model.shard();
    const Index resting = mesh.memory().bytes_in_use;
    const NoGrad scope(mesh);
    for (const Index expected : {1, 2}) {
      CHECK(collectives_of(mesh, [&] { const Gathered use(model.blocks[0]); }) == 1);
      CHECK(collectives_of(mesh, [&] { const Gathered use(model.blocks[1]); }) == expected);
      CHECK(collectives_of(mesh, [&] { const Gathered use(model.blocks[2]); }) == 2 - expected);
      CHECK(mesh.memory().bytes_in_use == resting);
    }
  });
}

TEST_CASE("frozen and unused parameters take no part in the reduce-scatter") {
  on_mesh<Cube>({3, 1, 1}, [](Cube mesh) {
    const std::vector<Weights<>> unit{place<Weights<>>(mesh, smooth({3, 3}, 1)),
                                      place<Weights<>>(mesh, smooth({3, 3}, 2)),
                                      place<Weights<>>(mesh, smooth({3, 3}, 3))};
    fully_shard<dp>(unit);
    unit[0].requires_grad();
    unit[2].requires_grad();
    const Dense x = smooth({5, 3}, 4);
    const auto loss = [&] {
      const Gathered use(unit);
      return sum(linear(linear(place<Tokens>(mesh, x), unit[0]), unit[1]));
    }();
    Expect expect(mesh);
    backward(loss);
    expect.spent({2, Index{3 + 1} * 2 * 3 * 4});
    const Function network = [&](const Denses& in) {
      return sum(flatten(linear(linear(x, in[0]), smooth({3, 3}, 2))), 0);
    };
    expect_close(values_of(gather_grad(unit[0])),
                 differences(network, {smooth({3, 3}, 1)}, 0, reference::scalar(1)).values, 1e-5);
    CHECK(values_of(gather_grad(unit[2])) == Values(9, 0));
  });
}

TEST_CASE("a sharded parameter cannot be used, written or asked for its gradient by mistake") {
  on_mesh<Cube>({2, 1, 1}, [](Cube mesh) {
    const Model model(mesh, 4, 6, 1);
    model.shard();
    Expect expect(mesh);
    const auto x = place<Tokens>(mesh, smooth({2, 4}, 1));
    CHECK(model.first.extent<0>() == 4);
    expect.refusal([&] { linear(x, model.first); }, {"while a Gathered of its layer is in scope"});
    expect.refusal([&] { model.first.grad(); }, {"gather_grad"});
    expect.refusal([&] { fully_shard<cp>(place<Vector<R, R>>(submesh<dp, tp>(mesh), smooth({2}, 1))); },
                   {"no such axis"});
    const Gathered use(model);
    expect.refusal([&] { model.first.mutable_local(); }, {"a gathered parameter is a copy"});
    expect.refusal([&] { model.blocks[0].norm.local(); }, {"while a Gathered of its layer is in scope"});
  });
}

TEST_CASE("a gathered copy does not outlast a step, and changing what is tracked or sharded midway is safe") {
  on_mesh<Cube>({2, 1, 1}, [](Cube mesh) {
    const auto x = place<Tokens>(mesh, smooth({2, 4}, 1)).requires_grad();
    const auto w = place<Weights<>>(mesh, smooth({4, 4}, 2));
    const auto early = clone(w).requires_grad();
    const auto before_sharding = sum(linear(x, early));
    fully_shard<dp>(early);
    CHECK(mentions(error_of([&] { backward(before_sharding); }), "after the forward pass used it"));

    fully_shard<dp>(w);
    const Gathered hoisted(w);
    const auto while_frozen = sum(linear(x, w));
    Sgd optimizer(mesh, std::vector{w}, {.learning_rate = 1});
    backward(while_frozen);
    CHECK(values_of(gather_grad(w)) == Values(16, 0));

    const Values old = values_of(w);
    backward(sum(w));
    optimizer.step();
    CHECK(mentions(error_of([&] { linear(x, w); }), "began after the last optimizer step"));
    const Gathered again(w);
    expect_close(values_of(w + 1), old, 1e-6);
  });
}

TEST_CASE("neither a cast of a parameter, nor an outer scope, nor evaluation keeps units gathered") {
  on_mesh<Cube>({2, 1, 1}, [](Cube mesh) {
    const Dense values = smooth({32, 32}, 1);
    const std::vector<Weights<>> layers{place<Weights<>>(mesh, values), place<Weights<>>(mesh, values)};
    fully_shard<dp>(layers[0]);
    fully_shard<dp>(layers[1], {.keep_gathered = true});
    fully_shard<dp>(layers);
    const auto x = place<Tokens>(mesh, smooth({2, 32}, 2)).requires_grad();
    const Index resting = mesh.memory().bytes_in_use;
    const Gathered outer(layers);
    {
      const NoGrad scope(mesh);
      const Gathered use(layers[1]);
    }
    const auto loss = [&] {
      const Gathered use(layers[0]);
      return sum(linear(x, transpose<0, 1>(cast<f16>(layers[0]))));
    }();
    CHECK(mesh.memory().bytes_in_use == resting + 4);
    backward(loss);
    expect_close(values_of(x.grad()), (sum(values, 1) + Dense{{2, 1}, {0, 0}}).values, 1e-2);
  });
}

TEST_CASE("a step refuses a parameter that only some of its ranks have used") {
  on_mesh<Cube>({2, 1, 1}, [](Cube mesh) {
    const auto w = place<Weights<On<dp, S0>>>(mesh, smooth({2, 2}, 1));
    Sgd optimizer(mesh, std::vector{w});
    const auto unused = zeros<float, S0, R, R>(mesh, w.shape()).requires_grad();
    backward(sum(from_local<S0, R, R>(mesh, w.shape(), to_local(mesh.rank() == 0 ? w : unused))));
    CHECK(mentions(error_of([&] { optimizer.step(); }), "a gradient on only some of the ranks"));
  });
}

#ifndef TYPESHARD_TEST_CUDA
TEST_CASE("ranks that use different parameters get an error, not a hang") {
  for (int variant = 0; variant < 4; ++variant) {
    const std::string error = error_of([&] {
      launch<Cube>({2, 1, 1}, [&](Cube mesh) {
        const Model model(mesh, 4, 4);
        if (variant > 0) model.shard();
        const auto x = place<Tokens>(mesh, smooth({2, 4}, 1));
        const Block& block = model.blocks[variant < 2 ? std::size_t(mesh.rank()) : 0];
        if (variant < 2 || (variant == 2 && mesh.rank() == 0)) backward(sum(block(x)));
        if (variant < 3) return;
        const Gathered use(block);
        const auto& bias = mesh.rank() == 0 ? block.norm : block.mlp.down.bias;
        backward(sum(x * bias));
      });
    });
    CHECK_MESSAGE(mentions(error, "every rank of a group must make the same calls"), variant, error);
  }
}
#endif

}  // namespace
