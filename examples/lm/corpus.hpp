// The tokens that `finetune` learns from, as one global batch for each step.
#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <optional>
#include <string>
#include <typeshard/safetensors.hpp>
#include <vector>

#include "group.hpp"
#include "settings.hpp"

namespace lm {

struct BatchShape {
  Index rows = 0;
  Index length = 0;
};

/// Each list is [rows, length], and all but the ids may be empty. Without `labels`, the targets are the ids.
struct Tokens {
  BatchShape shape;
  std::vector<Index> ids{};
  std::vector<Index> labels{}, attention_mask{}, position_ids{};
  /// The data position of the next batch.
  Index next = 0;
};

/// The training data. Creating a Corpus checks all of its ids. Ranks may share one.
///
/// A position in a text counts the tokens that have been targets, over all epochs, and so keeps its meaning when the
/// batch shape changes. A position in a file of batches counts steps.
class Corpus {
 public:
  /// UTF-8, tokenized as one text with the tokenizer in `model_folder`.
  static Corpus of_text(const std::filesystem::path& file, const std::filesystem::path& model_folder,
                        const Settings& model);

  /// safetensors with `input_ids` [steps, batch, sequence], perhaps `labels`, `attention_mask` and `position_ids` of
  /// that shape, and nothing else.
  static Corpus of_batches(const std::filesystem::path& file, const Settings& model);

  /// A file of batches has its own shape. A text gives the shape `wanted`, unless it is shorter than one sequence.
  BatchShape shape(BatchShape wanted) const;

  /// The steps until the first epoch ends. A text then repeats.
  Index steps_left(Index position, BatchShape shape) const;
  bool repeats() const { return !batches_; }

  /// The position after `steps` steps of a run that has always had this shape.
  Index position_after(Index steps, BatchShape shape) const;

  /// Rows in which every label is ignored are left out, so there may be none.
  Tokens batch_at(Index position, BatchShape shape) const;

  /// The size and a checksum of the tokens, as text. Checkpoints store it, so its format must not change.
  const std::string& fingerprint() const { return fingerprint_; }

  /// The tokenizer's note for the user; empty if it has none.
  const std::string& note() const { return note_; }

 private:
  Index tokens() const { return std::ssize(text_) / (is_wide_ ? 2 : 1); }
  Index token(Index index) const;
  Tokens stored_batch(Index step) const;
  Index windows_from(Index offset, BatchShape shape) const;

  // 16 bits for each token, or 32 if the vocabulary needs them. A deque grows without holding two copies.
  std::deque<std::uint16_t> text_;
  bool is_wide_ = false;
  std::optional<typeshard::Safetensors> batches_;
  std::string fingerprint_;
  std::string note_;
};

/// Collective. Throws if several processes would read one pipe: each would get a part of it, or wait for ever for a
/// writer that has exited.
void require_unshared(const std::filesystem::path& file, const Group& processes);

}  // namespace lm
