// A pipeline gives the loss and the gradients of one device, in the promised traffic and memory.
#include "typeshard/pipeline.hpp"

#include <doctest/doctest.h>

#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "support/gradients.hpp"

namespace {

using namespace support;
using namespace typeshard;

struct pp : Axis<"pp"> {};
struct rest : Axis<"rest"> {};
using World = Mesh<Device, pp, dp, tp>;
using Pipe = Pipeline<World, pp>;

// Replicate on tp, so that the gradient at a boundary is a sum that must be finished before it leaves.
using Hidden = Tensor<float, Shape<dyn, dyn>, Plane, S0, Replicate>;
using Rows = Tensor<float, Shape<dyn, dyn>, Plane, Replicate, S0>;
using Columns = Tensor<float, Shape<dyn, dyn>, Plane, Replicate, Shard<1>>;

constexpr Index width = 5;
constexpr Index vocabulary = 7;
constexpr Index ignored = -100;

struct Block {
  Rows up;
  Columns down;

  void parameters(auto& list) const {
    list.add("up", up);
    list.add("down", down);
  }
};

// The table makes the input and scores the output. Rows 2 and 3 have no target.
struct Model {
  Plane mesh;
  Rows table;
  std::vector<std::optional<Block>> blocks;

  Model(const World& world, const Pipe& pipeline, Index layers) : mesh(submesh<dp, tp>(world)) {
    if (pipeline.is_first() || pipeline.is_last()) table = place<Rows>(mesh, smooth({vocabulary, width}, 1));
    for (Index i = 0; i < layers; ++i) {
      blocks.emplace_back();
      if (!pipeline.holds(i)) continue;
      blocks.back() = {place<Rows>(mesh, smooth({3, width}, 2 + i)), place<Columns>(mesh, smooth({width, 3}, 50 + i))};
    }
    Parameters(*this).requires_grad();
  }

  void parameters(auto& list) const {
    list.add("table", table);
    list.add("blocks", blocks);
  }

  void shard() const {
    for (const auto& block : blocks) fully_shard<dp>(block);
    fully_shard<dp>(table);
  }

  static Index target(Index row) { return row == 2 || row == 3 ? ignored : row * 3 % vocabulary; }
  static Index token(Index row) { return (row * 5 + 1) % vocabulary; }

  auto ids(const MicroBatch& batch, Index (*of)(Index)) const {
    return tabulate<S0, Replicate>(mesh, Shape<dyn>{batch.rows}, [&](Index i) { return of(batch.offset + i); });
  }

  static Shape<dyn, dyn> shape(const MicroBatch& batch) { return Shape<dyn, dyn>{batch.rows, width}; }

  static Index weight(const MicroBatch& batch) {
    Index count = 0;
    for (Index i = 0; i < batch.rows; ++i) count += target(batch.offset + i) == ignored ? 0 : 1;
    return count;
  }

  Hidden input(const MicroBatch& batch) const {
    const Gathered use(table);
    return redistribute<tp, Replicate>(embedding(table, ids(batch, token)));
  }

  Hidden layer(Index i, Hidden x, const MicroBatch& /*batch*/) const {
    const Block& block = blocks[detail::to_size(i)].value();  // NOLINT(bugprone-unchecked-optional-access)
    const Gathered use(block);
    // The input of a later stage requires a gradient, and must still take this.
    x += redistribute<tp, Replicate>(linear(tanh(linear(x, block.up)), block.down));
    return x;
  }

  auto loss(const Hidden& x, const MicroBatch& batch) const {
    const Gathered use(table);
    return cross_entropy(linear(x, table), ids(batch, target));
  }

  // By name, of what this rank holds.
  std::map<std::string, Values> gradients() const {
    std::map<std::string, Values> all;
    if (table.has_value()) all["table"] = values_of(gather_grad(table));
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const std::optional<Block>& block = blocks[i];
      if (!block) continue;
      all["up" + std::to_string(i)] = values_of(gather_grad(block->up));
      all["down" + std::to_string(i)] = values_of(gather_grad(block->down));
    }
    return all;
  }
};

