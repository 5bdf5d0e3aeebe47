// Reads and checks training data, and cuts a text into batches.
#include "corpus.hpp"

#include <algorithm>
#include <string>
#include <system_error>

#include "../text/tokenizer.hpp"
#include "prompt.hpp"

namespace lm {
namespace {

namespace fs = std::filesystem;
using typeshard::Error;

constexpr const char* input_ids = "input_ids";

[[noreturn]] void refuse(const fs::path& file, const std::string& problem) {
  throw Error("typeshard: " + file.string() + ": " + problem);
}

}  // namespace

Corpus Corpus::of_text(const fs::path& file, const fs::path& model_folder, const Settings& model) {
  Corpus corpus;
  const std::string utf8 = text::read_text(file);
  corpus.text_ = text::Tokenizer(model_folder).encode(utf8);
  if (corpus.text_.size() < 2) refuse(file, "is too short: it takes two tokens to predict one from the other");
  require_in_vocabulary(corpus.text_, model, file.string());
  return corpus;
}

Corpus Corpus::of_batches(const fs::path& file, const Settings& model) {
  std::error_code ignored;
  if (fs::is_regular_file(file, ignored) && fs::is_empty(file, ignored)) refuse(file, "is empty");
  Corpus corpus;
  const typeshard::Safetensors& stored = corpus.batches_.emplace(file);
  const std::vector<Index> shape = stored.shape(input_ids);
  if (shape.size() != 3) {
    refuse(file, "'input_ids' has " + std::to_string(shape.size()) + " dimensions; expected [steps, batch, sequence]");
  }
  if (shape[0] == 0 || shape[1] == 0) refuse(file, "'input_ids' is empty");
  if (shape[2] < 2)
    refuse(file, "the sequences of 'input_ids' are too short: it takes two tokens to predict one from the other");
  if (shape[2] > model.max_positions) {
    refuse(file, "the sequences of 'input_ids' are too long: they have " + std::to_string(shape[2]) +
                     " tokens, and the model's context holds " + std::to_string(model.max_positions) + " positions");
  }
  // Now, so that no bad id can end a run after hours.
  for (Index step = 0; step < shape[0]; ++step) {
    require_in_vocabulary(corpus.batch(step, {}), model, "step " + std::to_string(step + 1) + " in " + file.string());
  }
  return corpus;
}

BatchShape Corpus::shape(BatchShape wanted) const {
  if (!batches_) return {wanted.rows, std::min(wanted.length, std::ssize(text_))};
  const std::vector<Index> stored = batches_->shape(input_ids);
  return {stored[1], stored[2]};
}

// Each starts with the last token of the one before, so that every token is a target.
Index Corpus::windows(BatchShape shape) const { return (std::ssize(text_) - 2) / (shape.length - 1) + 1; }

Index Corpus::steps(BatchShape shape) const {
  return batches_ ? batches_->shape(input_ids)[0] : (windows(shape) - 1) / shape.rows + 1;
}

std::vector<Index> Corpus::batch(Index done, BatchShape shape) const {
  if (batches_) return batches_->rows<Index>(input_ids, done, 1);
  std::vector<Index> ids;
  for (Index row = 0; row < shape.rows; ++row) {
    const Index window = (done * shape.rows + row) % windows(shape);
    const auto first = text_.begin() + std::min(window * (shape.length - 1), std::ssize(text_) - shape.length);
    ids.insert(ids.end(), first, first + shape.length);
  }
  return ids;
}

}  // namespace lm
