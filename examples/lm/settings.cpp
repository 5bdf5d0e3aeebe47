// Reads each family's settings with the defaults that transformers gives them.
#include "settings.hpp"

#include <algorithm>
#include <cmath>
#include <system_error>
#include <utility>
#include <vector>

#include "../support/choice.hpp"
#include "../support/is_gguf.hpp"
#include "config_values.hpp"
#include "decoding.hpp"
#include "gguf.hpp"
#include "weights.hpp"

namespace lm {
namespace {

using namespace config_values;
using example::choice;
using example::choice_index;
using typeshard::JsonConfig;
using typeshard::RopeScaling;

void require_multiple(Index whole, const std::string& name, Index part, const JsonConfig& origin) {
  if (whole % part == 0) return;
  origin.refuse(std::to_string(part) + " does not divide " + name + ", which is " + std::to_string(whole));
}

void refuse_unsupported(const JsonConfig& config) {
  const std::pair<const char*, const char*> features[] = {
      {"configuration_files", "configs for single versions of transformers are"},
      {"pruned_heads", "pruned heads are"},
      {"per_layer_config", "settings for single layers are"},
      {"attention_chunk_size", "chunked attention is"}};
  for (const auto& [key, what] : features) {
    if (!config[key].is_empty()) config[key].refuse(std::string(what) + " not supported");
  }
  for (const char* key : {"add_cross_attention", "is_encoder_decoder"}) {
    if (config.get(key, false)) config[key].refuse("cross-attention is not supported");
  }
  if (!config.get("is_causal", true)) config["is_causal"].refuse("only causal attention is supported");
}

// transformers builds its own class for a model_type, and runs a folder's code only if it is told to trust that. A
// folder that names another kind of class was not made for what we compute.
void refuse_other_classes(const JsonConfig& config, Family family) {
  const char* const stems[] = {"GPT2", "Llama", "Qwen2", "Qwen3", "DeepseekV3"};
  const std::string stem = stems[static_cast<int>(family)];
  const std::string own = stem + (family == Family::gpt2 ? "LMHeadModel" : "ForCausalLM");
  const JsonConfig code = config["auto_map"]["AutoModelForCausalLM"];
  if (code.is_set() && !code.as<std::string>().ends_with("." + own)) {
    code.refuse("a model's own code is not supported; remove the setting to run it as " + own);
  }
  if (config["architectures"].is_empty()) return;
  config["architectures"].for_each_item([&](const JsonConfig& item) {
    const auto name = item.as<std::string>();
    for (const char* end : {"ForCausalLM", "LMHeadModel", "WithValueHead", "DoubleHeadsModel"}) {
      if (name.ends_with(end)) return;
    }
    if (name != stem + "Model") item.refuse("only causal language models are supported, such as " + own);
  });
}

void refuse_sliding_windows(const JsonConfig& config, const Settings& model) {
  const JsonConfig window = config["sliding_window"];
  if (config["layer_types"].is_set()) {
    config["layer_types"].for_each_item([](const JsonConfig& type) { choice(type, {"full_attention"}); });
  } else if (model.family == Family::qwen2 || model.family == Family::qwen3) {
    if (config.get("use_sliding_window", false) && (window.is_absent() || window.is_set()) &&
        config.get<Index>("max_window_layers", 28) < model.layers) {
      config["use_sliding_window"].refuse("sliding windows are not supported");
    }
  } else if (window.as(model.max_positions) < model.max_positions) {
    window.refuse("sliding windows are not supported");
  }
}

void read_gpt2(const JsonConfig& config, Settings& model) {
  const JsonConfig heads = either(config["num_attention_heads"], config["n_head"]);
  model.vocabulary = size(config["vocab_size"], 50257, 1, max_count);
  model.hidden = size(either(config["hidden_size"], config["n_embd"]), 768);
  model.ffn = size(config["n_inner"], 4 * model.hidden);
  model.layers = size(either(config["num_hidden_layers"], config["n_layer"]), 12, 1, max_layers);
  model.heads = model.kv_heads = size(heads, 12);
  require_multiple(model.hidden, "n_embd", model.heads, heads);
  model.head_dim = model.value_dim = model.hidden / model.heads;
  model.max_positions = size(either(config["max_position_embeddings"], config["n_positions"]), 1024, 1, max_count);
  model.qkv_bias = model.output_bias = model.mlp_bias = true;
  model.tied = on_if_absent(config["tie_word_embeddings"]);
  model.norm_eps = fraction(config["layer_norm_epsilon"], 1e-5);
  const JsonConfig activation = config["activation_function"];
  const bool exact =
      activation.is_set() && choice_index(activation, {"gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_accurate",
                                                       "gelu_pytorch_tanh", "gelu_python_tanh"}) < 2;
  model.activation = exact ? Activation::gelu_erf : Activation::gelu_tanh;
  if (on_if_absent(config["scale_attn_weights"]))
    model.attention_scale = 1 / std::sqrt(static_cast<double>(model.head_dim));
  model.scale_by_inverse_layer = config.get("scale_attn_by_inverse_layer_idx", false);
  model.dropout = {fraction(config["embd_pdrop"], 0.1), fraction(config["attn_pdrop"], 0.1),
                   fraction(config["resid_pdrop"], 0.1)};
}

// YaRN's correction to the size of queries and keys.
double magnitude(double factor, double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; }

void read_yarn(const JsonConfig& given, Settings& model) {
  RopeSettings& rope = model.rope;
  const double stretch = static_cast<double>(model.max_positions) / static_cast<double>(rope.original_context);
  rope.factor = given["factor"].is_absent() ? positive(given["factor"]) : positive(given["factor"], stretch);
  rope.beta_fast = positive_unless_zero(given["beta_fast"], 32);
  rope.beta_slow = positive_unless_zero(given["beta_slow"], 1);
  rope.truncate = on_if_absent(given["truncate"]);
  const double mscale = positive_unless_zero(given["mscale"], 0);
  const double mscale_all_dim = positive_unless_zero(given["mscale_all_dim"], 0);
  const double usual = mscale > 0 && mscale_all_dim > 0
                           ? magnitude(rope.factor, mscale) / magnitude(rope.factor, mscale_all_dim)
                           : magnitude(rope.factor, 1);
  rope.attention_factor = positive(given["attention_factor"], usual);
}

// transformers 4 has `rope_theta` and `rope_scaling`; 5 has both in `rope_parameters`.
void read_rope(const JsonConfig& config, Settings& model) {
  const JsonConfig given = config[config["rope_scaling"].is_empty() ? "rope_parameters" : "rope_scaling"];
  const JsonConfig partial = either(given["partial_rotary_factor"], config["partial_rotary_factor"]);
  if (partial.as(1.0) != 1) partial.refuse("rotating only part of a head is not supported");
  if (given.is_set()) {
    given.for_each_key([](const std::string& key, const JsonConfig& value) {
      if (value.is_object() || key == "mrope_section") value.refuse("only one RoPE for the whole model is supported");
    });
  }
  RopeSettings& rope = model.rope;
  const JsonConfig type = either(given["rope_type"], given["type"]);
  const RopeScaling kinds[] = {RopeScaling::none, RopeScaling::linear, RopeScaling::llama3, RopeScaling::yarn};
  rope.scaling = kinds[type.is_set() ? choice_index(type, {"default", "linear", "llama3", "yarn"}) : 0];
  const JsonConfig theta = either(given["rope_theta"], config["rope_theta"]);
  rope.theta = positive(theta, 10000);
  if (rope.theta <= 1) theta.refuse("expected a number above 1");
  if (rope.scaling == RopeScaling::none) return;

  const char* original = "original_max_position_embeddings";
  rope.original_context = size(either(config[original], given[original]), model.max_positions, 1, max_count);
  if (rope.scaling == RopeScaling::yarn) {
    read_yarn(given, model);
  } else {
    rope.factor = positive(given["factor"]);
  }
  if (rope.scaling == RopeScaling::llama3) {
    rope.low_freq_factor = positive(given["low_freq_factor"]);
    rope.high_freq_factor = positive(given["high_freq_factor"]);
    if (rope.high_freq_factor < rope.low_freq_factor) given["high_freq_factor"].refuse("it is below low_freq_factor");
  } else {
    // These two stretch the context, and the file often still gives the length before that.
    const double stretched = std::min(rope.factor * static_cast<double>(rope.original_context), double{max_count});
    model.max_positions = std::max(model.max_positions, static_cast<Index>(stretched));
  }
  if (model.family == Family::deepseek_v3) {
    model.attention_scale *= std::pow(magnitude(rope.factor, positive_unless_zero(given["mscale_all_dim"], 0)), 2);
  }
  if (!std::isfinite(model.attention_scale * rope.attention_factor)) given.refuse("its scales overflow");
}

void read_latent_attention(const JsonConfig& config, Settings& model) {
  if (model.kv_heads != model.heads) config["num_key_value_heads"].refuse("latent attention needs one for each head");
  const JsonConfig query_rank = config["q_lora_rank"];
  model.latent.query_rank = query_rank.is_absent() || query_rank.is_set() ? size(query_rank, 1536) : 0;
  model.latent.kv_rank = size(config["kv_lora_rank"], 512);
  model.latent.plain_dims = size(config["qk_nope_head_dim"], 128, 0);
  model.rope.dims = size(config["qk_rope_head_dim"], 64);
  if (on_if_absent(config["rope_interleave"])) model.rope.pairs = typeshard::RopePairs::adjacent;
  model.head_dim = model.latent.plain_dims + model.rope.dims;
  model.value_dim = size(config["v_head_dim"], 128);
}

void read_experts(const JsonConfig& config, Settings& model) {
  ExpertSettings& experts = model.experts;
  if (config["scoring_func"].is_set()) choice(config["scoring_func"], {"sigmoid"});
  if (config["topk_method"].is_set()) choice(config["topk_method"], {"noaux_tc"});
  if (config.get<Index>("moe_layer_freq", 1) != 1) config["moe_layer_freq"].refuse("only 1 is supported");
  experts.dense_layers = std::min(size(config["first_k_dense_replace"], 3, 0), model.layers);
  if (experts.dense_layers == model.layers) return;
  experts.routed = size(either(config["num_local_experts"], config["n_routed_experts"]), 256, 2);
  // A group is scored by its two best experts.
  experts.groups = size(config["n_group"], 8, 1, experts.routed / 2);
  require_multiple(experts.routed, "n_routed_experts", experts.groups, config["n_group"]);
  experts.groups_per_token = size(config["topk_group"], 4, 1, experts.groups);
  const Index candidates = experts.routed / experts.groups * experts.groups_per_token;
  experts.per_token = size(config["num_experts_per_tok"], 8, 1, candidates);
  experts.ffn = size(config["moe_intermediate_size"], 2048);
  experts.shared_ffn = experts.ffn * size(config["n_shared_experts"], 1, 0, max_size / experts.ffn);
  experts.normalize = on_if_absent(config["norm_topk_prob"]);
  experts.scale = positive(config["routed_scaling_factor"], 2.5);
}

// Llama, and the families that derive from it.
void read_llama(const JsonConfig& config, Settings& model) {
  struct Defaults {
    Index vocabulary, hidden, ffn, layers, heads, positions;
  };
  const bool llama = model.family == Family::llama;
  const bool deepseek = model.family == Family::deepseek_v3;
  Defaults defaults{151936, 4096, 22016, 32, 32, 32768};
  if (llama) defaults = {32000, 4096, 11008, 32, 32, 2048};
  if (deepseek) defaults = {129280, 7168, 18432, 61, 128, 4096};
  model.vocabulary = size(config["vocab_size"], defaults.vocabulary, 1, max_count);
  model.hidden = size(config["hidden_size"], defaults.hidden);
  model.ffn = size(config["intermediate_size"], defaults.ffn);
  model.layers = size(config["num_hidden_layers"], defaults.layers, 1, max_layers);
  model.heads = size(config["num_attention_heads"], defaults.heads);
  model.max_positions = size(config["max_position_embeddings"], defaults.positions, 1, max_count);
  const JsonConfig kv_heads = config["num_key_value_heads"];
  model.kv_heads = size(kv_heads, kv_heads.is_absent() && !llama ? defaults.heads : model.heads);
  require_multiple(model.heads, "num_attention_heads", model.kv_heads, kv_heads);

  if (deepseek) {
    read_latent_attention(config, model);
    read_experts(config, model);
  } else {
    model.head_dim = size(config["head_dim"], model.family == Family::qwen3 ? 128 : model.hidden / model.heads);
    model.value_dim = model.rope.dims = model.head_dim;
  }
  if (model.rope.dims % 2 != 0) {
    config[deepseek ? "qk_rope_head_dim" : "head_dim"].refuse("RoPE rotates pairs, but a head has " +
                                                              std::to_string(model.rope.dims) + " values");
  }
  model.output_bias = model.family != Family::qwen2 && config.get("attention_bias", false);
  model.qkv_bias = model.family == Family::qwen2 || model.output_bias;
  model.mlp_bias = llama && config.get("mlp_bias", false);
  model.head_norms = model.family == Family::qwen3;
  model.tied = config.get("tie_word_embeddings", false);
  model.norm_eps = fraction(config["rms_norm_eps"], 1e-6);
  if (config["hidden_act"].is_set()) choice(config["hidden_act"], {"silu", "swish"});
  model.attention_scale = 1 / std::sqrt(static_cast<double>(model.head_dim));
  model.dropout.attention = fraction(config["attention_dropout"], 0);
  if (const JsonConfig padding = config["pad_token_id"]; padding.is_set()) {
    // PyTorch counts a negative one from the end.
    model.padding_token =
        (size(padding, 0, -model.vocabulary, model.vocabulary - 1) + model.vocabulary) % model.vocabulary;
  }
  read_rope(config, model);
}

void require_block_fp8(const JsonConfig& given) {
  choice(given["quant_method"], {"fp8"});
  if (given["fmt"].is_set()) choice(given["fmt"], {"e4m3"});
  if (given["activation_scheme"].is_set()) choice(given["activation_scheme"], {"dynamic"});
  const JsonConfig block = given["weight_block_size"];
  std::vector<Index> extents;
  if (block.is_list()) block.for_each_item([&](const JsonConfig& extent) { extents.push_back(extent.as<Index>()); });
  if (extents != std::vector<Index>{128, 128}) block.refuse("only [128, 128] is supported");
}

}  // namespace

Settings read_settings(const std::filesystem::path& folder, Needs needs) {
  if (example::is_gguf(folder)) return read_gguf_settings(folder);
  const JsonConfig config(folder / "config.json");
  Settings model;
  model.family =
      static_cast<Family>(choice_index(config["model_type"], {"gpt2", "llama", "qwen2", "qwen3", "deepseek_v3"}));
  refuse_unsupported(config);
  refuse_other_classes(config, model.family);
  if (model.family == Family::gpt2) {
    read_gpt2(config, model);
  } else {
    read_llama(config, model);
  }
  refuse_sliding_windows(config, model);
  model.decoding = read_decoding(folder, config, model.family);

  for (const char* key : {"quantization_config", "compression_config"}) {
    if (config[key].is_empty()) continue;
    model.quantized = true;
    if (!needs.weights) continue;
    if (!needs.quantized) config[key].refuse("only generate reads quantised weights");
    require_block_fp8(config[key]);
  }
  if (std::error_code ignored; needs.weights && model.tied && std::filesystem::exists(weights_file(folder), ignored)) {
    model.tied = !has_own_head(typeshard::Safetensors(weights_file(folder)), model);
  }
  return model;
}

Settings using_experts(Settings model, const ExpertUse& use, Index ranks) {
  if (model.experts.routed == 0 && (use.ranks > 1 || use.balance_loss > 0 || use.bias_rate > 0)) {
    const std::string flag = use.ranks > 1 ? "--ep" : (use.bias_rate > 0 ? "--bias-rate" : "--balance-loss");
    throw typeshard::Error("typeshard: " + flag + " is for a model with routed experts, and this one has none");
  }
  if (ranks % use.ranks != 0) {
    throw typeshard::Error("typeshard: --ep is " + std::to_string(use.ranks) + ", which does not divide the " +
                           std::to_string(ranks) + " ranks that share a layer");
  }
  model.expert_use = use;
  return model;
}

}  // namespace lm
