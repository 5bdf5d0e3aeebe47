// What a fine-tuned model keeps of the one that it started from: the files beside the weights, and untrained tensors.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "weights.hpp"

namespace lm {

/// The decoding and tokenizer files.
inline constexpr std::string_view companion_files[] = {"generation_config.json",
                                                       "tokenizer.json",
                                                       "tokenizer_config.json",
                                                       "special_tokens_map.json",
                                                       "added_tokens.json",
                                                       "vocab.json",
                                                       "merges.txt",
                                                       "tokenizer.model",
                                                       "chat_template.jinja",
                                                       "chat_template.json"};

std::string read_whole_file(const std::filesystem::path& file);

/// It reads the source's small files at once, so that a save after hours does not depend on them.
class ModelExport {
 public:
  /// `bf16` is how the model is trained.
  ModelExport(const std::filesystem::path& source, const Settings& model, const Weights& weights, bool bf16,
              bool keeps_dtypes);

  /// The safetensors type in which a trained tensor is written, from the one that it has in the source.
  std::string dtype(const std::string& stored) const { return dtype_.empty() ? stored : dtype_; }

  /// config.json, with the keys that describe the new weights. The others come from `earlier`, if that file is given
  /// and readable, and else from the source.
  std::string config(const std::filesystem::path& earlier = {}) const;

  /// Each one's name and bytes.
  const std::map<std::string, std::string>& companions() const { return companions_; }

 private:
  // Both are JSON objects.
  std::string source_config_;
  std::string changes_;
  // Empty if each tensor keeps its own.
  std::string dtype_;
  std::map<std::string, std::string> companions_;
};

/// The source's tensors that are copied as they are, by their names in the output. `trained` has the source's names.
std::map<std::string, std::string> untrained_tensors(const Weights& weights, const Settings& model,
                                                     const std::set<std::string>& trained);

}  // namespace lm
