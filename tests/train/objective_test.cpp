// Every term of a loss gets the loss scale and the micro-batch's weight, and a shared parameter every stage's gradient.
#include <string>

#include "support/gradients.hpp"
#include "train/stock.hpp"
#include "typeshard/experts.hpp"
#include "typeshard/pipeline.hpp"

namespace {

using namespace stock;

// The stages lie along dp.
using Pipe = Pipeline<Plane, dp>;
using Number = Tensor<float, Shape<>, Line, Replicate>;

Number number(const Plane& mesh, double value) { return place<Number>(submesh<tp>(mesh), {{}, {value}}); }

// The loss is w + w * w / 2, whose gradient at 1 is 2. Only the first stage has w.
struct Penalized {
  enum class Way { attached, recomputed, own_backward };

  Number one, w;
  Way way = Way::attached;

  explicit Penalized(const Plane& mesh) : one(number(mesh, 1)) {
    if (mesh.coordinate(dp{}) == 0) w = number(mesh, 1);
  }
  void parameters(auto& list) const { list.add("w", w); }

  Number forward() const {
    const auto attach = [this](const Number& x) -> Number { return with_loss(x * w, w * w, 0.5); };
    if (way != Way::own_backward) return way == Way::attached ? attach(one) : recompute(attach, one);
    backward(w * w * 0.5F);
    return one * w;
  }

  Number input(const MicroBatch& /*batch*/) const { return forward(); }
  static Number layer(Index /*i*/, const Number& x, const MicroBatch& /*batch*/) { return x; }
  static Number loss(const Number& x, const MicroBatch& /*batch*/) { return x; }
};

TEST_CASE("a pipeline weighs and scales every term of the loss") {
  using Way = Penalized::Way;
  for (const Index stages : {1, 2}) {
    on_mesh<Plane>({stages, 1}, [](const Plane& mesh) {
      for (const Way way : {Way::attached, Way::recomputed, Way::own_backward}) {
        for (const Index micro_batches : {1, 4}) {
          for (const double loss_scale : {1.0, 1024.0}) {
            Penalized model(mesh);
            model.way = way;
            Sgd optimizer(mesh, model, {.learning_rate = 0.1});
            Pipe(mesh, dp{}, {0, 1, micro_batches}).train(7, model, loss_scale);
            CHECK(optimizer.step({.loss_scale = loss_scale}).grad_norm == doctest::Approx(2));
            if (model.w.has_value()) CHECK(values_of(model.w)[0] == doctest::Approx(0.8));
          }
        }
      }
    });
  }
}

TEST_CASE("backward gives its scale to every term, and a factor that would miss one is refused") {
  on_mesh<Plane>({1, 2}, [](const Plane& mesh) {
    const Penalized model(mesh);
    Sgd optimizer(mesh, model, {.learning_rate = 0});
    const auto gradient_after = [&](double loss_scale) {
      const double norm = optimizer.step({.loss_scale = loss_scale}).grad_norm;
      optimizer.zero_grad();
      return norm;
    };
    accumulate_grad(mesh, [&] {
      for (const double weight : {0.25, 0.75}) backward(model.forward(), 1024 * weight);
    });
    CHECK(gradient_after(1024) == 2);
    backward(model.forward(), number(mesh, 8));
    CHECK(gradient_after(8) == 2);
    backward(model.forward(), number(mesh, 24), 8);
    CHECK(gradient_after(8) == 4);
    // Here the factor is part of the main loss, in one step after another.
    for (int step = 0; step < 2; ++step) {
      backward(model.forward() * 3.0F);
      CHECK(gradient_after(1) == 4);
    }

    backward(model.forward() * 1024.0F);
    CHECK(mentions(error_of([&] { gradient_after(1024); }), "'w' includes a with_loss that did not get"));
    CHECK(mentions(error_of([&] { backward(model.forward() / 4.0F); }), "as in backward(loss, 0.25)"));
    optimizer.zero_grad();
    const auto quarter = [&] { backward(0.25F * model.forward()); };
    CHECK(mentions(error_of([&] { accumulate_grad(mesh, quarter); }), "as in backward(loss, 0.25)"));
    accumulate_grad(mesh, [&] { backward(model.forward() * 3.0F, 1); });
    CHECK(gradient_after(1) == 4);
    CHECK(mentions(error_of([&] { backward(model.forward(), reference::infinity); }), "scale must be finite"));
  });
}

// Each stage multiplies by its own e, so the two parts of the gradient are equal if the values are.
struct Shared {
  Number one, e;
  std::string name = "e";

