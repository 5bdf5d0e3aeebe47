// Fine-tunes a Hugging Face model with pipeline, data, context, tensor and sequence parallelism, and FSDP.
#include <CLI/CLI.hpp>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <functional>
#include <new>
#include <string>
#include <typeshard/checkpoint.hpp>
#include <typeshard/reproducible.hpp>
#include <utility>

#include "lm/divergence.hpp"
#include "lm/job.hpp"
#include "lm/saver.hpp"
#include "lm/trainer.hpp"
#include "support/command_line.hpp"
#include "support/interrupts.hpp"
#include "support/progress.hpp"
#include "support/run.hpp"

namespace {

using namespace lm;

// A Trainer with its family and precision type-erased, so that the training loop is compiled once.
struct AnyTrainer {
  Parameters parameters;
  Optimizer& optimizer;
  std::function<void(const Weights&)> load;
  std::function<StepResult(const Batch&)> step;
  std::function<double(const Batch&)> evaluate;
  std::function<void(Writer&, const Names&)> store;
};

// The result refers to the memory of `tokens`.
Batch batch_of(const Tokens& tokens) {
  const Matrix shape{tokens.shape.rows, tokens.shape.length};
  Batch batch{tokens.shape.rows, tokens.shape.length, View{tokens.ids.data(), shape}};
  if (!tokens.labels.empty()) batch.label = View{tokens.labels.data(), shape};
  if (!tokens.attention_mask.empty()) batch.attention_mask = View{tokens.attention_mask.data(), shape};
  if (!tokens.position_ids.empty()) batch.position_id = View{tokens.position_ids.data(), shape};
  return batch;
}

Group group_of(const auto& mesh) {
  return {mesh.rank(), [mesh](const std::string& own) {
            auto all = typeshard::detail::all_gather_strings(device_mesh_of(mesh), own,
                                                             {"finetune", typeshard::detail::SourceLocation{}});
            return RankStrings{std::move(all.distinct), std::move(all.of_member)};
          }};
}

// Prints the figures that dry_run predicts.
void print_costs(const auto& mesh, const Traffic& before) {
  const Traffic now = mesh.traffic();
  std::fprintf(stderr, "rank %d: the last step took %s collectives and %s bytes; peak memory %s bytes\n", mesh.rank(),
               std::to_string(now.collectives - before.collectives).c_str(),
               std::to_string(now.bytes_received - before.bytes_received).c_str(),
               std::to_string(mesh.memory().peak_bytes).c_str());
}

template <class M>
class TrainingLoop {
 public:
  TrainingLoop(const M& mesh, const Group& ranks, FinetuneJob& job, RunState& run, const AnyTrainer& any_trainer)
      : mesh_(mesh),
        job_(job),
        run_(run),
        trainer_(any_trainer),
        saver_(mesh, ranks, job, any_trainer.store),
        divergence_(job.settings.vocabulary,
                    [&](const Tokens& tokens) { return any_trainer.evaluate(batch_of(tokens)); }) {}

  void operator()() {
    load();
    example::catch_interrupts();
    const bool was_interrupted = take_steps();
    divergence_.require_an_update();
    if (!was_interrupted && !has_output()) return say("nothing was saved, as there is no --output");
    if (was_interrupted) say("interrupted; saving");
    save();
    say("saved step " + std::to_string(step()) + " in " + saver_.folder().string() +
        "; give that as --resume and --output to go on");
    if (!data_error_.empty()) throw Error(data_error_);
  }

 private:
  Index step() const { return run_.progress().step; }
  bool has_output() const { return !job_.arguments.output.empty(); }

  void say(const std::string& line) const {
    if (mesh_.rank() == 0 && example::wait_for_reader(stderr)) std::fprintf(stderr, "%s\n", line.c_str());
  }

