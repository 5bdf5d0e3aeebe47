// Reads a model's settings from the metadata of a GGUF file.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "config_values.hpp"
#include "gguf.hpp"
#include "typeshard/io/gguf.hpp"

namespace lm {
namespace {

using typeshard::Gguf;
using typeshard::detail::in_quotes;

// The keys under one prefix. It remembers which were asked for, so that the rest can be refused. A key without a
// fallback must be present.
class GgufKeys {
 public:
  GgufKeys(const Gguf& file, std::string prefix) : file_(file), prefix_(std::move(prefix)) {}

  template <typeshard::detail::GgufScalar T>
  T get(const char* key, const std::optional<T>& fallback) {
    const std::string& name = *asked_.insert(prefix_ + key).first;
    return fallback ? file_.get<T>(name, *fallback) : file_.get<T>(name);
  }

  Index size(const char* key, std::optional<Index> fallback = {}, Index most = config_values::max_size) {
    const Index value = get(key, fallback);
    if (value < 1 || value > most) refuse(key, "expected 1 to " + std::to_string(most));
    return value;
  }

  double number(const char* key, std::optional<double> fallback, double least, double most) {
    const double value = get(key, fallback);
    if (std::isnan(value) || value < least || value > most)
      refuse(key, "expected " + shown(least) + " to " + shown(most));
    return value;
  }

  // Writers give 0 for a factor that is not set.
  double factor(const char* key, double fallback) {
    return get<double>(key, 0) == 0 ? fallback : number(key, {}, 1e-6, 1e6);
  }

  // `neutral` is the value at which the key has no effect.
  void require(const char* key, double neutral, const std::string& feature) {
    if (get<double>(key, neutral) != neutral) refuse(key, feature + " not supported");
  }

  void ignore(const char* key) { asked_.insert(prefix_ + key); }

  void refuse_the_rest() const {
    for (const std::string& key : file_.keys()) {
      if (key.starts_with(prefix_) && !asked_.contains(key)) file_.refuse(key, "is not supported");
    }
  }

  // `key` holds a number, or is missing.
  [[noreturn]] void refuse(const char* key, const std::string& reason) const {
    refuse(key, shown(file_.get<double>(prefix_ + key)), reason);
  }
  [[noreturn]] void refuse(const char* key, const std::string& value, const std::string& reason) const {
    file_.refuse(prefix_ + key, "is " + value + "; " + reason);
  }

 private:
  static std::string shown(double value) {
    char text[32];
    std::snprintf(text, sizeof text, "%.10g", value);
    return text;
  }

