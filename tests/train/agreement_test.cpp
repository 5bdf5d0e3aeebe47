// An optimizer's step, or a save, stops ranks that have stopped agreeing, before it changes a weight or a file.
#include <optional>
#include <string>
#include <vector>

#include "support/expect.hpp"
#include "train/saving.hpp"

namespace {

using namespace typeshard;
using namespace support;

const Shape<dyn> four{4};

template <class Tp>
struct Model {
  Vector<R, Tp> w;
  void parameters(auto& list) const { list.add("w", w); }
};

// One step on a loss that needs no collective, so that only the step can see a difference.
template <class Tp = R, class F>
void stops_in(const char* operation, F prepare) {
  on_mesh<Plane>({2, 2}, [&](const Plane& mesh) {
    Model<Tp> model{ones<float, R, Tp>(mesh, four)};
    SgdOptions options{.learning_rate = 0.5};
    float factor = 1;
    prepare(mesh, model, options, factor);
    const auto before = piece(model.w);
    Sgd optimizer(mesh, model, options);
    const std::string error = error_of([&] {
      backward(sum(model.w * model.w) * factor);
      optimizer.step();
    });
    CHECK_MESSAGE(mentions(error, std::string("first differed in ") + operation + " at " + __FILE__), error);
    if constexpr (std::same_as<Device, Cpu>) CHECK(piece(model.w) == before);
  });
}

TEST_CASE("a step finds a key, a rate, a factor or a write that depends on the rank") {
  stops_in("normal", [](const Plane& mesh, auto& model, auto&, float&) {
    model.w = normal<float, R, R>(mesh, four, Key{mesh.rank()});
  });
  stops_in("an optimizer's step", [](const Plane& mesh, auto&, auto& options, float&) {
    options.learning_rate = mesh.rank() == 3 ? 0.25 : 0.5;
  });
  stops_in("multiply", [](const Plane& mesh, auto&, auto&, float& factor) { factor = float(1 + mesh.rank() % 2); });
  // Equal along tp, and not along dp.
  stops_in<S0>("tabulate", [](const Plane& mesh, auto& model, auto&, float&) {
    model.w = tabulate<R, S0>(mesh, four, [&](Index) { return float(mesh.rank() == 3); });
  });
  stops_in("mutable_local()", [](const Plane& mesh, auto& model, auto&, float&) {
    if (mesh.rank() != 0) return;
    float* first = model.w.mutable_local().data();
    device_mesh_of(mesh).rank().queue().fill(reinterpret_cast<std::byte*>(first), 1, sizeof(float), 0);
  });
}

TEST_CASE("a save refuses replicas that differ, and a patchwork, and keeps the checkpoint that was there") {
  const auto refuses = [](const char* operation, auto spoiled) {
    on_mesh<Plane>({1, 2}, [&](const Plane& mesh) {
      std::optional<io_fixtures::ScratchFolder> scratch;
      if (mesh.rank() == 0) scratch.emplace();
      const std::string folder =
          detail::broadcast_string(device_mesh_of(mesh), scratch ? scratch->path() : "", stock::here);
      const Checkpoint checkpoint(mesh, folder);
      checkpoint.save(Model<R>{ones<float, R, R>(mesh, four)});
      const std::string error = error_of([&] { checkpoint.save(spoiled(mesh)); });
      CHECK_MESSAGE(mentions(error, std::string("first differed in ") + operation), error);
      if (scratch) CHECK(stock::names_in(folder).contains("checkpoint-1.model.safetensors"));
    });
  };
  refuses("normal", [](const Plane& mesh) { return Model<R>{normal<float, R, R>(mesh, four, Key{mesh.rank()})}; });
  refuses("distribute", [](const Plane& mesh) {
    return Model<S0>{distribute<R, S0>(mesh, four, std::vector<float>(4, float(mesh.rank())))};
  });
}

TEST_CASE("ranks that read a gradient on the side, or make their pieces in different ways, train on") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    // NOLINTNEXTLINE(bugprone-branch-clone): their lines differ
    const Model<S0> model{mesh.coordinate(tp{}) == 0 ? zeros<float, R, S0>(mesh, four)  //
                                                     : zeros<float, R, S0>(mesh, four)};
    Sgd optimizer(mesh, model, {.learning_rate = 0.5});
    for (int step = 0; step < 2; ++step) {
      for (int pass = 0; pass < 3; ++pass) {
        backward(sum(model.w));
        if (mesh.rank() == 0) piece(model.w.grad());
      }
      optimizer.step();
      optimizer.zero_grad();
    }
    CHECK(to_vector(model.w) == std::vector<float>(4, -3));
  });
}

}  // namespace
