// Checks token ids against the model, and saves a prompt's logits.
#include "prompt.hpp"

#include <algorithm>
#include <string>

#include "../support/is_gguf.hpp"
#include "typeshard/core/error.hpp"
#include "typeshard/safetensors.hpp"

namespace lm {

using typeshard::Error;

void require_in_vocabulary(const std::vector<Index>& ids, const Settings& model, const std::string& origin) {
  const auto outside = std::ranges::find_if(ids, [&](Index id) { return id < 0 || id >= model.vocabulary; });
  if (outside == ids.end()) return;
  throw Error("typeshard: token id " + std::to_string(*outside) + ", at index " +
              std::to_string(outside - ids.begin()) + " of " + origin +
              ", is out of range: the model's vocabulary has ids 0 to " + std::to_string(model.vocabulary - 1));
}

void require_prompt(const std::vector<Index>& ids, const Settings& model) {
  if (ids.empty()) throw Error("typeshard: the prompt is empty; the model needs at least one token to go on from");
  if (std::ssize(ids) > model.max_positions) {
    throw Error("typeshard: the prompt is too long: it has " + std::to_string(ids.size()) +
                " tokens, and the model's context holds " + std::to_string(model.max_positions) + " positions");
  }
  require_in_vocabulary(ids, model, "the prompt");
}

void require_replaceable_by_logits(const std::filesystem::path& file) {
  if (example::is_gguf(file)) {
    throw Error("typeshard: --logits would replace '" + file.string() + "', a GGUF file; name another file");
  }
  std::vector<std::string> names;
  try {
    if (std::filesystem::is_regular_file(file)) names = typeshard::Safetensors(file).names();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it holds no tensors
  }
  std::erase(names, "logits");
  if (names.empty()) return;
  throw Error("typeshard: --logits would replace '" + file.string() + "', which holds " +
              typeshard::detail::in_quotes(names[0]) + "; name another file");
}

void save_logits(const std::filesystem::path& file, const std::vector<float>& logits, const Settings& model) {
  using typeshard::dyn;
  const typeshard::Shape<dyn, dyn> shape{std::ssize(logits) / model.vocabulary, model.vocabulary};
  typeshard::save(file, {{"logits", typeshard::View{logits.data(), shape}}});
}

}  // namespace lm