  Shared(const Plane& mesh, double value) : one(number(mesh, 1)), e(number(mesh, value)) {}
  void parameters(auto& list) const { list.add(name, e); }

  Number input(const MicroBatch& /*batch*/) const { return one; }
  Number layer(Index /*i*/, const Number& x, const MicroBatch& /*batch*/) const { return x * e; }
  static Number loss(const Number& x, const MicroBatch& /*batch*/) { return x; }
};

TEST_CASE("stages that share a name without tie are refused at the first step") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    const Index stage = mesh.coordinate(dp{});
    // One parameter; and two layers, each of which its stage calls number 0.
    for (const double value : {3.0, 3.0 + double(stage)}) {
      const Shared model(mesh, value);
      Sgd optimizer(mesh, model);
      Pipe(mesh, dp{}, {2}).train(1, model);
      CHECK(mentions(error_of([&] { grad_norm(mesh, model); }), "call the pipeline's tie"));
      const std::string message = error_of([&] { optimizer.step(); });
      CHECK(mentions(message, "call the pipeline's tie"));
      CHECK(mentions(message, "'e' on ranks 0 and 2"));
      CHECK(values_of(model.e)[0] == value);
    }

    // Without a Pipeline, submeshes that do the same work hold replicas. Zeros do not settle that they do.
    const Shared model(mesh, 3);
    Sgd optimizer(mesh, model);
    backward(model.e * number(mesh, 0));
    CHECK(optimizer.step().applied);
    backward(model.e * number(mesh, 1 + double(stage)));
    CHECK(mentions(error_of([&] { optimizer.step(); }), "each has a gradient of its own"));
    optimizer.zero_grad();
    backward(model.e * model.one);
    CHECK(optimizer.step().grad_norm == 1);
  });
}

TEST_CASE("a tied parameter counts once under any names, and its copies must start alike") {
  on_mesh<Plane>({2, 1}, [](const Plane& mesh) {
    const Index stage = mesh.coordinate(dp{});
    const auto step = [&](const Shared& model) {
      Pipe pipeline(mesh, dp{}, {2});
      pipeline.tie(model.e);
      Sgd optimizer(mesh, model);
      pipeline.train(1, model);
      return optimizer.step().grad_norm;
    };
    CHECK(step(Shared(mesh, 3)) == 6);
    Shared renamed(mesh, 3);
    if (stage == 1) renamed.name = "head";
    CHECK(step(renamed) == 6);
    CHECK(mentions(error_of([&] { step(Shared(mesh, 3 + double(stage))); }), "copies of a tied parameter differ"));
    const Shared drifting(mesh, 3);
    Pipe pipeline(mesh, dp{}, {2});
    pipeline.tie(drifting.e);
    pipeline.train(1, drifting);
    if (stage == 1) redistribute_into(drifting.e, detach(Shared(mesh, 4).e));
    // On a GPU the host would have to wait, so there only the first is compared.
    if constexpr (std::same_as<Plane::device_type, Cpu>) {
      CHECK(mentions(error_of([&] { pipeline.train(1, drifting); }), "copies of a tied parameter differ"));
    }
    const Shared half_frozen(mesh, 3);
    if (stage == 0) half_frozen.e.freeze();
    CHECK(mentions(error_of([&] { step(half_frozen); }), "frozen on only some of its stages"));
  });
}

}  // namespace
