// Fine-tunes a Hugging Face model with pipeline, data, context, tensor and sequence parallelism, and FSDP.
#include <CLI/CLI.hpp>
#include <bit>
#include <cstdio>
#include <exception>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <typeshard/checkpoint.hpp>

#include "lm/corpus.hpp"
#include "lm/folder.hpp"
#include "lm/output.hpp"
#include "lm/trainer.hpp"
#include "support/command_line.hpp"
#include "support/progress.hpp"
#include "support/run.hpp"

namespace {

using namespace lm;
namespace fs = std::filesystem;

struct Arguments {
  std::string model;
  TrainingOptions training;
  std::string device = "cpu";
  LaunchOptions launch;
  std::optional<std::string> text;
  std::string batches;
  std::optional<Index> rows;
  std::optional<Index> length;
  std::optional<Index> steps;
  std::optional<double> learning_rate;
  std::string output;
  std::string resume;
  Index save_every = 0;
  bool prints_schedule = false;
  bool prints_costs = false;
};

// Everything that can be read and checked before any rank starts.
struct Job {
  explicit Job(const Arguments& given)
      : arguments(given),
        folder(find_model(given.model, {.tokenizer = given.text.has_value()})),
        settings(given.training.applied_to(read_settings(folder))),
        weights(folder, settings),
        corpus(given.text ? Corpus::of_text(*given.text, folder, settings)
                          : Corpus::of_batches(given.batches, settings)),
        output(given.output.empty() ? given.resume : given.output) {
    if (given.length > settings.max_positions) {
      throw Error("typeshard: --sequence is too long: the model's context holds " +
                  std::to_string(settings.max_positions) + " positions");
    }
    if (const Index held = corpus.steps(corpus.shape({1, 2})); !corpus.repeats() && given.steps > held) {
      throw Error("typeshard: --steps is " + std::to_string(*given.steps) + ", but " + given.batches + " holds only " +
                  std::to_string(held) + " steps");
    }
    std::error_code ignored;
    const bool is_resumed_from = fs::equivalent(output, given.resume, ignored);
    if (!given.output.empty()) prepare_output(output, folder, is_resumed_from);
    if (output.empty() || (given.output.empty() && find_checkpoint(output) == output)) output = unused_output();
  }

  Arguments arguments;
  fs::path folder;
  Settings settings;
  Weights weights;
  Corpus corpus;
  // Without --output, only Ctrl-C writes to it.
  fs::path output;
};

// The transfer that saves. Layers that share a stored tensor come one after another.
struct Writer {
  SafetensorsWriter file;

  void operator()(const std::string& name, const auto& x, const Form& form) {
    if (form.within.first == 0) {
      file.add(name, x, form.stored_as);
    } else {
      file.append(form.within.dimension, x, form.stored_as);
    }
  }
};

// A trainer without its family and precision, so that what follows is compiled once.
struct Learner {
  Parameters parameters;
  Optimizer& optimizer;
  std::function<void(const Weights&)> load;
  std::function<StepResult(const Batch&)> step;
  std::function<void(Writer&, const Names&)> store;
};

// A setting is what its flag says, else what it was before the run was resumed, else its default.
template <class T>
T setting(TrainingProgress& progress, const std::string& name, const std::optional<T>& flag, T fallback) {
  Index& bits = progress.counters.try_emplace(name, std::bit_cast<Index>(fallback)).first->second;
  if (flag) bits = std::bit_cast<Index>(*flag);
  return std::bit_cast<T>(bits);
}

template <class M>
void save_all(const M& mesh, const Job& job, const Learner& learner, const TrainingProgress& progress) {
  Checkpoint(mesh, checkpoint_in(job.output)).save(learner.parameters, learner.optimizer, progress);
  Writer writer{SafetensorsWriter(mesh)};
  learner.store(writer, Names(job.settings));
  writer.file.write(job.output / "model.safetensors");
  if (mesh.rank() == 0) write_settings(job.output, job.folder, job.arguments.training.bf16 ? "bfloat16" : "float32");
}

// The figures that dry_run predicts.
void print_costs(const auto& mesh, const Traffic& before) {
  const Traffic now = mesh.traffic();
  std::fprintf(stderr, "rank %d: the last step took %s collectives and %s bytes; peak memory %s bytes\n", mesh.rank(),
               std::to_string(now.collectives - before.collectives).c_str(),
               std::to_string(now.bytes_received - before.bytes_received).c_str(),
               std::to_string(mesh.memory().peak_bytes).c_str());
}

// Returns whether it was interrupted.
template <class M>
bool run_steps(const M& mesh, const Job& job, const Learner& learner, TrainingProgress& progress) {
  const Arguments& given = job.arguments;
  const BatchShape shape = job.corpus.shape(
      {setting<Index>(progress, "batch", given.rows, 4),
       setting(progress, "sequence", given.length, std::clamp<Index>(job.settings.max_positions, 2, 128))});
  const Index last = given.steps.value_or(job.corpus.steps(shape));
  learner.optimizer.set_learning_rate(
      setting(progress, "learning_rate_bits", given.learning_rate, AdamWOptions{}.learning_rate));

  example::catch_interrupts();
  example::ProgressLine line(progress.step, last, mesh.rank() == 0);
  while (progress.step < last) {
    const std::vector<Index> ids = job.corpus.batch(progress.step++, shape);
    const View batch{ids.data(), Matrix{shape.rows, shape.length}};
    const Traffic before = mesh.traffic();
    const StepResult result = learner.step({shape.rows, shape.length, batch});
    line.report(progress.step, result.loss, batch.size());
    if (given.prints_costs && progress.step == last) print_costs(mesh, before);
    if (!result.applied && mesh.rank() == 0) {
      std::fputs("the gradients are not finite, so this step left the weights as they were\n", stderr);
    }
    // A signal may reach only some of the processes, so they agree on it.
    if (example::should_stop(mesh)) return true;
    const bool is_due = given.save_every > 0 && progress.step % given.save_every == 0;
    if (is_due && progress.step < last) save_all(mesh, job, learner, progress);
  }
  return false;
}

template <class M>
void finetune(const M& mesh, const Job& job, const Learner& learner) {
  const auto say = [&](const std::string& line) {
    if (mesh.rank() == 0) std::fprintf(stderr, "%s\n", line.c_str());
  };
  if (const DropoutSettings& p = job.settings.dropout; p.embedding + p.attention + p.residual > 0) {
    say("note: config.json asks for dropout; finetune trains without it, as transformers does in eval mode");
  }
  TrainingProgress progress;
  if (job.arguments.resume.empty()) {
    example::StatusLine status;
    if (mesh.rank() == 0) status.show("loading the weights", false);
    learner.load(job.weights);
    status.clear();
  } else {
    progress = Checkpoint(mesh, find_checkpoint(job.arguments.resume)).load(learner.parameters, learner.optimizer);
    say("resuming after step " + std::to_string(progress.step));
  }
  const bool was_interrupted = run_steps(mesh, job, learner, progress);
  if (!was_interrupted && job.arguments.output.empty()) return say("nothing was saved, as there is no --output");
  if (was_interrupted) say("interrupted; saving");
  save_all(mesh, job, learner, progress);
  say("saved step " + std::to_string(progress.step) + " in " + job.output.string() +
      "; give that as --resume to go on");
}

}  // namespace

