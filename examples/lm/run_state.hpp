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

/// The settings given on the command line.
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
  std::optional<bool> is_reproducible;
};

/// The fingerprints of a run's data and initial model.
struct RunInputs {
  std::string data;
  std::string config;
  std::string weights;
  /// Whether `--model` is the folder that is resumed, whose weights are this run's own.
  bool is_own_output = false;
};

/// Each setting comes from its flag, else from the resumed checkpoint, else from its default.
class RunState {
 public:
  /// `resume` is empty for a new run. `stages` is the default number of micro-batches.
  RunState(const RunFlags& flags, const std::filesystem::path& resume, const Settings& model, Index stages);

  /// Collective. Finds the data position. Throws if inputs differ between ranks, or from the resumed run's.
  void start(const Corpus& corpus, const RunInputs& inputs, const Group& ranks);

  /// The next step's batch. `advance` then counts that step as taken.
  Tokens next_batch(const Corpus& corpus) const;
  void advance(const Tokens& batch);

  /// The progress in the resumed checkpoint, and the progress to save.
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
  bool is_reproducible = false;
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