// The whole model and the whole batch on this rank alone, by a plain backward pass.
struct OneDevice {
  World alone;
  Model model;

  OneDevice(const World& world, Index layers)
      : alone(submesh<pp, dp, tp>(refactor<rest, pp, dp, tp>(world, {world.size(), 1, 1, 1}))),
        model(alone, Pipe(alone, pp{}, {layers}), layers) {}

  double step(Index rows) const {
    const MicroBatch all{0, 0, rows};
    Hidden x = model.input(all);
    for (Index i = 0; i < Index(model.blocks.size()); ++i) x = model.layer(i, x, all);
    const auto loss = model.loss(x, all);
    backward(loss);
    return values_of(loss)[0];
  }

  void expect_gradients_of(const Model& part) const {
    const auto all = model.gradients();
    for (const auto& named : part.gradients()) {
      CAPTURE(named.first);
      expect_close(named.second, all.at(named.first), 2e-4);
    }
  }
};

// Every stage's, in order; zeros where there are none.
std::vector<Values> along_stages(const World& world, Values own, Index count) {
  own.resize(detail::to_size(count));
  const auto line = with_split<pp>(submesh<pp>(world), Balanced{});
  const auto all = to_vector(
      tabulate<S0>(line, Shape<dyn, dyn>{line.size(), count}, [&](Index, Index i) { return own[detail::to_size(i)]; }));
  std::vector<Values> parts;
  for (auto part = all.begin(); part != all.end(); part += count) parts.emplace_back(part, part + count);
  return parts;
}

struct Case {
  Sizes sizes;
  PipelineOptions options;
  Index rows;
  bool fsdp = false;
  bool zero_bubble = false;
};

TEST_CASE("a pipeline gives one device's loss and gradients, whatever the counts") {
  const Case cases[] = {
      {{1, 1, 1}, {3, 1, 1}, 5},
      {{1, 2, 1}, {3, 2, 3}, 7},
      {{2, 1, 2}, {3, 1, 4}, 9},
      {{2, 2, 1}, {5, 2, 3}, 7, true},
      {{2, 2, 2}, {4, 3, 5}, 6, true},
      {{3, 1, 1}, {7, 2, 7}, 11},
      {{4, 1, 1}, {2, 1, 2}, 7},
      {{4, 1, 1}, {9, 4, 9}, 10},
      {{3, 1, 1}, {4, 2, 8}, 5},
      {{3, 1, 1}, {4, 1, 2, {0, 4, 0}}, 5},
      {{1, 1, 1}, {3, 2, 2}, 5, false, true},
      {{3, 1, 2}, {5, 1, 4}, 9, false, true},
      {{2, 2, 2}, {4, 2, 5}, 7, true, true},
      {{4, 1, 1}, {6, 1, 2}, 3, false, true},
  };
  for (const Case& given : cases) {
    CAPTURE(&given - cases);
    on_mesh_and_view<World>(given.sizes, [&](World world) {
      Pipe pipeline(world, pp{}, given.options);
      const Model model(world, pipeline, given.options.layers);
      if (given.fsdp) model.shard();
      if (given.zero_bubble) pipeline.set_schedule(PipelineSchedule::zero_bubble(pipeline.schedule().size()));
      pipeline.tie(model.table);
      const OneDevice whole(world, given.options.layers);
      // The second step adds to the first, whose tied gradient must not be summed again.
      for (const Index rows : {given.rows, given.rows - 1}) {
        const double loss = whole.step(rows);
        CHECK(pipeline.evaluate(rows, model) == doctest::Approx(loss).epsilon(1e-5));
        CHECK(pipeline.train(rows, model) == doctest::Approx(loss).epsilon(1e-5));
        whole.expect_gradients_of(model);
      }
      const auto tied = along_stages(world, model.gradients()["table"], vocabulary * width);
      CHECK(tied.front() == tied.back());
    });
  }
}

