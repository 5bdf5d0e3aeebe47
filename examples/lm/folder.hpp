// Finds the folder of a model that is given as a path or by its name on the Hugging Face hub.
#pragma once

#include <filesystem>
#include <string>

namespace lm {

/// What a program reads besides config.json.
struct Needs {
  bool weights = true;
  bool tokenizer = false;
  /// Whether the weights may be a GGUF file, or FP8.
  bool quantized = false;
};

/// `model` itself if it is a folder or a GGUF file, and else the main revision of that name in the Hugging Face cache.
/// Nothing is downloaded: if the cache lacks what is needed, the error gives the command that fetches it. Where weights
/// are needed, a folder with a PEFT adapter is refused.
std::filesystem::path find_model(const std::string& model, Needs needs = {});

/// The file of a folder's weights, or their index, as transformers chooses it. It may not exist.
std::filesystem::path weights_file(const std::filesystem::path& folder);

}  // namespace lm
