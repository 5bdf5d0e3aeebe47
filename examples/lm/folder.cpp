// Looks a model up as huggingface_hub lays out its cache.
#include "folder.hpp"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <string_view>
#include <system_error>
#include <utility>

#include "../support/is_gguf.hpp"
#include "typeshard/io/config.hpp"

namespace lm {
namespace {

namespace fs = std::filesystem;
using typeshard::Error;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

fs::path cache_folder() {
  const std::pair<const char*, const char*> places[] = {
      {"HF_HUB_CACHE", ""}, {"HUGGINGFACE_HUB_CACHE", ""}, {"HF_HOME", "/hub"}, {"XDG_CACHE_HOME", "/huggingface/hub"}};
  for (const auto& [name, below] : places) {
    std::string folder = variable(name);
    if (folder == "~" || folder.starts_with("~/")) folder.replace(0, 1, variable("HOME"));
    if (!folder.empty()) return folder + below;
  }
  return variable("HOME") + "/.cache/huggingface/hub";
}

bool is_name_part(std::string_view part) {
  const auto is_word = [](char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; };
  return !part.empty() && part.size() <= 96 && is_word(part.front()) && is_word(part.back()) &&
         part.find("--") == std::string_view::npos && part.find("..") == std::string_view::npos &&
         std::ranges::all_of(part, [&](char c) { return is_word(c) || c == '-' || c == '.'; });
}

// Such a name has nothing that a shell would interpret, and cannot lead out of the cache.
bool is_hub_name(std::string_view name) {
  const std::size_t slash = name.find('/');
  return is_name_part(name.substr(0, slash)) && is_name_part(name.substr(slash + 1));
}

// The first needed file that the folder lacks, or nothing. transformers would apply an adapter, so one is refused.
std::string missing_file(const fs::path& folder, Needs needs) {
  std::error_code ignored;
  const auto has = [&](const char* name) { return fs::exists(folder / name, ignored); };
  if (needs.weights && has("adapter_config.json")) {
    throw Error(
        "typeshard: " + (folder / "adapter_config.json").string() +
        ": PEFT adapters are not supported; merge it into its model with merge_and_unload(), or remove this file "
        "if that has been done");
  }
  if (!has("config.json")) return "config.json";
  if (needs.weights) {
    const fs::path weights = weights_file(folder);
    if (!fs::exists(weights, ignored)) return weights.lexically_relative(folder).string();
  }
  return needs.tokenizer && !has("tokenizer.json") ? "tokenizer.json" : "";
}

}  // namespace

fs::path weights_file(const fs::path& folder) {
  const typeshard::JsonConfig given = typeshard::JsonConfig(folder / "config.json")["transformers_weights"];
  if (given.is_set()) {
    const auto name = given.as<std::string>();
    const fs::path relative = fs::path(name).lexically_normal();
    const bool is_safetensors = name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
    if (is_safetensors && relative.is_relative() && *relative.begin() != "..") return folder / relative;
    given.refuse("expected a .safetensors file or a .safetensors.index.json in the model's folder");
  }
  std::error_code ignored;
  const fs::path single = folder / "model.safetensors";
  const fs::path index = folder / "model.safetensors.index.json";
  return !fs::exists(single, ignored) && fs::exists(index, ignored) ? index : single;
}

fs::path find_model(const std::string& model, Needs needs) {
  const std::string shown = "typeshard: the model " + typeshard::detail::in_quotes(model);
  std::error_code ignored;
  if (fs::is_directory(model, ignored)) {
    const std::string file = missing_file(model, needs);
    if (file.empty()) return model;
    const bool pickled = file == "model.safetensors" && fs::exists(fs::path(model) / "pytorch_model.bin", ignored);
    throw Error(shown + " has no " + file + (pickled ? "; pytorch_model.bin is not supported" : ""));
  }
  if (example::is_gguf(model)) {
    if (needs.quantized) return model;
    throw Error(shown + " is a GGUF file, which only generate reads; give a Hugging Face folder");
  }
  if (fs::exists(model, ignored)) throw Error(shown + " is a file; give the folder that holds config.json");
  if (model.ends_with(".gguf")) throw Error(shown + " does not exist");
  if (!is_hub_name(model)) throw Error(shown + " is neither a folder nor a name such as openai-community/gpt2");

  std::string entry = "models--" + model;
  if (const std::size_t slash = entry.find('/'); slash != std::string::npos) entry.replace(slash, 1, "--");
  const fs::path cache = cache_folder();
  std::string revision;
  std::ifstream(cache / entry / "refs" / "main") >> std::setw(96) >> revision;
  std::string problem = " is neither a folder nor in";
  if (is_name_part(revision)) {
    fs::path folder = cache / entry / "snapshots" / revision;
    const std::string file = missing_file(folder, needs);
    if (file.empty()) return folder;
    problem = " has no " + file + " in";
  }
  throw Error(shown + problem + " the Hugging Face cache, " + cache.string() +
              ". Download it with huggingface_hub's command:\n  hf download " + model + " --include '*.json'" +
              (needs.weights ? " --include 'model*.safetensors'" : ""));
}

}  // namespace lm
