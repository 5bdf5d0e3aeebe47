// The tokens that `finetune` learns from, as one global batch for each step.
#pragma once

#include <filesystem>
#include <optional>
#include <typeshard/safetensors.hpp>
#include <vector>

#include "settings.hpp"

namespace lm {

struct BatchShape {
  Index rows = 0;
  Index length = 0;
};

/// Making one checks all of its ids. Ranks may share it.
class Corpus {
 public:
  /// UTF-8, tokenized as one text with the tokenizer in `model_folder`.
  static Corpus of_text(const std::filesystem::path& file, const std::filesystem::path& model_folder,
                        const Settings& model);

  /// safetensors with `input_ids` [steps, batch, sequence].
  static Corpus of_batches(const std::filesystem::path& file, const Settings& model);

  /// A file of batches has its own shape. A text has the one wanted, unless it is shorter than that.
  BatchShape shape(BatchShape wanted) const;

  /// Those of one pass. A text starts again after them.
  Index steps(BatchShape shape) const;
  bool repeats() const { return !batches_; }

  /// [rows, length], of the step that follows `done` others.
  std::vector<Index> batch(Index done, BatchShape shape) const;

 private:
  Index windows(BatchShape shape) const;

  std::vector<Index> text_;
  std::optional<typeshard::Safetensors> batches_;
};

}  // namespace lm