  const Gguf& file_;
  std::string prefix_;
  std::set<std::string> asked_;
};

void read_gguf_sizes(const Gguf& file, GgufKeys& keys, Settings& model) {
  const std::vector<Index> embedding = file.shape("token_embd.weight");
  model.vocabulary = keys.size("vocab_size", embedding.empty() ? 0 : embedding[0], config_values::max_count);
  model.hidden = keys.size("embedding_length");
  model.ffn = keys.size("feed_forward_length");
  model.layers = keys.size("block_count", {}, config_values::max_layers);
  model.max_positions = keys.size("context_length", {}, config_values::max_count);
  model.heads = keys.size("attention.head_count");
  model.kv_heads = keys.size("attention.head_count_kv", model.heads);
  if (model.heads % model.kv_heads != 0) {
    keys.refuse("attention.head_count_kv", "expected a divisor of the " + std::to_string(model.heads) + " heads");
  }
  model.head_dim = model.value_dim = keys.size("attention.key_length", model.hidden / model.heads);
  if (model.head_dim % 2 != 0)
    keys.refuse("attention.key_length", std::to_string(model.head_dim), "RoPE rotates pairs");
  keys.require("attention.value_length", double(model.head_dim), "values of another length than the keys' are");
}

void read_gguf_rope(GgufKeys& keys, Settings& model) {
  RopeSettings& rope = model.rope;
  rope.dims = model.head_dim;
  keys.require("rope.dimension_count", double(rope.dims), "rotating only part of a head is");
  // The converter reorders the rows of Llama's Q and K so that each pair is adjacent.
  if (model.family == Family::llama) rope.pairs = typeshard::RopePairs::adjacent;
  rope.theta = keys.number("rope.freq_base", 10000, 1.001, 1e30);
  // It multiplies both the queries and the keys.
  model.attention_scale *= std::pow(keys.factor("rope.scaling.attn_factor", 1), 2);

  const auto type = keys.get<std::string>("rope.scaling.type", "linear");
  if (type != "none" && type != "linear" && type != "yarn") {
    keys.refuse("rope.scaling.type", in_quotes(type), "only none, linear, yarn are supported");
  }
  const double factor = keys.factor("rope.scaling.factor", keys.factor("rope.scale_linear", 1));
  rope.original_context =
      keys.size("rope.scaling.original_context_length", model.max_positions, config_values::max_count);
  rope.beta_fast = keys.factor("rope.scaling.yarn_beta_fast", 32);
  rope.beta_slow = keys.factor("rope.scaling.yarn_beta_slow", 1);
  rope.truncate = keys.get<bool>("rope.scaling.yarn_truncate", true);
  rope.attention_factor = keys.factor("rope.scaling.yarn_attn_factor", 0);
  keys.require("rope.scaling.yarn_ext_factor", 1, "an extrapolation factor is");
  keys.ignore("rope.scaling.finetuned");
  if (type == "none" || (type == "linear" && factor == 1)) return;
  rope.scaling = type == "yarn" ? typeshard::RopeScaling::yarn : typeshard::RopeScaling::linear;
  rope.factor = factor;
  const double stretched = std::min(factor * double(rope.original_context), double{config_values::max_count});
  model.max_positions = std::max(model.max_positions, static_cast<Index>(stretched));
}

// Llama 3's scaling.
void read_gguf_divisors(const Gguf& file, RopeSettings& rope) {
  if (!file.contains("rope_freqs.weight")) return;
  const typeshard::detail::StoredTensor& stored = files_of(file).entry("rope_freqs.weight");
  const std::vector<Index> shape{rope.dims / 2};
  if (stored.shape != shape) throw_shape_error(stored, shape);
  rope.stored_divisors = std::make_shared<std::vector<float>>(file.rows<float>(stored.name, 0, shape[0]));
  rope.divisors = *rope.stored_divisors;
  if (std::ranges::all_of(rope.divisors, typeshard::detail::is_positive)) return;
  typeshard::detail::throw_tensor_error(stored.file, stored.name, "must hold finite numbers above 0");
}

// Many files name only one of a chat model's end tokens, so the usual ones are also known by their text.
std::vector<Index> read_gguf_end_tokens(const Gguf& file) {
  std::vector<Index> ids;
  for (const char* key :
       {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"}) {
    if (file.has(key)) ids.push_back(file.get<Index>(key));
  }
  const std::set<std::string> usual{"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"};
  for (Index id = 0; const std::string& token : file.get<std::vector<std::string>>("tokenizer.ggml.tokens", {})) {
    if (token.starts_with("<|") && usual.contains(token)) ids.push_back(id);
    ++id;
  }
  return ids;
}

DecodingSettings read_gguf_decoding(const Gguf& file) {
  DecodingSettings decoding;
  decoding.end_tokens = read_gguf_end_tokens(file);
  GgufKeys keys(file, "general.sampling.");
  try {
    const auto window = keys.get<Index>("penalty_last_n", -1);
    const double penalty = keys.factor("penalty_repeat", 1);
    if (window > 0 && penalty != 1) keys.refuse("penalty_last_n", "only a penalty on all earlier tokens is supported");
    if (window != 0) decoding.repetition_penalty = penalty;
  } catch (const typeshard::Error& error) {
    decoding.refusal = error.what();
  }
  try {
    decoding.temperature = keys.number("temp", 1, 0, 1e6);
    decoding.top_k = std::clamp<Index>(keys.get<Index>("top_k", 0), 0, config_values::max_count);
    decoding.top_p = keys.number("top_p", 1, 0, 1);
    for (const char* key : {"min_p", "xtc_probability", "mirostat"}) keys.require(key, 0, "this way of sampling is");
    for (const char* key : {"xtc_threshold", "mirostat_tau", "mirostat_eta"}) keys.ignore(key);
    keys.refuse_the_rest();
  } catch (const typeshard::Error& error) {
    decoding.sampling_refusal = error.what();
  }
  return decoding;
}

}  // namespace

Settings read_gguf_settings(const std::filesystem::path& path) {
  const Gguf file(path);
  if (const auto type = file.get<std::string>("general.type", "model"); type != "model") {
    file.refuse("general.type", "is " + in_quotes(type) + "; only a model is supported");
  }
  const auto name = file.get<std::string>("general.architecture");
  if (name != "llama" && name != "qwen2" && name != "qwen3") {
    file.refuse("general.architecture", "is " + in_quotes(name) + "; only llama, qwen2, qwen3 are supported");
  }
  Settings model;
  model.family = name == "llama" ? Family::llama : (name == "qwen2" ? Family::qwen2 : Family::qwen3);
  model.quantized = true;
  model.tied = !file.contains("output.weight");
  model.qkv_bias = file.contains("blk.0.attn_q.bias");
  model.output_bias = file.contains("blk.0.attn_output.bias");
  model.mlp_bias = file.contains("blk.0.ffn_up.bias");
  model.head_norms = model.family == Family::qwen3;

  GgufKeys keys(file, name + ".");
  for (const char* key : {"expert_count", "expert_used_count"}) keys.require(key, 0, "experts in a GGUF file are");
  keys.require("pooling_type", 0, "embedding models are");
  if (!keys.get<bool>("attention.causal", true)) {
    keys.refuse("attention.causal", "false", "only causal attention is supported");
  }
  read_gguf_sizes(file, keys, model);
  model.norm_eps = keys.number("attention.layer_norm_rms_epsilon", {}, 0, 1);
  model.attention_scale = keys.factor("attention.scale", 1 / std::sqrt(double(model.head_dim)));
  read_gguf_rope(keys, model);
  read_gguf_divisors(file, model.rope);
  if (const auto window = keys.get<Index>("attention.sliding_window", 0); window != 0 && window < model.max_positions) {
    keys.refuse("attention.sliding_window", "sliding windows are not supported");
  }
  // These models have no LayerNorm, and only one layout was ever written.
  for (const char* key : {"attention.layer_norm_epsilon", "tensor_data_layout"}) keys.ignore(key);
  keys.refuse_the_rest();
  model.decoding = read_gguf_decoding(file);
  return model;
}

}  // namespace lm
