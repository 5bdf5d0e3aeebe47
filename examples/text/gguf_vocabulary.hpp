// What the `tokenizer.ggml.` keys of a GGUF file say, with the steps that the name in `pre` stands for.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "bpe.hpp"
#include "typeshard/io/gguf.hpp"
#include "words.hpp"

namespace text::detail {

// The steps of the tokenizer.json of the models that have one of these names.
struct GgufPipeline {
  std::vector<std::string_view> names;
  // Each cuts the pieces that the one before it leaves.
  std::vector<std::string> patterns;
  bool ignore_merges = false;
  // If the file does not say.
  bool add_bos = false;
  bool nfc = false;
};

inline std::vector<GgufPipeline> gguf_pipelines() {
  const auto llama3 = [](const std::string& digits) {
    return R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|)" + digits +
           R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  };
  const char* tekken = R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
                       R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
                       R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  return {{{"default"}, {R"([\p{P}$+<=>^~|]+)", gpt2_pattern, R"(\p{N}+)", "[0-9][0-9][0-9]"}},
          {{"gpt-2"}, {gpt2_pattern}},
          {{"smollm", "starcoder", "refact"}, {R"(\p{N})", gpt2_pattern}},
          {.names = {"llama-bpe", "llama3", "llama-v3"},
           .patterns = {llama3(R"(\p{N}{1,3})")},
           .ignore_merges = true,
           .add_bos = true},
          {{"dbrx", "smaug-bpe"}, {llama3(R"(\p{N}{1,3})")}},
          {.names = {"qwen2", "deepseek-r1-qwen"}, .patterns = {llama3(R"(\p{N})")}, .nfc = true},
          {.names = {"tekken"}, .patterns = {tekken}, .ignore_merges = true, .add_bos = true}};
}

// Names a key in errors, as a JsonConfig does.
struct GgufKey {
  const typeshard::Gguf& file;
  const char* key;

  [[noreturn]] void refuse(const std::string& reason) const { file.refuse(key, "is not usable: " + reason); }
};

struct GgufVocabulary {
  // The values of `token_type`.
  enum Type { normal = 1, unknown, control, user_defined, unused };

  GgufPipeline pipeline;
  std::vector<std::string> tokens;
  std::vector<Index> types;
  // The special tokens around a text.
  std::vector<Index> before, after;

  explicit GgufVocabulary(const typeshard::Gguf& file) : pipeline(pipeline_of(file)) {
    tokens = file.get<std::vector<std::string>>("tokenizer.ggml.tokens");
    if (std::ssize(tokens) > max_ids) {
      file.refuse("tokenizer.ggml.tokens", "has more than " + std::to_string(max_ids) + " tokens, the limit");
    }
    types = file.get("tokenizer.ggml.token_type", std::vector<Index>(tokens.size(), normal));
    if (types.size() != tokens.size()) file.refuse("tokenizer.ggml.token_type", "must have one type for each token");
    if (file.get("tokenizer.ggml.add_bos_token", pipeline.add_bos)) before = {id(file, "tokenizer.ggml.bos_token_id")};
    if (file.get("tokenizer.ggml.add_eos_token", false)) after = {id(file, "tokenizer.ggml.eos_token_id")};
  }

 private:
  static GgufPipeline pipeline_of(const typeshard::Gguf& file) {
    using typeshard::detail::in_quotes;
    const std::string advice = ", so give the prompt with --token-ids";
    const auto model = file.get<std::string>("tokenizer.ggml.model", "none");
    if (model != "gpt2") {
      const std::string found = file.has("tokenizer.ggml.model") ? in_quotes(model) : "missing";
      file.refuse("tokenizer.ggml.model", "is " + found + (model == "llama" ? ", which is SentencePiece" : "") +
                                              "; only gpt2, the byte-level BPE, is supported" + advice);
    }
    const auto pre = file.get<std::string>("tokenizer.ggml.pre", "default");
    std::string known;
    for (const GgufPipeline& candidate : gguf_pipelines()) {
      for (const std::string_view name : candidate.names) {
        if (name == pre) return candidate;
        known.append(known.empty() ? "" : ", ").append(name);
      }
    }
    file.refuse("tokenizer.ggml.pre", "is " + in_quotes(pre) + "; only " + known + " are supported" + advice);
  }

  Index id(const typeshard::Gguf& file, const char* key) const {
    const auto value = file.get<Index>(key);
    if (value >= 0 && value < std::ssize(tokens)) return value;
    file.refuse(key, "is " + std::to_string(value) + ", but there are " + std::to_string(tokens.size()) + " tokens");
  }
};

}  // namespace text::detail
