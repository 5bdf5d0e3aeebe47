// Optimizers and clipping, against PyTorch's documented algorithms in double on whole tensors.
#include <functional>

#include "train/stock.hpp"
#include "typeshard/draw.hpp"

namespace {

using namespace stock;

struct Scalars {
  double weight = 0, first = 0, second = 0;
};

using Algorithm = std::function<void(Scalars&, double gradient, double step)>;

Algorithm plain(const AdamWOptions& o) {
  return [o](Scalars& e, double g, double step) {
    e.weight -= o.learning_rate * o.weight_decay * e.weight;
    e.first = o.beta1 * e.first + (1 - o.beta1) * g;
    e.second = o.beta2 * e.second + (1 - o.beta2) * g * g;
    const double spread = std::sqrt(e.second / (1 - std::pow(o.beta2, step)));
    e.weight -= o.learning_rate * e.first / (1 - std::pow(o.beta1, step)) / (spread + o.eps);
  };
}

Algorithm plain(const SgdOptions& o) {
  return [o](Scalars& e, double g, double step) {
    g += o.weight_decay * e.weight;
    if (o.momentum != 0) {
      e.first = step == 1 ? g : o.momentum * e.first + (1 - o.dampening) * g;
      g = o.nesterov ? g + o.momentum * e.first : e.first;
    }
    e.weight -= o.learning_rate * g;
  };
}

double plain_norm(Index seed) {
  double squares = 0;
  for (const auto& [name, shape] : shapes) {
    for (const double g : Model::gradient_for(name, shape, seed).values) squares += g * g;
  }
  return std::sqrt(squares);
}

constexpr Index steps = 4;

void follow(const Plane& mesh, const Model& model, Optimizer& optimizer, const Algorithm& algorithm, StepOptions how) {
  for (Index step = 1; step <= steps; ++step) {
    model.set_gradients(step);
    Expect expect(mesh);
    const StepReport report = optimizer.step(how);
    expect.spent(gathered(mesh.size(), 24));
    CHECK(report.applied);
    CHECK(report.grad_norm == plain_norm(step) / how.loss_scale);
  }
  CHECK(optimizer.steps() == steps);
  for (const auto& entry : model.tensors()) {
    // clang 14 cannot capture a structured binding, as the checks below do.
    const auto& name = entry.first;
    const auto& x = entry.second;
    Dense whole = pattern(shapes.at(name), name[0]);
    std::vector<Scalars> elements;
    for (const double weight : whole.values) elements.push_back({weight});
    for (Index step = 1; step <= steps; ++step) {
      const double scale = std::min(1.0, how.max_norm / (plain_norm(step) / how.loss_scale + 1e-6)) / how.loss_scale;
      const Values gradient = Model::gradient_for(name, whole.shape, step).values;
      for (std::size_t i = 0; i < elements.size(); ++i) {
        algorithm(elements[i], gradient[i] * scale, double(step));
        whole.values[i] = elements[i].weight;
      }
    }
    // In the order of DType.
    constexpr double tolerances[] = {1e-6, 1e-14, 0x1p-8, 0x1p-11};
    const double tolerance = tolerances[static_cast<int>(x->layout.dtype)];
    CHECK_MESSAGE(is_close(piece_of(x), expected_piece(x, whole), tolerance), name);
  }
}

Model single(const Plane& mesh, DType dtype, const Values& values) {
  Model model;
  model.add("w", laid_out(mesh, dtype, {{reference::length_of(values)}, values}, {}));
  return model;
}

TEST_CASE("AdamW follows PyTorch's algorithm on every layout, with one collective a step") {
  on_planes([](const Plane& mesh) {
    const Model model = assortment(mesh, DType::f32);
    AdamW optimizer(mesh, model);
    follow(mesh, model, optimizer, plain(AdamWOptions{1e-3, 0.9, 0.999, 1e-8, 1e-2}), {});
  });
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    const AdamWOptions options{0.1, 0.6, 0.8, 0.01, 0.3};
    for (const DType dtype : {DType::f32, DType::f64, DType::bf16, DType::f16}) {
      const Model model = assortment(mesh, dtype);
      AdamW optimizer(mesh, model, options);
      follow(mesh, model, optimizer, plain(options), {.max_norm = 1.5, .loss_scale = 4});
    }
  });
}

TEST_CASE("SGD follows PyTorch's algorithm") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    for (const SgdOptions& options : {SgdOptions{}, {0.1, 0.9}, {0.1, 0.8, 0.3, 0.05}, {0.1, 0.8, 0, 0.05, true}}) {
      const Model model = assortment(mesh, DType::f32);
      Sgd optimizer(mesh, model, options);
      follow(mesh, model, optimizer, plain(options), {.max_norm = options.nesterov ? 2 : 1e9});
    }
  });
}

