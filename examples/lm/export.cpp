// Builds the config of a fine-tuned model, and lists the tensors that are copied from the source model.
#include "export.hpp"

#include <algorithm>
#include <system_error>
#include <vector>

#include "typeshard/io/json.hpp"

namespace lm {

std::string read_whole_file(const std::filesystem::path& file) {
  const typeshard::detail::InputFile input(file.string());
  return input.read_text(0, input.size());
}

ModelExport::ModelExport(const std::filesystem::path& source, const Settings& model, const Weights& weights, bool bf16,
                         bool keeps_dtypes) {
  using typeshard::detail::Json;
  const Json config = typeshard::detail::read_json(source / "config.json");
  source_config_ = config.dump();

  // Rounding fp32 weights to the source's 16 bits would undo most small updates.
  const std::string stored = weights.files.element(weights.names.embedding);
  if (!keeps_dtypes && !(bf16 && stored == "BF16")) dtype_ = bf16 ? "BF16" : "F32";
  const std::map<std::string, std::string> torch_names = {
      {"F64", "float64"}, {"F32", "float32"}, {"BF16", "bfloat16"}, {"F16", "float16"}};
  const auto torch_name = torch_names.find(dtype(stored));
  if (torch_name == torch_names.end()) {
    throw typeshard::Error("typeshard: '" + weights.names.embedding + "' is stored as " + stored +
                           ", which is no floating type that can be trained");
  }
  Json changes = Json::object();
  // transformers 4 and 5 have different keys for the dtype.
  if (config.contains("dtype")) changes["dtype"] = torch_name->second;
  if (config.contains("torch_dtype") || !config.contains("dtype")) changes["torch_dtype"] = torch_name->second;
  if (!model.tied || config.contains("tie_word_embeddings")) changes["tie_word_embeddings"] = model.tied;
  if (model.family == Family::deepseek_v3) {
    // The multi-token prediction modules are stored as extra layers, which many copies of the model lack.
    const std::vector<std::string> names = weights.files.names();
    Index end = model.layers;
    const auto is_in_next = [&](const std::string& name) { return name.starts_with(weights.names.layer(end)); };
    while (std::ranges::any_of(names, is_in_next)) ++end;
    changes["num_nextn_predict_layers"] = end - model.layers;
  }
  changes_ = changes.dump();

  for (const std::string_view name : companion_files) {
    std::error_code ignored;
    if (std::filesystem::exists(source / name, ignored)) companions_.emplace(name, read_whole_file(source / name));
  }
}

std::string ModelExport::config(const std::filesystem::path& earlier) const {
  using typeshard::detail::Json;
  Json config;
  try {
    if (!earlier.empty()) config = typeshard::detail::read_json(earlier);
  } catch (const typeshard::Error&) {  // NOLINT(bugprone-empty-catch): a damaged file must not stop a save
  }
  if (!config.is_object()) config = Json::parse(source_config_);
  config.update(Json::parse(changes_));
  // This key would send readers to a weights file of another name.
  config.erase("transformers_weights");
  return config.dump(2) + '\n';
}

std::map<std::string, std::string> untrained_tensors(const Weights& weights, const Settings& model,
                                                     const std::set<std::string>& trained) {
  const Names output(model);
  std::map<std::string, std::string> sources;
  for (const std::string& name : weights.files.names()) {
    // A tied embedding's second copy would keep its old values, and readers would take it for an untied head.
    if (trained.contains(name) || (model.tied && (name == "lm_head.weight" || name == output.embedding))) continue;
    const bool lacks_prefix = weights.names.body.empty() && name.starts_with(weights.names.layers);
    sources[lacks_prefix ? output.body + name : name] = name;
  }
  return sources;
}

}  // namespace lm