  void load() {
    if (const DropoutSettings& p = job_.settings.dropout; p.embedding + p.attention + p.residual > 0) {
      say("note: config.json asks for dropout; finetune trains without it, as transformers does in eval mode");
    }
    if (example::is_killed_soon_after_sigterm()) {
      say("note: mpirun kills a job one second after passing on Ctrl-C, which cuts a longer save short; stop it with "
          "SIGUSR1, or give mpirun --mca odls_base_sigkill_timeout SECONDS");
    }
    if (!has_output()) say("note: without --output, this run saves only if it is interrupted");
    for (const std::string& note : run_.notes) say("note: " + note);
    trainer_.optimizer.set_learning_rate(run_.learning_rate);
    const std::string& resume = job_.arguments.resume;
    if (resume.empty()) {
      example::StatusLine status;
      if (mesh_.rank() == 0) status.show("loading the weights", false);
      trainer_.load(job_.weights);
      return status.clear();
    }
    if (Checkpoint(mesh_, find_checkpoint(resume)).load(trainer_.parameters, trainer_.optimizer) != run_.resumed()) {
      throw Error("typeshard: another job has saved into '" + resume + "' while this one was starting; start it again");
    }
    say("resuming after step " + std::to_string(step()));
    // The model beside a checkpoint has no checksum, and a kill or an interrupted copy can leave an older one there.
    if (has_output() && is_resumed_in_place(saver_.folder(), resume)) saver_.export_model();
  }

  // Returns whether it was interrupted.
  bool take_steps() {
    example::ProgressLine line(step(), run_.last_step, mesh_.rank() == 0);
    Tokens tokens = step() < run_.last_step ? run_.next_batch(*job_.corpus) : Tokens{};
    while (step() < run_.last_step) {
      run_.advance(tokens);
      const Traffic before = mesh_.traffic();
      const StepResult result = trainer_.step(batch_of(tokens));
      line.report(step(), result.loss, std::ssize(tokens.ids));
      if (job_.arguments.prints_costs && step() == run_.last_step) print_costs(mesh_, before);
      if (tokens.ids.empty()) {
        say("all labels are -100, so this step left the weights as they were");
      } else {
        if (!result.applied) say("the gradients are not finite, so this step left the weights as they were");
        divergence_.after_step(step(), std::move(tokens), result.loss, result.applied, !saver_.folder().empty());
      }
      tokens = read_ahead();
      // A signal may reach only some of the processes, so the ranks decide collectively.
      if (example::should_stop(mesh_)) return true;
      const bool is_due = has_output() && run_.save_every > 0 && step() % run_.save_every == 0;
      if (is_due && step() < run_.last_step) save();
    }
    return false;
  }

  // If the file of batches was replaced or removed, the run ends as on a signal, so that its work is saved.
  Tokens read_ahead() {
    try {
      if (step() < run_.last_step) return run_.next_batch(*job_.corpus);
    } catch (const Error& error) {
      data_error_ = error.what();
      example::interrupted = true;
    }
    return {};
  }

  void save() {
    divergence_.before_save();
    saver_.save(trainer_.parameters, trainer_.optimizer, run_.progress());
  }