TEST_CASE("many tensors, and long ones, are updated whole") {
  on_mesh<Plane>({1, 1}, [](const Plane& mesh) {
    Model model;
    const auto shape = [](Index i) { return Indices{i == 33 ? 20011 : i}; };
    for (Index i = 0; i < 70; ++i) model.add(std::to_string(i), laid_out(mesh, DType::f32, pattern(shape(i), i), {}));
    Sgd optimizer(mesh, model, {.learning_rate = 1});
    double squares = 0;
    for (Index i = 0; i < 70; ++i) {
      model.set_gradient(std::to_string(i), pattern(shape(i), i));
      for (const double g : pattern(shape(i), i).values) squares += g * g;
    }
    CHECK(optimizer.step().grad_norm == std::sqrt(squares));
    for (const Values& piece : model.pieces()) CHECK(piece == Values(piece.size(), 0));
  });
}

TEST_CASE("the norm counts each element once") {
  on_mesh<Plane>({1, 2}, [](const Plane& mesh) {
    Model model;
    model.add("split", laid_out(mesh, DType::f32, pattern({4}, 0), {{}, shard(0)}));
    model.add("whole", laid_out(mesh, DType::f32, pattern({1}, 0), {}));
    CHECK(grad_norm(mesh, model) == 0);
    Parameters(model).requires_grad();
    model.set_gradient("split", {{4}, {1, 2, 2, 0}});
    model.set_gradient("whole", {{1}, {4}});
    CHECK(grad_norm(mesh, model) == 5);

    // The experts' squares are 20 | 100.
    Model experts;
    experts.add("experts", laid_out(refactor<cp>(mesh, {2}), DType::f32, pattern({2, 2}, 0), {shard(0)}));
    Parameters(experts).requires_grad();
    experts.set_gradient("experts", {{2, 2}, {2, -4, 6, 8}});
    CHECK(grad_norm(mesh, experts) == std::sqrt(120.0));
    experts.set_gradient("experts", {{2, 2}, {0x3p100, 0, 0, 0x4p100}});
    CHECK(grad_norm(mesh, experts) == 0x5p100);
  });
}

TEST_CASE("clip_grad_norm scales each gradient once, and only if the norm is too large") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    const Model model = assortment(mesh, DType::f32);
    Parameters(model).requires_grad();
    model.set_gradients(1);
    CHECK(clip_grad_norm(mesh, model, 1000) == plain_norm(1));
    CHECK(clip_grad_norm(mesh, model, 2) == plain_norm(1));
    CHECK(std::abs(grad_norm(mesh, model) - 2) < 1e-6);

    Model pair = single(mesh, DType::f32, {0, 0});
    pair.add("v", laid_out(mesh, DType::f32, pattern({2}, 0), {}));
    const Parameters list = pair;
    list.requires_grad();
    pair.set_gradient("w", {{2}, {1, -1}});
    entries_of(list)[0].gradient(here) = entries_of(list)[1].gradient(here);
    CHECK(clip_grad_norm(mesh, list, 1) == 2);
    for (const auto& entry : entries_of(list)) CHECK(is_close(piece_of(entry.gradient(here)), {0.5, -0.5}, 1e-6));
  });
}

TEST_CASE("a gradient that is not finite on one rank stops the step on all") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    const Model model = assortment(mesh, DType::bf16);
    AdamW optimizer(mesh, model, {.learning_rate = 0.1});
    const auto before = model.pieces();
    for (const double bad : {reference::infinity, reference::not_a_number}) {
      for (const char* name : {"replica", "nested", "tied"}) {
        model.set_gradients(1);
        const Indices& shape = shapes.at(name);
        if (mesh.rank() == 3) model.set_gradient(name, {shape, Values(pattern(shape, 0).values.size(), bad)});
        const StepReport report = optimizer.step({.max_norm = 1});
        CHECK(!report.applied);
        CHECK(!std::isfinite(report.grad_norm));
      }
    }
    CHECK(model.pieces() == before);
    follow(mesh, model, optimizer, plain(optimizer.options()), {});
  });
}

TEST_CASE("masters gather updates that bf16 would lose, and give way to a weight that is overwritten") {
  on_mesh<Plane>({1, 1}, [](const Plane& mesh) {
    const Model model = single(mesh, DType::bf16, {1, 1});
    Sgd optimizer(mesh, model, {.learning_rate = 0x1p-12});
    model.set_gradient("w", {{2}, {1, 1}});
    for (int step = 0; step < 23; ++step) optimizer.step();
    CHECK(piece_of(model["w"]) == Values(2, 1 - 0x1p-8));
    model["w"]->rank().queue().fill(model["w"]->data, 1, 2, bf16(3).bits);
    for (int step = 0; step < 2; ++step) optimizer.step();
    CHECK(piece_of(model["w"]) == Values{3, 1 - 0x1p-7});
  });
}

