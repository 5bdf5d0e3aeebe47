// Trains a small MLP with data, tensor and sequence parallelism, with or without FSDP, and resumes it on any mesh.
#include <CLI/CLI.hpp>
#include <exception>
#include <filesystem>
#include <iostream>
#include <string>

#include "support/command_line.hpp"
#include "support/interrupts.hpp"
#include "support/progress.hpp"
#include "support/run.hpp"
#include "train_mlp/trainer.hpp"
#include "typeshard/checkpoint.hpp"

namespace {

using namespace train_mlp;

struct Arguments {
  Index dp = 1;
  Index tp = 1;
  bool fsdp = false;
  std::string device = "cpu";
  Index steps = 50;
  std::string checkpoint;
  Index save_every = 0;
};

// Without the lock, two jobs would each replace the other's checkpoint.
void lock_folder(const std::filesystem::path& folder, typeshard::detail::LockFile& lock) {
  std::filesystem::create_directories(folder);
  const std::string file = (folder / ".train_mlp.lock").string();
  if (!lock.try_lock(file, file)) throw Error("typeshard: '" + folder.string() + "' is in use by another job");
}

template <class M>
void train(const M& mesh, const Arguments& arguments) {
  TrainingProgress progress{.step = 0, .key = Key{1}};
  Trainer<M> trainer(mesh, progress.key, arguments.fsdp);
  const Checkpoint checkpoint(mesh, arguments.checkpoint);
  const bool saves = !arguments.checkpoint.empty();
  if (saves && checkpoint.exists()) {
    progress = checkpoint.load(trainer.network, trainer.optimizer);
    if (mesh.rank() == 0) std::cerr << "resuming after step " << progress.step << '\n';
  } else if (saves) {
    // Saving at the start reports an unwritable folder now, not at the end of the run.
    checkpoint.save(trainer.network, trainer.optimizer, progress);
  }

  example::ProgressLine line(progress.step, arguments.steps, mesh.rank() == 0);
  for (bool is_last = progress.step >= arguments.steps; !is_last;) {
    const float loss = trainer.step(progress.key, ++progress.step);
    line.report(progress.step, loss, tokens);
    if (!saves) {
      is_last = progress.step == arguments.steps;
      continue;
    }
    is_last = example::should_stop(mesh) || progress.step == arguments.steps;
    if (is_last || (arguments.save_every > 0 && progress.step % arguments.save_every == 0)) {
      checkpoint.save(trainer.network, trainer.optimizer, progress);
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  Arguments arguments;
  CLI::App app("Trains a small MLP on generated data. The losses are the same on any mesh.");
  const auto* replicas =
      app.add_option("--dp", arguments.dp, "Ranks that split the batch; under mpirun, all that tp leaves")
          ->check(CLI::Range(1, 4096))
          ->capture_default_str();
  app.add_option("--tp", arguments.tp, "Ranks that split each layer")
      ->check(CLI::Range(1, 4096))
      ->capture_default_str();
  app.add_flag("--fsdp", arguments.fsdp, "Split parameters, gradients and optimizer state along dp too");
  example::add_device_option(app, arguments.device);
  app.add_option("--steps", arguments.steps, "The step after which to stop")
      ->check(CLI::Range(Index{0}, Index{1'000'000'000}))
      ->capture_default_str();
  auto* folder = app.add_option("--checkpoint", arguments.checkpoint,
                                "A folder to resume from, and to save into at the end or when stopped");
  app.add_option("--save-every", arguments.save_every, "Also save after every so many steps")
      ->check(CLI::Range(Index{1}, Index{1'000'000'000}))
      ->needs(folder);
  if (const auto status = example::parse(app, argc, argv)) return *status;
  if (replicas->count() == 0 && example::processes() > arguments.tp) arguments.dp = example::processes() / arguments.tp;
  typeshard::detail::LockFile lock;
  if (!arguments.checkpoint.empty()) {
    example::catch_interrupts();
    if (example::is_first_process()) lock_folder(arguments.checkpoint, lock);
  }

  example::on_device(arguments.device, [&](auto device) {
    using Grid = Mesh<decltype(device), dp, tp>;
    example::launch<Grid>({arguments.dp, arguments.tp}, [&](const Grid& mesh) { train(mesh, arguments); });
  });
  return 0;
} catch (const std::exception& error) {
  std::cerr << "train_mlp: " << error.what() << '\n';
  return 1;
}
