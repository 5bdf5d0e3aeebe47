// The libFuzzer targets of our parsers. Bad input may only throw typeshard::Error; what is accepted must make sense.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "../../examples/lm/settings.hpp"
#include "../../examples/lm/weights.hpp"
#include "../../examples/text/tokenizer.hpp"
#include "typeshard/io/gguf.hpp"
#include "typeshard/io/tensor_files.hpp"

namespace {

using typeshard::Index;

void require(bool holds) {
  if (!holds) std::abort();
}

// Into the working directory.
void write(const char* name, std::string_view bytes) {
  std::filesystem::remove(name);
  std::ofstream(name, std::ios::binary) << bytes;
}

// An input is two parts, on either side of its first zero byte.
struct Parts {
  std::string_view first;
  std::string_view second;

  explicit Parts(std::string_view input)
      : first(input.substr(0, input.find('\0'))), second(first == input ? "" : input.substr(first.size() + 1)) {}
};

// A whole file, or a header and its data, so that a mutation of the header need not also mend its length.
void safetensors(std::string_view input) {
  std::string file(input);
  if (input.starts_with('{')) {
    const Parts parts(input);
    const std::uint64_t length = parts.first.size();
    file.assign(reinterpret_cast<const char*>(&length), sizeof length).append(parts.first).append(parts.second);
  }
  write("model.safetensors", file);
  const typeshard::detail::TensorFiles files(".");
  for (const std::string& name : files.names()) {
    const auto& tensor = files.entry(name);
    require(tensor.position >= 8 && tensor.bytes >= 0 && tensor.position + tensor.bytes <= std::ssize(file));
    std::vector<Index> offset;
    std::vector<Index> extent;
    std::size_t count = 1;
    for (const Index size : tensor.shape) {
      offset.push_back(size / 3);
      extent.push_back(size - size / 3);
      count *= static_cast<std::size_t>(extent.back());
    }
    if (tensor.dtype.name.find('F') != std::string_view::npos) {
      files.read(name, tensor.shape, offset, extent, std::vector<float>(count).data());
    } else {
      files.read(name, tensor.shape, offset, extent, std::vector<std::int32_t>(count).data());
    }
  }
}

// tokenizer.json, and a text, which is also tried as its tokenizer_config.json.
void tokenizer(std::string_view input) {
  const Parts parts(input);
  write("tokenizer.json", parts.first);
  const text::Tokenizer tokenizer("tokenizer.json");
  text::Decoder decoder(tokenizer);
  for (const Index id : tokenizer.encode(parts.second)) {
    require(id >= 0);
    decoder.push(id);
  }
  for (const char byte : parts.second) {
    // The library throws for a string that is not UTF-8.
    require(!nlohmann::json(decoder.push(byte)).dump().empty());
  }
  write("text", parts.second);
  require(!text::read_text("text").empty());
  write("config.json", "{}");
  write("tokenizer_config.json", parts.second);
  text::Tokenizer(".").encode(parts.second);
}

// config.json, and generation_config.json.
void settings(std::string_view input) {
  const Parts parts(input);
  write("config.json", parts.first);
  write("generation_config.json", parts.second);
  if (parts.second.empty()) std::filesystem::remove("generation_config.json");
  std::filesystem::remove("model.safetensors");
  const lm::Settings model = lm::read_settings(".");
  require(model.hidden > 0 && model.heads * model.head_dim * model.hidden > 0 && model.heads % model.kv_heads == 0);
  require(model.rope.dims % 2 == 0 && model.padding_token < model.vocabulary && model.max_positions > 0);
  require(std::isfinite(model.attention_scale) && std::isfinite(model.rope.attention_factor));
  require(model.experts.per_token <= model.experts.routed && model.experts.routed % model.experts.groups == 0);
}

// A whole file: its container, and then its tokenizer or its model.
void gguf(std::string_view input) {
  const char* path = "model-00001-of-00002.gguf";
  write(path, input);
  const typeshard::Gguf file(path);
  for (const std::string& name : file.names()) {
    const auto& tensor = files_of(file).entry(name);
    require(tensor.position >= 24 && tensor.bytes >= 0 && tensor.position + tensor.bytes <= std::ssize(input));
    std::vector<char> bytes(static_cast<std::size_t>(tensor.bytes));
    files_of(file).read_bytes(tensor, {1, tensor.bytes, [](Index /*run*/) { return 0; }}, bytes.data());
  }
  if (file.names().empty()) {
    const text::Tokenizer tokenizer(path);
    text::Decoder decoder(tokenizer);
    for (const Index id : tokenizer.encode("aaa ab<s> caf\xc3\xa9 1234")) {
      require(id >= 0 && id < tokenizer.size());
      decoder.push(id);
    }
    return;
  }
  const lm::Settings model = lm::read_settings(path);
  require(model.heads % model.kv_heads == 0 && model.rope.dims % 2 == 0 && model.max_positions > 0);
  require(std::isfinite(model.attention_scale) && typeshard::detail::rope_problem(model.rope) == nullptr);
  require(lm::Weights(path, model).bytes > 0);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  const char* name = std::getenv("TYPESHARD_FUZZ_TARGET");
  const std::string_view target = name != nullptr ? name : "";
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  if (target == "safetensors") {
    safetensors(input);
  } else if (target == "tokenizer") {
    tokenizer(input);
  } else if (target == "gguf") {
    gguf(input);
  } else {
    require(target == "settings");
    settings(input);
  }
  return 0;
} catch (const typeshard::Error&) {
  return 0;
}
