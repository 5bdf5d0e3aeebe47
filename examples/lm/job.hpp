// What `finetune` reads and checks before any rank starts.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <optional>
#include <string>

#include "../support/launch.hpp"
#include "corpus.hpp"
#include "export.hpp"
#include "fingerprint.hpp"
#include "folder.hpp"
#include "output.hpp"
#include "run_state.hpp"
#include "training_options.hpp"

namespace lm {

struct FinetuneArguments {
  std::string model;
  std::optional<std::string> text;
  std::string batches;
  std::string output;
  std::string resume;
  bool overwrites = false;
  bool prints_costs = false;
  TrainingOptions training;
  RunFlags run;
};

/// The threads of a process share one job.
struct FinetuneJob {
  explicit FinetuneJob(const FinetuneArguments& given)
      : arguments(given),
        folder(find_model(given.model, {.tokenizer = given.text.has_value()})),
        settings(read_settings(folder)),
        output(lock_output()),
        run(given.run, given.resume, settings, given.training.pp),
        training(restored_options()),
        weights(folder, settings),
        model_export(folder, settings, weights, run.bf16, run.keeps_dtypes) {
    settings = training.applied_to(settings);
  }

  void read_data() {
    corpus = arguments.text ? Corpus::of_text(*arguments.text, folder, settings)
                            : Corpus::of_batches(arguments.batches, settings);
  }

  /// Collective. Checks that all ranks have the same job, and returns this rank's own copy of the run state.
  RunState start(const Group& ranks) const {
    const auto shown = [](bool flag) { return flag ? "on" : "off"; };
    RunState own = run;
    own.start(*corpus,
              {corpus->fingerprint(), config_fingerprint(folder), weights_fingerprint(weights.files, ranks),
               is_resumed_in_place(folder, arguments.resume)},
              ranks);
    ranks.require_same("--output", '\'' + arguments.output + '\'');
    ranks.require_same("--resume", '\'' + arguments.resume + '\'');
    ranks.require_same("--ep", std::to_string(training.experts.ranks));
    ranks.require_same("--micro-batches", std::to_string(training.micro_batches));
    ranks.require_same("--virtual-stages", std::to_string(training.virtual_stages));
    ranks.require_same("--fsdp", shown(training.fsdp));
    ranks.require_same("--recompute", shown(training.recompute));
    return own;
  }

  FinetuneArguments arguments;
  std::filesystem::path folder;
  Settings settings;
  /// Set only in rank 0's process. Declared before `run`, so that the folder is locked before its checkpoint is read.
  std::optional<OutputFolder> output;
  RunState run;
  TrainingOptions training;
  Weights weights;
  ModelExport model_export;
  std::optional<Corpus> corpus;

 private:
  std::optional<OutputFolder> lock_output() const {
    using Existing = OutputFolder::Existing;
    // Without --output, a run that is stopped saves where it was resumed from, if it can.
    const std::filesystem::path path = arguments.output.empty() ? arguments.resume : arguments.output;
    const bool is_resumed = is_resumed_in_place(path, arguments.resume);
    if (!example::is_first_process() ||
        (arguments.output.empty() && (!is_resumed || ::access(path.c_str(), W_OK) != 0))) {
      return std::nullopt;
    }
    if (!is_resumed && holds_files_of(path, folder)) {
      throw typeshard::Error("typeshard: --output is the folder of --model, whose weights would be lost; name another");
    }
    const Existing unless_resumed = arguments.overwrites ? Existing::overwrite : Existing::refuse;
    return std::optional<OutputFolder>(std::in_place, path, is_resumed ? Existing::resume : unless_resumed);
  }

  TrainingOptions restored_options() const {
    TrainingOptions options = arguments.training;
    options.bf16 = run.bf16;
    options.micro_batches = run.micro_batches;
    options.experts.balance_loss = run.balance_loss;
    options.experts.bias_rate = run.bias_rate;
    return options;
  }
};

}  // namespace lm