int main(int argc, char** argv) try {
  constexpr Index most_steps = 1'000'000'000;
  Arguments arguments;
  CLI::App app(
      "Fine-tunes a gpt2, llama, qwen2, qwen3 or deepseek_v3 model with AdamW. The losses are the same on any mesh.");
  app.add_option("--model", arguments.model, "A Hugging Face folder, or a name in the Hugging Face cache")->required();
  TrainingOptions& training = arguments.training;
  training.add_to(app, 4096);
  example::add_device_option(app, arguments.device);
  example::add_threads_option(app, arguments.launch);
  auto* data = app.add_option_group("Data")->require_option(1);
  auto* text = data->add_option_function<std::string>(
      "--text", [&](const std::string& file) { arguments.text = file; }, "A file of UTF-8");
  data->add_option("--batches", arguments.batches, "A safetensors file with input_ids [steps, batch, sequence]");
  app.add_option("--batch", arguments.rows, "Sequences of --text in each step, over all ranks; 4 by default")
      ->check(CLI::Range(Index{1}, Index{1} << 20))
      ->needs(text);
  app.add_option("--sequence", arguments.length, "Tokens in each of those; 128 by default")
      ->check(CLI::Range(Index{2}, Index{1} << 31))
      ->needs(text);
  app.add_option("--steps", arguments.steps, "The step after which to stop; by default, that which ends the data")
      ->check(CLI::Range(Index{0}, most_steps));
  app.add_option("--lr", arguments.learning_rate, "The learning rate; PyTorch's 0.001 by default")
      ->check(CLI::Range(0.0, 1e6));
  auto* output = app.add_option("--output", arguments.output, "The folder that gets the model, and a checkpoint");
  app.add_option("--resume", arguments.resume, "Such a folder, to go on from, on any mesh")
      ->check(CLI::ExistingDirectory);
  app.add_option("--save-every", arguments.save_every, "Also save after every so many steps")
      ->check(CLI::Range(Index{1}, most_steps))
      ->needs(output);
  app.add_flag("--print-schedule", arguments.prints_schedule, "Show each rank's part of the pipeline's schedule first");
  app.add_flag("--costs", arguments.prints_costs, "Show each rank's traffic in the last step, and its peak memory");
  if (const auto status = example::parse(app, argc, argv)) return *status;
  if (const Index others = training.pp * training.cp * training.tp;
      app.count("--dp") == 0 && example::processes() > others) {
    training.dp = example::processes() / others;
  }

  const PipelineSchedule schedule = PipelineSchedule::one_f_one_b(training.pipeline_size());
  if (arguments.prints_schedule && example::is_first_process()) std::fputs(to_string(schedule).c_str(), stderr);
  const Job job(arguments);
  example::on_device(arguments.device, [&]<class Device>(Device /*device*/) {
    const auto train = [&](const World<Device>& world) {
      with_trainer(world, job.settings, training, [&](auto& trainer) {
        finetune(world, job,
                 {trainer.model(), trainer.optimizer(), [&](const Weights& weights) { trainer.model().load(weights); },
                  [&](const Batch& batch) { return trainer.step(batch); },
                  [&](Writer& writer, const Names& names) { trainer.model().stored(writer, names); }});
      });
    };
    example::launch<World<Device>>(training.sizes(), train, arguments.launch);
  });
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "finetune: %s\n", error.what());
  return 1;
}