// A replicated layer beside a tensor-parallel one, so that the two share a Partial gradient.
struct Adapted {
  using Stage = Mesh<Device, tp>;
  using X = Tensor<float, Shape<dyn, 4>, Stage, R>;

  GeluMlp<float, 4, 6, Stage, tp> mlp;
  Tensor<float, Shape<4, 4>, Stage, R> adapter;
  Index failing = -1;

  static auto shape(MicroBatch m) { return Shape<dyn, 4>{m.rows}; }
  X input(MicroBatch m) const { return normal<float, R>(adapter.mesh(), shape(m), Key{m.index}); }
  X layer(Index /*layer*/, const X& x, MicroBatch m) const {
    if (m.index == failing) throw Error("a layer failed");
    const X first = mlp(x);
    return mlp(first + linear(x, adapter));
  }
  static auto loss(const X& x, MicroBatch /*m*/) { return mean(x * x); }
};

TEST_CASE("a delayed weight gradient keeps its own dy, and is not left silently unfinished") {
  on_mesh<World>({1, 1, 3}, [](World world) {
    const auto stage = submesh<tp>(world);
    Adapted model{{stage, Key{1}}, normal<float, R>(stage, Shape<4, 4>{}, Key{2}).requires_grad()};
    Parameters(model.mlp).requires_grad();
    Pipe pipeline(world, pp{}, {2, 1, 2});
    pipeline.train(4, model);
    const Values expected = values_of(model.adapter.grad());
    model.adapter.zero_grad();
    const auto pass = [](Index batch, int kind) { return PipelineAction{{0, batch, kind > 0, kind > 1}}; };
    pipeline.set_schedule({{1, 1, 2}, {{pass(0, 0), pass(0, 1), pass(1, 0), pass(1, 1), pass(0, 2), pass(1, 2)}}});
    pipeline.train(4, model);
    expect_close(values_of(model.adapter.grad()), expected, 1e-5);
    model.failing = 1;
    CHECK(error_of([&] { pipeline.train(4, model); }) == "a layer failed");
    CHECK(mentions(error_of([&] { model.adapter.grad(); }), "left this gradient unfinished"));
  });
}

TEST_CASE("clipping and updates cover all stages, and tied copies keep the same bits") {
  on_mesh_and_view<World>({2, 2, 1}, [](World world) {
    Pipe pipeline(world, pp{}, {3, 2, 3});
    const Model model(world, pipeline, 3);
    model.shard();
    pipeline.tie(model.table);
    const OneDevice whole(world, 3);
    Sgd optimizer(world, model, {.learning_rate = 0.5});
    Sgd single(whole.alone, whole.model, {.learning_rate = 0.5});
    for (int step = 0; step < 3; ++step) {
      CHECK(pipeline.train(7, model, 64) == doctest::Approx(whole.step(7)).epsilon(1e-4));
      const double norm = single.step({.max_norm = 0.25}).grad_norm;
      CHECK(norm > 0.25);
      CHECK(optimizer.step({.max_norm = 0.25, .loss_scale = 64}).grad_norm == doctest::Approx(norm).epsilon(1e-4));
      optimizer.zero_grad();
      single.zero_grad();
    }
    const Gathered use(model.table);
    const auto tables = along_stages(world, values_of(model.table), vocabulary * width);
    CHECK(tables.front() == tables.back());
  });
}

