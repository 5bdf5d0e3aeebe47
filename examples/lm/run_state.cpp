// Restores a run's settings and data position, and refuses to resume it with other inputs.
#include "run_state.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <concepts>

#include "output.hpp"
#include "typeshard/train/checkpoint/folder.hpp"

namespace lm {
namespace {

namespace fs = std::filesystem;
using typeshard::Error;
using typeshard::TrainingProgress;

// Keys of a checkpoint's counters and notes. The first release stored only the first three.
constexpr const char* rows_key = "batch";
constexpr const char* length_key = "sequence";
constexpr const char* rate_key = "learning_rate_bits";
constexpr const char* last_step_key = "last_step";
constexpr const char* position_key = "data_position";

template <class T>
std::string setting_text(T value) {
  if constexpr (std::same_as<T, bool>) {
    return value ? "on" : "off";
  } else {
    char text[32];
    return {text, std::to_chars(text, text + sizeof text, value).ptr};
  }
}

TrainingProgress read_progress(const fs::path& checkpoint) {
  using namespace typeshard::detail;
  if (!holds_checkpoint(checkpoint)) throw_file_error(checkpoint.string(), "holds no checkpoint");
  TrainingProgress progress = ManifestReader(checkpoint / manifest_name).read().progress;
  const auto is_at_least = [&](const char* key, Index least) {
    return progress.counters.contains(key) && progress.counters[key] >= least;
  };
  if (progress.step < 0 || !is_at_least(rows_key, 1) || !is_at_least(length_key, 2)) {
    throw_file_error(checkpoint.string(), "holds a checkpoint that finetune did not save");
  }
  return progress;
}

// Only 16-bit weights have master copies.
bool was_trained_in_bf16(const fs::path& checkpoint) {
  using namespace typeshard::detail;
  const auto is_master = [](const auto& tensor) { return tensor.first.ends_with(".master"); };
  return std::ranges::any_of(ManifestReader(checkpoint / manifest_name).read().optimizer.tensors, is_master);
}

// Describes the first key at which two JSON objects differ; empty if there is none.
std::string first_difference(const std::string& before, const std::string& now) {
  using typeshard::detail::Json;
  const Json old_config = Json::parse(before);
  const Json config = Json::parse(now);
  const auto shown = [](const Json& object, const std::string& key) {
    return object.contains(key) ? typeshard::detail::printable(object[key].dump()) : "absent";
  };
  for (const Json* object : {&old_config, &config}) {
    for (const auto& item : object->items()) {
      const std::string& key = item.key();
      if (old_config.value(key, Json()) == config.value(key, Json())) continue;
      return "'" + key + "' in config.json was " + shown(old_config, key) + ", and is " + shown(config, key);
    }
  }
  return "";
}

}  // namespace

template <class T>
T RunState::setting(const std::string& flag, const char* key, const std::optional<T>& given, T fallback) {
  // A counter holds a double as its bits.
  using Wide = std::conditional_t<std::same_as<T, bool>, Index, T>;
  const auto found = resumed_.counters.find(key);
  const bool was_saved = found != resumed_.counters.end();
  const T before = was_saved ? static_cast<T>(std::bit_cast<Wide>(found->second)) : fallback;
  const T value = given.value_or(before);
  if (was_saved && value != before) {
    notes.push_back(flag + " changes from " + setting_text(before) + " to " + setting_text(value));
  }
  progress_.counters[key] = std::bit_cast<Index>(static_cast<Wide>(value));
  settings_.emplace_back(flag, setting_text(value));
  return value;
}

RunState::RunState(const RunFlags& flags, const fs::path& resume, const Settings& model, Index stages)
    : resume_(resume),
      resumed_(resume.empty() ? TrainingProgress{} : read_progress(find_checkpoint(resume))),
      progress_(resumed_) {
  shape = {setting<Index>("--batch", rows_key, flags.rows, 4),
           setting("--sequence", length_key, flags.length, std::clamp<Index>(model.max_positions, 2, 128))};
  learning_rate = setting("--lr", rate_key, flags.learning_rate, 5e-5);
  const bool is_first_release = !resume.empty() && !resumed_.counters.contains(position_key);
  bf16 = setting("--bf16", "bf16", flags.bf16, is_first_release && was_trained_in_bf16(find_checkpoint(resume)));
  keeps_dtypes = setting("--keep-dtypes", "keep_dtypes", flags.keeps_dtypes, false);
  is_reproducible = setting("--reproducible", "reproducible", flags.is_reproducible, false);
  balance_loss = setting("--balance-loss", "balance_loss_bits", flags.balance_loss, 0.0);
  bias_rate = setting("--bias-rate", "bias_rate_bits", flags.bias_rate, 0.0);
  save_every = setting<Index>("--save-every", "save_every", flags.save_every, 0);
  // The balancing loss is taken over each micro-batch. Without that loss, their number does not affect the result.
  micro_batches = balance_loss > 0 ? setting("--micro-batches", "micro_batches", flags.micro_batches, stages)
                                   : flags.micro_batches.value_or(stages);
  if (is_reproducible && balance_loss > 0 && micro_batches > 1) {
    throw Error(
        "typeshard: --reproducible refuses --balance-loss with more than one micro-batch, since that loss is taken "
        "over each; give --micro-batches 1");
  }

  // An interrupted run continues to its original last step.
  Index& last = progress_.counters[last_step_key];
  last = flags.steps.value_or(last > progress_.step ? last : -1);
  last_step = last;
  if (shape.length > std::max<Index>(model.max_positions, 2)) {
    throw Error("typeshard: --sequence is too long: the model's context holds " + std::to_string(model.max_positions) +
                " positions");
  }
  if (is_first_release) {
    notes.emplace_back(
        "this checkpoint is from the first release, which did not record the data, the model, --balance-loss or "
        "--bias-rate; those of this command are taken for the run's");
  }
}

void RunState::require_same_run(const RunInputs& inputs) const {
  const auto saved = [&](const char* key, const std::string& fallback) {
    const auto found = resumed_.notes.find(key);
    return found == resumed_.notes.end() ? fallback : found->second;
  };
  const auto refuse_resume = [&](const std::string& what, const std::string& difference) {
    const std::string weights = (find_checkpoint(resume_) == resume_ ? resume_ / ".." : resume_).string();
    throw Error("typeshard: the run in '" + resume_.string() + "' had " + what + ": " + difference +
                ". Give the same again to resume it. To start afresh from its weights, leave out --resume and give "
                "--model " +
                weights + " with a new --output");
  };
  if (const std::string difference = first_difference(saved("config", inputs.config), inputs.config);
      !difference.empty()) {
    refuse_resume("another --model", difference);
  }
  const std::string weights = saved("weights", inputs.weights);
  if (!inputs.is_own_output && inputs.weights != weights && inputs.weights != saved("later_weights", weights)) {
    refuse_resume("another --model", "its weights had " + weights + ", and these have " + inputs.weights);
  }
  if (const std::string data = saved("data", inputs.data); data != inputs.data) {
    refuse_resume("other data", "it learned from " + data + ", and --text or --batches gives " + inputs.data);
  }
}

void RunState::start(const Corpus& corpus, const RunInputs& inputs, const Group& ranks) {
  using typeshard::detail::checksum_of;
  using typeshard::detail::hexadecimal;
  ranks.require_same("the config.json of --model", "checksum " + hexadecimal(checksum_of(inputs.config)));
  ranks.require_same("the weights of --model", inputs.weights);
  ranks.require_same("their data, from --text or --batches", inputs.data);
  ranks.require_same("the run that they resume", "step " + std::to_string(resumed_.step));
  for (const auto& [flag, value] : settings_) ranks.require_same(flag, value);
  ranks.require_same("--steps", last_step < 0 ? "none" : std::to_string(last_step));
  require_same_run(inputs);
  if (!corpus.note().empty()) notes.push_back(corpus.note());

  progress_.notes["data"] = inputs.data;
  progress_.notes["config"] = inputs.config;
  // A run that was resumed with its own output as --model can go on with either model.
  if (inputs.is_own_output) {
    progress_.notes["later_weights"] = inputs.weights;
  } else if (!progress_.notes.contains("later_weights")) {
    progress_.notes["weights"] = inputs.weights;
  }

  if (!progress_.counters.contains(position_key)) {
    const BatchShape before =
        resume_.empty() ? shape : BatchShape{resumed_.counters.at(rows_key), resumed_.counters.at(length_key)};
    progress_.counters[position_key] = corpus.position_after(progress_.step, corpus.shape(before));
  }
  shape = corpus.shape(shape);
  const Index end_of_data = progress_.step + corpus.steps_left(progress_.counters[position_key], shape);
  if (!corpus.repeats() && last_step > end_of_data) {
    throw Error("typeshard: --steps is " + std::to_string(last_step) + ", but --batches holds only " +
                std::to_string(end_of_data) + " steps");
  }
  if (last_step < 0) last_step = end_of_data;
  if (!resume_.empty() && last_step <= progress_.step) {
    notes.push_back("there is no step left to take: the run is to end after step " + std::to_string(last_step) +
                    (corpus.repeats() || last_step < end_of_data ? "; a larger --steps goes on" : ""));
  }
}

Tokens RunState::next_batch(const Corpus& corpus) const {
  return corpus.batch_at(progress_.counters.at(position_key), shape);
}

void RunState::advance(const Tokens& batch) {
  ++progress_.step;
  progress_.counters[position_key] = batch.next;
}

}  // namespace lm
