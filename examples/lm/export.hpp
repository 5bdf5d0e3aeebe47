// What a fine-tuned model copies from its source model: the config and tokenizer files, and untrained tensors.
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

/// Reads the source's small files on construction, so that a save hours later does not depend on them.
class ModelExport {
 public:
  /// `bf16` says whether the model is trained in bf16.
  ModelExport(const std::filesystem::path& source, const Settings& model, const Weights& weights, bool bf16,
              bool keeps_dtypes);

  /// The safetensors dtype in which to write a trained tensor whose dtype in the source is `stored`.
  std::string dtype(const std::string& stored) const { return dtype_.empty() ? stored : dtype_; }

  /// The output's config.json. The keys that describe the new weights are updated; the others come from the file
  /// `earlier`, if that is given and readable, and else from the source.
  std::string config(const std::filesystem::path& earlier = {}) const;

  /// The contents of the source's `companion_files`, by name.
  const std::map<std::string, std::string>& companions() const { return companions_; }

 private:
  // These two are serialised JSON objects.
  std::string source_config_;
  std::string changes_;
  // Empty if each tensor keeps its dtype.
  std::string dtype_;
  std::map<std::string, std::string> companions_;
};

/// The tensors that are copied unchanged, as a map from output name to source name. `trained` holds source names.
std::map<std::string, std::string> untrained_tensors(const Weights& weights, const Settings& model,
                                                     const std::set<std::string>& trained);

}  // namespace lm