TEST_CASE("groups have their own options, and a parameter without a gradient is left out") {
  on_mesh<Plane>({1, 2}, [](const Plane& mesh) {
    Model model = single(mesh, DType::f32, {1});
    model.add("bias", laid_out(mesh, DType::f32, {{1}, {1}}, {}));
    const Parameters all = model;
    AdamW optimizer(mesh, all.filter([](const std::string& name) { return name == "w"; }), {0.5, 0.9, 0.999, 0, 1});
    CHECK(optimizer.add_group(all.filter([](const std::string& name) { return name != "w"; }),
                              {0.25, 0.9, 0.9, 0, 0}) == 1);
    model.set_gradient("bias", {{1}, {3}});
    optimizer.step();
    CHECK(is_close(piece_of(model["bias"]), {0.75}, 1e-6));
    CHECK(piece_of(model["w"]) == Values{1});

    // This is w's first step, so it moves by the whole rate.
    optimizer.zero_grad();
    optimizer.set_learning_rate(0.125);
    model.set_gradient("w", {{1}, {-7}});
    const Array earlier = reinterpret(*model["w"], model["w"]->mesh, model["w"]->layout, model["w"]->box, here);
    optimizer.options(0).weight_decay = 2;
    optimizer.step();
    CHECK(is_close(piece_of(model["w"]), {0.75 + 0.125}, 1e-6));
    CHECK(is_close(piece_of(model["bias"]), {0.75}, 1e-6));
    CHECK(piece_of(earlier) == Values{1});
  });
}

TEST_CASE("a step without a gradient on any rank is not applied, and one with a gradient on one stage is") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    const Model model = assortment(mesh, DType::f32);
    AdamW optimizer(mesh, model);
    CHECK(!optimizer.step().applied);
    CHECK(optimizer.steps() == 0);
    if (mesh.coordinate(dp{}) == 0) model.set_gradient("first.stage", {{7}, Values(7, 0)});
    CHECK(optimizer.step().applied);
    CHECK(optimizer.steps() == 1);
  });
}

TEST_CASE("a step refuses a parameter that was replaced, on every rank, unless it was frozen") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    for (const std::string name : {"nested", "last.stage"}) {
      Model model = assortment(mesh, DType::f32);
      const Parameters all = model;
      Sgd optimizer(mesh, all.filter([](const std::string& other) { return other != "void"; }), {.learning_rate = 1});
      if (model.tensors().contains(name)) model.add(name, make_clone(model[name], here));
      model.set_gradient("replica", pattern({37}, 1));
      const auto before = model.pieces();
      CHECK(mentions(error_of([&] { optimizer.step(); }), "'" + name + "' was assigned or destroyed after"));
      CHECK(model.pieces() == before);
      CHECK(optimizer.steps() == 0);
      all.filter([&](const std::string& other) { return other == name; }).freeze();
      CHECK(optimizer.step().applied);
    }

    auto w = zeros<float, Replicate, Replicate>(mesh, Shape<3>{});
    fully_shard<dp>(w);
    CHECK(mentions(draw_text(w), "dp: Shard<0>"));
    Sgd optimizer(mesh, std::vector{w});
    CHECK(!optimizer.step().applied);
    w = zeros<float, Replicate, Replicate>(mesh, Shape<3>{});
    CHECK(mentions(error_of([&] { optimizer.step(); }), "'0' was assigned"));
  });
}

TEST_CASE("mistakes with optimizers are named on every rank") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    const auto refused = [&](const Model& model, const AdamWOptions& options, const char* words) {
      const std::string message = error_of([&] { AdamW(mesh, model, options); });
      CHECK_MESSAGE(mentions(message, words), message);
    };
    Model model = single(mesh, DType::f32, {1});
    refused(model, {.learning_rate = -1}, "learning_rate must be finite and not negative, but is -1");
    refused(model, {.beta2 = 1}, "beta2 must be in [0, 1)");
    refused({}, {}, "nothing to train");
    CHECK(mentions(error_of([&] { Sgd(mesh, model, {.nesterov = true}); }), "positive with nesterov"));
    CHECK(mentions(error_of([&] { Sgd(submesh<tp>(mesh), model); }), "pass the whole mesh"));

    AdamW optimizer(mesh, model);
    CHECK(mentions(error_of([&] { optimizer.add_group(model, {}); }), "'w' is already in another group"));
    CHECK(mentions(error_of([&] { optimizer.add_group(single(mesh, DType::f32, {2}), {}); }), "two tensors as 'w'"));
    CHECK(mentions(error_of([&] { optimizer.options(1); }), "there is no group 1"));
    CHECK(mentions(error_of([&] { optimizer.step({.max_norm = 0}); }), "max_norm must be positive"));
    optimizer.set_learning_rate(reference::not_a_number);
    CHECK(mentions(error_of([&] { optimizer.step(); }), "learning_rate must be finite"));

    const Array extra = laid_out(mesh, DType::f32, pattern({3}, 0), {});
    if (mesh.rank() != 2) model.add("extra", extra);
    refused(model, {}, "but rank 2 does not list it");
    model.add("extra", laid_out(submesh<tp>(mesh), DType::f32, pattern({3 + mesh.coordinate(dp{})}, 0), {}));
    refused(model, {}, "'extra' is float[3] on rank 0 and float[4] on rank 2");
  });
}

}  // namespace
