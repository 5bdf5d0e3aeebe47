// Writes the files of a fine-tuned model other than its weights.
#include "output.hpp"

#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>

#include "typeshard/io/json.hpp"

namespace lm {
namespace {

namespace fs = std::filesystem;
using typeshard::Error;

void replace_file(const fs::path& path, const std::string& bytes) {
  typeshard::detail::ReplacementFile file(path.string());
  typeshard::detail::OutputFile(file.temporary_path(), 0, path.string()).write(0, bytes.data(), std::ssize(bytes));
  file.commit();
}

}  // namespace

fs::path find_checkpoint(const fs::path& folder) {
  std::error_code ignored;
  return fs::is_directory(checkpoint_in(folder), ignored) ? checkpoint_in(folder) : folder;
}

void prepare_output(const fs::path& output, const fs::path& model, bool is_resumed_from) {
  std::error_code problem;
  if (!is_resumed_from && fs::equivalent(output, model, problem)) {
    throw Error("typeshard: --output is the folder of --model, whose weights would be lost; name another");
  }
  fs::create_directories(output, problem);
  if (!problem && ::access(output.c_str(), W_OK | X_OK) != 0) problem.assign(errno, std::generic_category());
  if (problem)
    throw Error("typeshard: the output folder '" + output.string() + "' cannot be written: " + problem.message());
}

fs::path unused_output() {
  std::error_code ignored;
  fs::path name = "finetuned";
  for (int n = 2; fs::exists(fs::symlink_status(name, ignored)); ++n) name = "finetuned-" + std::to_string(n);
  return name;
}

void write_settings(const fs::path& output, const fs::path& model, const std::string& dtype) {
  // transformers 4 and 5 have different keys for it.
  typeshard::detail::Json config = typeshard::detail::read_json(model / "config.json");
  if (config.contains("dtype")) config["dtype"] = dtype;
  if (config.contains("torch_dtype") || !config.contains("dtype")) config["torch_dtype"] = dtype;
  replace_file(output / "config.json", config.dump(2) + '\n');

  for (const char* name :
       {"generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
        "added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model", "chat_template.jinja"}) {
    std::error_code problem;
    if (!fs::exists(model / name, problem)) {
      // One that an earlier run left would describe another model.
      fs::remove(output / name, problem);
      continue;
    }
    const std::ifstream source(model / name, std::ios::binary);
    if (!source) throw Error("typeshard: " + (model / name).string() + ": cannot be read");
    std::ostringstream bytes;
    bytes << source.rdbuf();
    replace_file(output / name, bytes.str());
  }
}

}  // namespace lm