TEST_CASE("a parameter may be shared by any stages, and the first ones may be frozen") {
  on_mesh<World>({3, 1, 1}, [](World world) {
    Pipe pipeline(world, pp{}, {3, 1, 2});
    Model model(world, pipeline, 3);
    OneDevice whole(world, 3);
    const auto share = [](Model& m) {
      Rows up = place<Rows>(m.mesh, smooth({3, width}, 9)).requires_grad();
      for (auto& block : m.blocks) {
        if (block) block->up = up;
      }
      return up;
    };
    share(whole.model);
    pipeline.tie(model.table);
    pipeline.tie(share(model), {2, 0, 1});
    CHECK(pipeline.train(6, model) == doctest::Approx(whole.step(6)).epsilon(1e-5));
    whole.expect_gradients_of(model);

    Pipe late(world, pp{}, {1, 1, 2, {0, 1, 0}});
    Model frozen(world, late, 1);
    OneDevice other(world, 1);
    if (frozen.table.has_value()) frozen.table = detach(frozen.table);
    late.tie(frozen.table);
    CHECK(late.train(6, frozen) == doctest::Approx(other.step(6)).epsilon(1e-5));
    frozen.table = {};
    other.expect_gradients_of(frozen);
  });
}

TEST_CASE("a pipeline follows a schedule of the user's") {
  on_mesh<World>({2, 1, 1}, [](World world) {
    std::vector<std::vector<PipelineAction>> lists(2);
    for (Index i = 0; i < 12; ++i) lists[detail::to_size(i % 2)].push_back({{i % 2, i / 2 % 3, i >= 6}});
    Pipe pipeline(world, pp{}, {2});
    pipeline.set_schedule(PipelineSchedule({2, 1, 3}, lists));
    CHECK(pipeline.schedule().max_in_flight(1) == 3);
    const Model model(world, pipeline, 2);
    pipeline.tie(model.table);
    const OneDevice whole(world, 2);
    CHECK(pipeline.train(8, model) == doctest::Approx(whole.step(8)).epsilon(1e-5));
    whole.expect_gradients_of(model);
    CHECK(std::isnan(pipeline.train(0, model)));
    whole.expect_gradients_of(model);
  });
}

// Every row counts.
struct Unweighted {
  const Model& model;
  Index stated_width = width;

  Shape<dyn, dyn> shape(Index /*layer*/, const MicroBatch& batch) const {
    return Shape<dyn, dyn>{batch.rows, stated_width};
  }
  Hidden input(const MicroBatch& batch) const { return model.input(batch); }
  Hidden layer(Index i, const Hidden& x, const MicroBatch& batch) const { return model.layer(i, x, batch); }
  // Partial along dp.
  static auto loss(const Hidden& x, const MicroBatch& /*batch*/) { return mean(x); }
};

TEST_CASE("each boundary is crossed once each way, and gradients are summed once a step") {
  on_mesh<World>({2, 2, 1}, [](World world) {
    for (const Index batches : {2, 6}) {
      const Pipe pipeline(world, pp{}, {2, 1, batches});
      const Model model(world, pipeline, 2);
      const Traffic before = world.traffic();
      const double loss = pipeline.train(12, Unweighted{model});
      const Traffic after = world.traffic();
      // All exchanges but the first and the last go both ways. Then the gradients, the loss's terms, and the loss.
      CHECK(after.collectives - before.collectives == batches + 1 + (pipeline.is_last() ? 3 : 2));
      const Index own = pipeline.is_last() ? 1 : vocabulary * width;
      CHECK(after.bytes_received - before.bytes_received == 4 * (6 * width + 2 * (3 * width) + own + 1));
      const OneDevice whole(world, 2);
      const MicroBatch all{0, 0, 12};
      const Hidden y = whole.model.layer(1, whole.model.layer(0, whole.model.input(all), all), all);
      CHECK(loss == doctest::Approx(values_of(Unweighted::loss(y, all))[0]).epsilon(1e-5));
    }
  });
}

TEST_CASE("peak memory does not grow with the number of micro-batches") {
  for (const Index laps : {1, 2}) {
    on_mesh<World>({4, 1, 1}, [&](World world) {
      const auto peak_with = [&](Index batches, Index rows) {
        const Pipe pipeline(world, pp{}, {8, laps, batches});
        const Model model(world, pipeline, 8);
        pipeline.train(batches * rows, Unweighted{model});
        return world.memory().peak_bytes;
      };
      const Index few = peak_with(12, 64);
      CHECK(peak_with(36, 64) == few);
      // It is activations that the peak measures.
      CHECK(peak_with(12, 128) > few * 18 / 10);
    });
  }
}

