// An optimizer trains the tensors that the model holds and has not frozen, and no others.
#include <memory>
#include <utility>

#include "support/gradients.hpp"
#include "train/saving.hpp"

namespace {

using namespace stock;
using Weight = Vector<Replicate, Replicate>;

struct Pair {
  Weight v, w;

  explicit Pair(const Plane& mesh) : v(ones_on(mesh)), w(ones_on(mesh)) {}
  static Weight ones_on(const Plane& mesh) { return place<Weight>(mesh, {{3}, {1, 1, 1}}); }

  void parameters(auto& list) const {
    list.add("v", v);
    list.add("w", w);
  }

  void run_backward() const {
    const Gathered use(*this);
    backward(sum(v * w));
  }

  double first_of(const Weight& x) const {
    const Gathered use(*this);
    return values_of(x)[0];
  }
};

TEST_CASE("a frozen parameter is not stepped, decayed or counted, whenever it was frozen") {
  on_mesh<Plane>({2, 1}, [](const Plane& mesh) {
    for (const bool is_sharded : {false, true}) {
      for (const int when : {0, 1, 2}) {
        CAPTURE(when);
        const Pair model(mesh);
        if (when == 0) model.w.freeze();
        if (is_sharded) fully_shard<dp>(model);
        if (when == 1) model.w.freeze();
        AdamW optimizer(mesh, model, {.learning_rate = 0.1});
        if (when == 2) model.w.freeze();
        model.run_backward();
        CHECK(optimizer.step({.max_norm = 1}).grad_norm == std::sqrt(3.0));
        CHECK(model.first_of(model.w) == 1);
        CHECK(model.first_of(model.v) == doctest::Approx(0.899));

        optimizer.zero_grad();
        model.w.requires_grad();
        model.run_backward();
        optimizer.step();
        CHECK(model.first_of(model.w) == doctest::Approx(0.899));
      }
    }
  });
}

TEST_CASE("a frozen parameter is written in place, and stays frozen") {
  on_mesh<Plane>({1, 1}, [](const Plane& mesh) {
    Pair model(mesh);
    model.w.freeze();
    Sgd optimizer(mesh, model, {.learning_rate = 0.5});
    CHECK(mentions(error_of([&] { model.w -= model.v; }), "or is frozen; write into it"));
    // As a moving average of trained weights is.
    redistribute_into(model.w, model.w + model.v);
    model.run_backward();
    optimizer.step();
    CHECK(model.first_of(model.w) == 2);
    CHECK(model.first_of(model.v) == 0);
  });
}

TEST_CASE("a checkpoint has no state for a frozen parameter, and loads whichever are frozen") {
  in_folder({1, 2}, [](const Plane& mesh, const fs::path& folder) {
    const auto run_with = [&](bool is_frozen, Index steps) {
      Model model;
      for (const char* name : {"v", "w"}) model.add(name, laid_out(mesh, DType::bf16, pattern({5}, 1), {{}, shard(0)}));
      if (is_frozen) detail::autograd::freeze(model["w"], here);
      Run run(mesh, model, 0);
      while (run.optimizer.steps() < steps) {
        run.model.set_gradient("v", pattern({5}, 2));
        if (!is_frozen) run.model.set_gradient("w", pattern({5}, 3));
        run.optimizer.step();
      }
      return run;
    };
    const Checkpoint checkpoint(mesh, folder);
    Run frozen = run_with(true, 2);
    checkpoint.save(frozen.model, frozen.optimizer);
    CHECK(state_of(frozen.optimizer, here).states[1].is_empty());
    for (const bool is_frozen : {true, false}) {
      Run resumed = run_with(is_frozen, 1);
      checkpoint.load(resumed.model, resumed.optimizer);
      detail::autograd::freeze(resumed.model["w"], here);
      CHECK(resumed.state() == frozen.state());
    }

    Run trained = run_with(false, 2);
    checkpoint.save(trained.model, trained.optimizer);
    checkpoint.load(frozen.model, frozen.optimizer);
    CHECK(frozen.state() == trained.state());
    CHECK(!frozen.model["w"]->origin);
  });
}

TEST_CASE("a replaced parameter is noticed although other handles of it live") {
  on_mesh<Plane>({2, 1}, [](const Plane& mesh) {
    using Change = Weight (*)(Pair&);
    const Change changes[] = {
        [](Pair& m) { return std::exchange(m.w, clone(m.w)); },
        [](Pair& m) {
          Weight old = m.w;
          m.w = detach(old);
          return old;
        },
        [](Pair& m) {
          Weight other = detach(m.w);
          std::swap(m.w, other);
          return other;
        },
    };
    const auto one_at_a_time = [&](Change change, bool is_moved) {
      auto model = std::make_unique<Pair>(mesh);
      Sgd optimizer(mesh, *model);
      if (is_moved) model = std::make_unique<Pair>(std::move(*model));
      Weight old;
      {
        const NoGrad scope(mesh);
        old = change(*model);
      }
      model->run_backward();
      CHECK(mentions(error_of([&] { optimizer.step(); }), "'w' was assigned"));
      // As after evaluating with other weights.
      model->w = old;
      CHECK(optimizer.step().applied);
    };
    for (const Change change : changes) {
      for (const bool is_moved : {false, true}) one_at_a_time(change, is_moved);
    }

    // One of a tied weight's two members, so that it still gets a gradient.
    Pair tied(mesh);
    tied.w = tied.v;
    Sgd of_tied(mesh, tied);
    tied.w = Pair::ones_on(mesh);
    tied.run_backward();
    CHECK(mentions(error_of([&] { of_tied.step(); }), "'v' was assigned"));

    // The model is gone, and a second list is not the model.
    auto model = std::make_unique<Pair>(mesh);
    Sgd optimizer(mesh, *model);
    const Parameters second = *model;
    Weight copy = model->w;
    copy = copy + copy;
    CHECK(!optimizer.step().applied);
    model.reset();
    CHECK(mentions(error_of([&] { optimizer.step(); }), "'v' was assigned or destroyed"));
  });
}

}  // namespace
