// The train_mlp example against PyTorch's losses, and stopped and resumed. Part of checkpoint_test.cpp.
#pragma once

#include "../../examples/train_mlp/trainer.hpp"
#include "train/saving.hpp"

namespace mlp_cases {

using namespace stock;

inline const Values pytorch_losses = {
#include "train/fixtures/pytorch_losses.inc"
};

using Trainer = train_mlp::Trainer<Mesh<Device, train_mlp::dp, train_mlp::tp>>;

inline Trainer trainer_on(const Plane& mesh, const Sizes& sizes, bool with_fsdp, int seed = 1) {
  return {refactor<train_mlp::dp, train_mlp::tp>(mesh, sizes), Key{seed}, with_fsdp};
}

inline Values losses_of(Trainer& trainer, const TrainingProgress& from, Index steps) {
  Values losses;
  for (Index step = from.step + 1; step <= from.step + steps; ++step) losses.push_back(trainer.step(from.key, step));
  return losses;
}

inline double largest_gap(const Values& found, const Values& expected) {
  double gap = found.size() == expected.size() ? 0 : reference::infinity;
  for (std::size_t i = 0; i < found.size() && gap < 1; ++i) {
    if (!(std::abs(found[i] - expected[i]) <= gap)) gap = std::abs(found[i] - expected[i]);
  }
  return gap;
}

TEST_CASE("train_mlp has PyTorch's losses over 50 steps, on any mesh, with and without FSDP") {
  for (const Sizes& sizes : {Sizes{1, 1}, {2, 1}, {1, 3}, {2, 2}}) {
    on_mesh<Plane>(sizes, [&](const Plane& mesh) {
      for (const bool with_fsdp : {false, true}) {
        Trainer trainer = trainer_on(mesh, sizes, with_fsdp);
        CHECK(largest_gap(losses_of(trainer, {0, Key{1}}, 50), pytorch_losses) <= 1e-4);
      }
    });
  }
}

TEST_CASE("a resumed run continues bit for bit on the same mesh, and within rounding on another") {
  in_folder({2, 2}, [](const Plane& mesh, const fs::path& folder) {
    const Checkpoint stop(mesh, folder / "stop");
    Trainer first = trainer_on(mesh, {2, 2}, true);
    losses_of(first, {0, Key{1}}, 3);
    stop.save(first.network, first.optimizer, {3, Key{1}});
    const Values expected = losses_of(first, {3, Key{1}}, 3);
    Checkpoint(mesh, folder / "first").save(first.network, first.optimizer);

    Trainer second = trainer_on(mesh, {2, 2}, true, 2);
    CHECK(losses_of(second, stop.load(second.network, second.optimizer), 3) == expected);
    Checkpoint(mesh, folder / "second").save(second.network, second.optimizer);
    for (const std::string& name : names_in(folder / "first")) {
      CHECK(bytes_in(folder / "first" / name) == bytes_in(folder / "second" / name));
    }

    SafetensorsWriter writer(mesh);
    writer.add("head.weight", second.network.head.weight);
    writer.write(folder / "head");
    const std::string head = bytes_in(folder / "head");
    CHECK(mentions(bytes_in(Checkpoint(mesh, folder / "second").model_file()),
                   head.substr(head.size() - train_mlp::classes * train_mlp::hidden * 4)));

    for (const Sizes& sizes : {Sizes{1, 4}, {4, 1}}) {
      Trainer moved = trainer_on(mesh, sizes, false, 2);
      const TrainingProgress progress = stop.load(moved.network, moved.optimizer);
      CHECK(largest_gap(losses_of(moved, progress, 3), expected) <= 2e-6);
    }
  });
}

TEST_CASE("fully_shard may follow the optimizer, but not its first step") {
  on_mesh<Plane>({2, 1}, [](const Plane& mesh) {
    Trainer early = trainer_on(mesh, {2, 1}, false);
    fully_shard<train_mlp::dp>(early.network.head);
    CHECK(largest_gap(losses_of(early, {0, Key{1}}, 2), {pytorch_losses[0], pytorch_losses[1]}) <= 1e-4);
    fully_shard<train_mlp::dp>(early.network.blocks[0]);
    expect_error([&] { losses_of(early, {2, Key{1}}, 1); }, {"call fully_shard before the first step"});
  });
}

}  // namespace mlp_cases