TEST_CASE("a pipeline's mistakes are refused by name") {
  on_mesh<World>({2, 1, 1}, [](World world) {
    const auto making = [&](const PipelineOptions& options) { return error_of([&] { Pipe(world, pp{}, options); }); };
    CHECK(mentions(making({-1}), "layers must be 0 or more"));
    CHECK(mentions(making({2, 0}), "virtual_stages must be 1 or more"));
    CHECK(mentions(making({2, 1, 1, {2}}), "one count for each of the 2 stages"));
    CHECK(mentions(making({2, 1, 1, {2, 1}}), "add up to the 2 layers"));
    CHECK(mentions(making({2, 1, 1, {-1, 3}}), "must be 0 or more"));

    Pipe pipeline(world, pp{}, {3});
    const Model model(world, pipeline, 3);
    CHECK(pipeline.layers_of(1).first == 2);
    CHECK(!pipeline.holds(3));
    CHECK(mentions(error_of([&] { pipeline.layers_of(2); }), "has no stage 2"));
    CHECK(mentions(error_of([&] { pipeline.tie(Rows()); }), "empty tensor handle"));
    CHECK(mentions(error_of([&] { pipeline.tie(zeros<float, S0>(submesh<pp>(world), Shape<dyn>{2})); }),
                   "lacks its axis"));
    pipeline.tie(model.table);
    CHECK(mentions(error_of([&] { pipeline.tie(model.table); }), "tied already"));
    CHECK(mentions(error_of([&] { pipeline.set_schedule(PipelineSchedule::one_f_one_b({1, 2})); }), "on 1 ranks"));
    CHECK(mentions(error_of([&] { pipeline.set_schedule(PipelineSchedule::forward_only({2})); }), "needs backward"));
    CHECK(mentions(error_of([&] { pipeline.train(-1, model); }), "0 or more rows"));
    CHECK(mentions(error_of([&] { pipeline.train(2, model, 0); }), "loss_scale"));
    CHECK(mentions(error_of([&] { accumulate_grad(world, [&] { pipeline.train(2, model); }); }), "cannot train"));
    const NoGrad scope(world);
    CHECK(mentions(error_of([&] { pipeline.train(2, model); }), "call evaluate"));
  });
}

// These end their launch, and processes have only the one.
TEST_CASE("ranks that disagree, or fail, leave nobody waiting") {
  if (run_on_processes != nullptr) return;
  const auto failure = [](auto step) {
    const auto body = [&](World world) {
      Pipe pipeline(world, pp{}, {3, 2, 4});
      Model model(world, pipeline, 3);
      step(pipeline, model);
    };
    return error_of([&] { launch<World>({3, 1, 1}, body); });
  };
  using Step = void (*)(Pipe&, Model&);
  CHECK(mentions(failure(Step([](Pipe& p, Model& m) { p.train(8, Unweighted{m, 6}); })),
                 "stage 0 gave float[2, 5] (dp: Shard<0>, tp: Replicate) for micro-batch 0, but shape() says [2, 6]"));
  CHECK(mentions(failure(Step([](Pipe& p, Model& m) { p.train(p.is_last() ? 12 : 8, Unweighted{m}); })),
                 "ranks disagree"));
  CHECK(mentions(failure(Step([](Pipe& p, Model& m) {
                   if (p.is_last()) m.table = {};
                   p.train(8, m);
                 })),
                 "empty tensor handle"));
  const Step unequal = [](Pipe& p, Model& m) {
    if (p.is_last()) m.table = place<Rows>(m.mesh, smooth({vocabulary, width}, 2)).requires_grad();
    p.tie(m.table);
    p.train(8, m);
  };
  CHECK(mentions(failure(unequal), "copies of a tied parameter differ"));
}

}  // namespace
