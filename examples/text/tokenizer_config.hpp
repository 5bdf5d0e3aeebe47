// What AutoTokenizer adds to a tokenizer.json from the other files of its folder.
#pragma once

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "typeshard/io/config.hpp"

namespace text::detail {

// An added token as the files give it: as a string, or as an object with options.
struct TokenEntry {
  typeshard::JsonConfig source;
  std::string content;
  bool special;
  bool normalized = !special;
  bool single_word = false;
  bool lstrip = false;
  bool rstrip = false;

  TokenEntry(typeshard::JsonConfig origin, std::string text, bool is_special)
      : source(std::move(origin)), content(std::move(text)), special(is_special) {}

  static TokenEntry read(const typeshard::JsonConfig& entry, bool is_special) {
    if (!entry.is_object()) return {entry, entry.as<std::string>(), is_special};
    TokenEntry token(entry["content"], entry.get<std::string>("content"), is_special || entry.get("special", false));
    token.normalized = entry.get("normalized", token.normalized);
    token.single_word = entry.get("single_word", false);
    token.lstrip = entry.get("lstrip", false);
    token.rstrip = entry.get("rstrip", false);
    return token;
  }
};

// Follows `PreTrainedTokenizerBase._from_pretrained` and `TokenizersBackend.__init__` of transformers 5.
class TokenizerConfig {
  using JsonConfig = typeshard::JsonConfig;

 public:
  // By the ids that their file gives them.
  std::map<typeshard::Index, TokenEntry> added;
  // Whether those replace the options of tokens that tokenizer.json has too.
  bool overrides = false;
  // Each is added if it is not an added token already: those with a usual role, the model's own, and the rest.
  std::vector<TokenEntry> named, model_specific, extra;
  std::optional<bool> add_prefix_space;
  bool split_special_tokens = false;
  std::optional<bool> add_bos_token, add_eos_token;

  TokenizerConfig() = default;

  TokenizerConfig(const std::filesystem::path& folder, const JsonConfig& tokenizer)
      : config_(open(folder / "tokenizer_config.json")) {
    if (config_) read_options(*config_, open(folder / "config.json"));
    overrides = config_ && !(*config_)["added_tokens_decoder"].is_absent();
    if (!overrides) map_ = open(folder / "special_tokens_map.json");
    read_special_tokens(tokenizer["padding"]["pad_token"]);
    if (overrides) {
      read_decoder((*config_)["added_tokens_decoder"]);
    } else if (const auto file = open(folder / "added_tokens.json")) {
      file->for_each_key([&](const std::string& content, const JsonConfig& id) {
        added.insert_or_assign(id.as<typeshard::Index>(),
                               TokenEntry(id, content, has(named, content) || has(extra, content)));
      });
    }
  }

 private:
  enum class Class { other, gpt2, qwen2 };

  static std::optional<JsonConfig> open(const std::filesystem::path& file) {
    std::error_code ignored;
    return std::filesystem::exists(file, ignored) ? std::optional(JsonConfig(file)) : std::nullopt;
  }

  static bool has(const std::vector<TokenEntry>& tokens, const std::string& content) {
    return std::ranges::any_of(tokens, [&](const TokenEntry& token) { return token.content == content; });
  }

  void read_options(const JsonConfig& config, const std::optional<JsonConfig>& model) {
    const std::string family = model ? model->get<std::string>("model_type", "") : "";
    const auto name = config.get("tokenizer_class", model ? model->get<std::string>("tokenizer_class", "") : "");
    if (name.starts_with("GPT2Tokenizer") || (name.empty() && family == "gpt2")) class_ = Class::gpt2;
    if (name.starts_with("Qwen2Tokenizer") || (name.empty() && family == "qwen3") || family == "qwen2") {
      class_ = Class::qwen2;
    }
    if (class_ != Class::other) add_prefix_space = config.get("add_prefix_space", false);

    const JsonConfig code = config["auto_map"].is_list() ? config["auto_map"] : config["auto_map"]["AutoTokenizer"];
    if (code.is_set() && class_ == Class::other && !name.starts_with("LlamaTokenizer")) {
      code.refuse("a tokenizer's own code is not supported; remove the setting to use tokenizer.json as it is");
    }
    if (const JsonConfig files = config["fast_tokenizer_files"]; !files.is_empty()) {
      files.refuse("tokenizers for single versions of transformers are not supported");
    }
    const JsonConfig cleans = config["clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"];
    if (cleans.as(false) && config.get("clean_up_tokenization_spaces", false)) cleans.refuse("it is not supported");
    split_special_tokens = config.get("split_special_tokens", false);
    if (config["add_bos_token"].is_set()) add_bos_token = config.get<bool>("add_bos_token");
    if (config["add_eos_token"].is_set()) add_eos_token = config.get<bool>("add_eos_token");
  }

  void read_decoder(const JsonConfig& decoder) {
    if (decoder.is_empty()) return;
    decoder.for_each_key([&](const std::string& key, const JsonConfig& entry) {
      typeshard::Index id = 0;
      const auto [end, problem] = std::from_chars(key.data(), key.data() + key.size(), id);
      if (problem != std::errc() || end != key.data() + key.size()) entry.refuse("its key must be a token id");
      TokenEntry token = TokenEntry::read(entry, false);
      token.special = token.special || has(named, token.content);
      added.insert_or_assign(id, std::move(token));
    });
  }

  void read_special_tokens(const JsonConfig& padding) {
    // special_tokens_map.json overrides tokenizer_config.json.
    std::map<std::string, JsonConfig> roles;
    for (const auto& file : {config_, map_}) {
      if (!file) continue;
      const auto take = [&](const std::string& key, const JsonConfig& value) { roles.insert_or_assign(key, value); };
      file->for_each_key([&](const std::string& key, const JsonConfig& value) {
        if (key.ends_with("_token") && (value.is_string() || value.is_object() || !value.is_set())) take(key, value);
      });
      const JsonConfig others = (*file)["extra_special_tokens"];
      if (others.is_object()) others.for_each_key(take);
      if (others.is_list()) read_extra(others);
      if (const JsonConfig older = (*file)["additional_special_tokens"]; extra.empty() && older.is_set())
        read_extra(older);
    }
    if (class_ == Class::other && padding.is_set()) roles.try_emplace("pad_token", padding);

    for (const std::string role : {"bos", "eos", "unk", "sep", "pad", "cls", "mask"}) {
      const bool has_default = role == "eos" || role == "unk" || role == (class_ == Class::gpt2 ? "bos" : "pad");
      if (const auto given = roles.extract(role + "_token")) {
        if (given.mapped().is_set()) named.push_back(TokenEntry::read(given.mapped(), true));
      } else if (class_ != Class::other && has_default) {
        named.emplace_back((*config_)[role + "_token"], "<|endoftext|>", true);
      }
    }
    for (const auto& role : roles) {
      if (role.second.is_set()) model_specific.push_back(TokenEntry::read(role.second, true));
    }
  }

  void read_extra(const JsonConfig& list) {
    list.for_each_item([&](const JsonConfig& entry) { extra.push_back(TokenEntry::read(entry, true)); });
  }

  std::optional<JsonConfig> config_;
  std::optional<JsonConfig> map_;
  // These two classes have special tokens by default, and take `add_prefix_space`.
  Class class_ = Class::other;
};

}  // namespace text::detail