  const M& mesh_;
  const FinetuneJob& job_;
  RunState& run_;
  const AnyTrainer& trainer_;
  Saver<M> saver_;
  DivergenceCheck divergence_;
  std::string data_error_;
};

template <class Device>
void finetune(const World<Device>& world, FinetuneJob& job) {
  const Group ranks = group_of(world);
  if (example::processes() > 1) {
    require_unshared(job.arguments.text.value_or(""), ranks);
    job.read_data();
  }
  RunState run = job.start(ranks);
  with_trainer(world, job.settings, job.training, [&](auto& trainer) {
    const AnyTrainer any_trainer{trainer.model(),
                                 trainer.optimizer(),
                                 [&](const Weights& weights) { trainer.model().load(weights); },
                                 [&](const Batch& batch) { return trainer.step(batch); },
                                 [&](const Batch& batch) { return trainer.evaluate(batch); },
                                 [&](Writer& writer, const Names& names) { trainer.model().stored(writer, names); }};
    TrainingLoop<World<Device>>(world, ranks, job, run, any_trainer)();
  });
}

void add_options(CLI::App& app, FinetuneArguments& arguments) {
  constexpr Index most_steps = 1'000'000'000;
  RunFlags& run = arguments.run;
  app.add_option("--model", arguments.model, "A Hugging Face folder, or a name in the Hugging Face cache")->required();
  arguments.training.add_to(app, 4096);
  auto* data = app.add_option_group("Data")->require_option(1);
  auto* text = data->add_option_function<std::string>(
      "--text", [&](const std::string& file) { arguments.text = file; }, "A file of UTF-8");
  data->add_option("--batches", arguments.batches,
                   "A safetensors file with input_ids [steps, batch, sequence], and perhaps labels, attention_mask and "
                   "position_ids");
  app.add_option("--batch", run.rows, "Sequences of --text in each step, over all ranks; 4 by default")
      ->check(CLI::Range(Index{1}, Index{1} << 20))
      ->needs(text);
  app.add_option("--sequence", run.length, "Tokens in each of those; 128 by default")
      ->check(CLI::Range(Index{2}, Index{1} << 31))
      ->needs(text);
  app.add_option("--steps", run.steps, "The step after which to stop; by default, that which ends the data")
      ->check(CLI::Range(Index{0}, most_steps));
  app.add_option("--lr", run.learning_rate, "The learning rate; 5e-5 by default")->check(CLI::Range(0.0, 1e6));
  auto* output = app.add_option("--output", arguments.output, "The folder that gets the model, and a checkpoint")
                     ->check([](const std::string& path) { return path.empty() ? "the name is empty" : ""; });
  app.add_flag("--overwrite", arguments.overwrites, "Replace a model or a checkpoint that --output holds")
      ->needs(output);
  app.add_flag_function(
      "--keep-dtypes,!--no-keep-dtypes", [&](std::int64_t count) { run.keeps_dtypes = count > 0; },
      "Round each tensor of the output's model to the type that it has in --model");
  app.add_flag_function(
      "--reproducible,!--no-reproducible", [&](std::int64_t count) { run.is_reproducible = count > 0; },
      "The same weights, byte for byte, on any layout, threads and hosts; on the CPU");
  app.add_option("--resume", arguments.resume, "Such a folder, to go on from with its settings, on any mesh")
      ->check(CLI::ExistingDirectory);
  app.add_option("--save-every", run.save_every, "Also save after every so many steps")
      ->check(CLI::Range(Index{1}, most_steps))
      ->needs(output);
  app.add_flag("--costs", arguments.prints_costs, "Show each rank's traffic in the last step, and its peak memory");
}

// Records which flags were given. They are not optionals, because dry_run shares them and has no use for that.
void note_given_flags(const CLI::App& app, FinetuneArguments& arguments) {
  TrainingOptions& training = arguments.training;
  if (app.count("--bf16") > 0) arguments.run.bf16 = training.bf16;
  if (app.count("--micro-batches") > 0) arguments.run.micro_batches = training.micro_batches;
  if (app.count("--balance-loss") > 0) arguments.run.balance_loss = training.experts.balance_loss;
  if (app.count("--bias-rate") > 0) arguments.run.bias_rate = training.experts.bias_rate;
  if (const Index others = training.pp * training.cp * training.tp;
      app.count("--dp") == 0 && example::processes() > others) {
    training.dp = example::processes() / others;
  }
}

}  // namespace

int main(int argc, char** argv) try {
  FinetuneArguments arguments;
  std::string device = "cpu";
  LaunchOptions launch_options;
  bool prints_schedule = false;
  CLI::App app(
      "Fine-tunes a gpt2, llama, qwen2, qwen3 or deepseek_v3 model with AdamW. The losses are the same on any mesh.");
  add_options(app, arguments);
  example::add_device_option(app, device);
  example::add_threads_option(app, launch_options);
  app.add_flag("--print-schedule", prints_schedule, "Show each rank's part of the pipeline's schedule first");
  if (const auto status = example::parse(app, argc, argv)) return *status;
  note_given_flags(app, arguments);

  FinetuneJob job(arguments);
  launch_options.reproducible = job.run.is_reproducible;
  const PipelineSchedule schedule = job.training.schedule();
  if (prints_schedule && example::is_first_process()) std::fputs(to_string(schedule).c_str(), stderr);
  // Threads share the data. Processes first make sure that they do not share a pipe.
  if (example::processes() <= 1) job.read_data();
  example::on_device(device, [&]<class Device>(Device /*device*/) {
    const auto train = [&](const World<Device>& world) { finetune(world, job); };
    example::launch<World<Device>>(job.training.sizes(), train, launch_options);
  });
  return 0;
} catch (const std::bad_alloc&) {
  std::fputs("finetune: ran out of host memory\n", stderr);
  return 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "finetune: %s\n", error.what());
  return 1;
}
