// What a checkpoint records of a fine-tuning run, so that `--resume` continues that run and no other.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "corpus.hpp"
#include "group.hpp"
#include "typeshard/train/checkpoint/manifest.hpp"

namespace lm {

/// Those that the command line gives.
struct RunFlags {
  std::optional<Index> rows;
  std::optional<Index> length;
  std::optional<Index> steps;
  std::optional<Index> save_every;
  std::optional<Index> micro_batches;
  std::optional<double> learning_rate;
  std::optional<double> balance_loss;
  std::optional<double> bias_rate;
  std::optional<bool> bf16;
  std::optional<bool> keeps_dtypes;
};

/// What a run learns from and starts from, by their fingerprints.
struct RunInputs {
  std::string data;
  std::string config;
  std::string weights;
  /// Whether `--model` is the folder that is resumed, whose weights are this run's own.
  bool is_own_output = false;
};

/// A setting is what its flag says, else what it was before the run was resumed, else its default.
class RunState {
 public:
  /// `resume` is empty for a new run. `stages` is the default number of micro-batches.
  RunState(const RunFlags& flags, const std::filesystem::path& resume, const Settings& model, Index stages);

  /// Refuses ranks that differ from each other, or from the run that is resumed, and finds the place in the data.
  /// Collective.
  void start(const Corpus& corpus, const RunInputs& inputs, const Group& ranks);

  /// That of the next step, which `advance` then counts as taken.
  Tokens next_batch(const Corpus& corpus) const;
  void advance(const Tokens& batch);

  /// As the checkpoint had it; and as it is to be saved.
  const typeshard::TrainingProgress& resumed() const { return resumed_; }
  const typeshard::TrainingProgress& progress() const { return progress_; }

  BatchShape shape;
  Index last_step = 0;
  Index save_every = 0;
  Index micro_batches = 0;
  double learning_rate = 0;
  double balance_loss = 0;
  double bias_rate = 0;
  bool bf16 = false;
  bool keeps_dtypes = false;
  /// For the user: which settings have changed, and what could not be checked.
  std::vector<std::string> notes;

 private:
  template <class T>
  T setting(const std::string& flag, const char* key, const std::optional<T>& given, T fallback);
  void require_same_run(const RunInputs& inputs) const;

  std::filesystem::path resume_;
  typeshard::TrainingProgress resumed_;
  typeshard::TrainingProgress progress_;
  // Each flag and its value, for the ranks to compare.
  std::vector<std::pair<std::string, std::string>> settings_;
};

}  // namespace lm
