// Checks how a model's folder is found, and how its settings are read or refused.
#include "../../examples/lm/settings.hpp"

#include <doctest/doctest.h>

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "../../examples/lm/folder.hpp"
#include "../io/fixtures.hpp"
#include "fixtures.hpp"

namespace {

using doctest::Approx;
using io_fixtures::check_error;
using io_fixtures::ScratchFolder;
using lm::Index;
using lm::Settings;
using Sizes = std::vector<Index>;

Settings fixture(const char* name) { return lm::read_settings(text_fixtures::folder() / name); }

Settings read(const std::string& family, const std::string& fields = "", const std::string& generation = "") {
  const ScratchFolder folder;
  folder.write("config.json", R"({"model_type": ")" + family + (fields.empty() ? "\"" : "\", ") + fields + "}");
  if (!generation.empty()) folder.write("generation_config.json", generation);
  return lm::read_settings(folder.path());
}

Sizes sizes(const Settings& m) {
  return {m.vocabulary, m.hidden, m.ffn, m.layers, m.heads, m.kv_heads, m.head_dim, m.value_dim, m.max_positions};
}

Sizes sizes(const lm::ExpertSettings& e) {
  return {e.routed, e.per_token, e.groups, e.groups_per_token, e.ffn, e.shared_ffn, e.dense_layers};
}

// Sets an environment variable for a scope.
class Variable {
 public:
  Variable(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    ::setenv(name, value.c_str(), 1);
  }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { old_ ? ::setenv(name_, old_->c_str(), 1) : ::unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

}  // namespace

TEST_CASE("each family has the defaults of transformers") {
  CHECK(sizes(read("gpt2")) == Sizes{50257, 768, 3072, 12, 12, 12, 64, 64, 1024});
  CHECK(sizes(read("llama")) == Sizes{32000, 4096, 11008, 32, 32, 32, 128, 128, 2048});
  CHECK(sizes(read("qwen2")) == Sizes{151936, 4096, 22016, 32, 32, 32, 128, 128, 32768});
  CHECK(sizes(read("qwen3", R"("hidden_size": 64)")) == Sizes{151936, 64, 22016, 32, 32, 32, 128, 128, 32768});
  CHECK(sizes(read("deepseek_v3")) == Sizes{129280, 7168, 18432, 61, 128, 128, 192, 128, 4096});
  CHECK(sizes(read("deepseek_v3").experts) == Sizes{256, 8, 8, 4, 2048, 2048, 3});
  CHECK(read("gpt2").decoding.end_tokens == Sizes{50256});
  CHECK(read("llama", R"("eos_token_id": null)").decoding.end_tokens.empty());
  CHECK(read("qwen2", R"("num_attention_heads": 64)").kv_heads == 32);
  CHECK(read("qwen2", R"("num_attention_heads": 64, "num_key_value_heads": null)").kv_heads == 64);
}

TEST_CASE("GPT-2's settings") {
  const Settings usual = fixture("gpt2-f32");
  CHECK(sizes(usual) == Sizes{293, 21, 84, 2, 3, 3, 7, 7, 67});
  CHECK((usual.tied && usual.qkv_bias && usual.output_bias && usual.mlp_bias && !usual.scale_by_inverse_layer));
  CHECK((usual.activation == lm::Activation::gelu_tanh && usual.rope.dims == 0));
  CHECK(usual.attention_scale == Approx(0.377964));
  CHECK(usual.dropout.residual == 0.1);
  const Settings other = fixture("gpt2-f16-v4");
  CHECK((other.activation == lm::Activation::gelu_erf && other.scale_by_inverse_layer && other.attention_scale == 1));
  CHECK((other.ffn == 37 && other.norm_eps == 0.05));
}

TEST_CASE("Llama's and Qwen's settings, as transformers 4 and 5 write them") {
  const Settings llama = fixture("llama-bf16");
  CHECK(sizes(llama) == Sizes{293, 27, 43, 5, 9, 3, 8, 8, 96});
  CHECK((llama.rope.scaling == typeshard::RopeScaling::llama3 && llama.rope.theta == 50 && llama.rope.factor == 4));
  CHECK((llama.rope.original_context == 24 && llama.rope.high_freq_factor == 3 && llama.tied && !llama.qkv_bias));
  const Settings old = fixture("llama-f32-v4");
  CHECK((old.rope.scaling == typeshard::RopeScaling::linear && old.rope.theta == 300 && old.rope.factor == 2.5));
  CHECK((old.qkv_bias && old.output_bias && old.mlp_bias && !old.tied && old.padding_token == 3));
  CHECK((old.rope.dims == 6 && old.max_positions == 240));
  const Settings qwen2 = fixture("qwen2-f16");
  CHECK((qwen2.qkv_bias && !qwen2.output_bias && !qwen2.head_norms && qwen2.decoding.end_tokens.size() == 2));
  const Settings qwen3 = fixture("qwen3-bf16");
  CHECK((qwen3.head_norms && qwen3.rope.scaling == typeshard::RopeScaling::yarn && !qwen3.rope.truncate));
  CHECK((qwen3.rope.beta_fast == 3 && qwen3.rope.beta_slow == 0.5));
  CHECK(qwen3.rope.attention_factor == Approx(1.138629));
  const auto yarn = read("qwen2", R"("rope_scaling": {"type": "yarn", "factor": null, "attention_factor": 1.5,
                                      "original_max_position_embeddings": 4096})")
                        .rope;
  CHECK((yarn.factor == 8 && yarn.attention_factor == 1.5 && yarn.truncate));
}

TEST_CASE("DeepSeek's settings") {
  const Settings model = fixture("deepseek_v3-bf16");
  CHECK(sizes(model) == Sizes{59, 22, 31, 5, 3, 3, 13, 7, 96});
  CHECK(sizes(model.experts) == Sizes{12, 3, 3, 2, 9, 9, 1});
  CHECK(Sizes{model.latent.query_rank, model.latent.kv_rank, model.latent.plain_dims, model.rope.dims} ==
        Sizes{13, 11, 5, 8});
  CHECK((model.rope.pairs == typeshard::RopePairs::adjacent && model.experts.normalize && model.experts.scale == 2.5));
  CHECK(model.rope.attention_factor == Approx(1.138629 / 1.097041));
  CHECK(model.attention_scale == Approx(1.097041 * 1.097041 / std::sqrt(13.0)));
  const Settings plain = fixture("deepseek_v3-f32-v4");
  CHECK(sizes(plain.experts) == Sizes{7, 2, 1, 1, 5, 10, 0});
  CHECK((plain.latent.query_rank == 0 && plain.rope.pairs == typeshard::RopePairs::halves && !plain.experts.normalize &&
         plain.qkv_bias));
}

TEST_CASE("decoding settings are passed on, and do not stand in the way of training") {
  const auto decoding = read("qwen2", R"("eos_token_id": 4)", R"({"do_sample": true, "temperature": 0.7, "top_k": 20,
      "top_p": 0.8, "repetition_penalty": 1.1, "num_beams": 1, "bad_words_ids": null})")
                            .decoding;
  CHECK((decoding.sample && decoding.temperature == 0.7 && decoding.top_k == 20 && decoding.top_p == 0.8));
  CHECK((decoding.repetition_penalty == 1.1 && decoding.refusal.empty() && decoding.end_tokens == Sizes{4}));
  CHECK(read("llama", "", R"({"num_beams": 4})").decoding.refusal.find("'num_beams' is 4") != std::string::npos);
  CHECK(read("llama", R"("suppress_tokens": [1])").decoding.refusal.find("suppress_tokens") != std::string::npos);
  for (const std::string setting : {R"("num_return_sequences": 2)", R"("max_time": 9)", R"("token_healing": true)",
                                    R"("cache_implementation": "quantized")"}) {
    CHECK(read("llama", setting).decoding.refusal.find(setting.substr(1, 8)) != std::string::npos);
  }
  for (const std::string setting :
       {R"("min_p": 0.1)", R"("typical_p": 0.9)", R"("top_h": 0.4)", R"("eta_cutoff": 0.1)"}) {
    const auto sampled = read("llama", setting).decoding;
    CHECK((sampled.refusal.empty() && sampled.sampling_refusal.find(setting.substr(1, 5)) != std::string::npos));
  }
  CHECK(read("llama", "", R"({"do_sample": true})").decoding.top_k == 50);
  CHECK(read("gpt2", R"("max_length": 20)").decoding.max_length == 0);
}

TEST_CASE("DeepSeek-V3's published config gives its shape, though its weights are quantised") {
  const std::filesystem::path folder = text_fixtures::folder() / "../../../examples/dry_run/deepseek-v3";
  const Settings model = lm::read_settings(folder, {.weights = false});
  CHECK((model.quantized && model.layers == 61 && model.experts.routed == 256));
  check_error([&] { lm::read_settings(folder); }, {"quantization_config"});
}

TEST_CASE("what would change the result, or makes no sense, is refused by name") {
  const char* const cases[][3] = {
      {"mistral", "", "'model_type' is \"mistral\"; only gpt2, llama, qwen2, qwen3, deepseek_v3 are supported"},
      {"gpt2", R"("add_cross_attention": true)", "add_cross_attention"},
      {"gpt2", R"("activation_function": "mish")", "activation_function"},
      {"gpt2", R"("pruned_heads": {"0": [1]})", "pruned_heads"},
      {"gpt2", R"("n_head": 5)", "'n_head' is 5; 5 does not divide n_embd, which is 768"},
      {"gpt2", R"("n_embd": 76.5)", "an integer for 'n_embd'"},
      {"gpt2", R"("attn_pdrop": 2)", "attn_pdrop"},
      {"llama", R"("quantization_config": {"quant_method": "fp8"})", "quantization_config"},
      {"llama", R"("configuration_files": ["config.4.0.json"])", "configuration_files"},
      {"llama", R"("architectures": ["LlamaForSequenceClassification"])", "architectures[0]"},
      {"llama", R"("auto_map": {"AutoModelForCausalLM": "own.BitLlamaForCausalLM"})", "auto_map.AutoModelForCausalLM"},
      {"llama", R"("hidden_act": "gelu")", "hidden_act"},
      {"llama", R"("is_causal": false)", "is_causal"},
      {"llama", R"("sliding_window": 16)", "sliding_window"},
      {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"llama", R"("rope_parameters": {"partial_rotary_factor": 0.5})", "rope_parameters.partial_rotary_factor"},
      {"llama", R"("rope_parameters": {"rope_type": "longrope"})", "'rope_parameters.rope_type' is \"longrope\""},
      {"llama", R"("rope_parameters": {"full_attention": {}})", "rope_parameters.full_attention"},
      {"llama", R"("rope_scaling": {"type": "dynamic", "factor": 2})", "'rope_scaling.type' is \"dynamic\""},
      {"llama", R"("rope_scaling": {"type": "linear"})", "'rope_scaling.factor', but it is missing"},
      {"llama", R"("rope_scaling": "linear")", "an object for 'rope_scaling'"},
      {"llama", R"("rope_theta": NaN)", "'rope_theta' is NaN"},
      {"llama", R"("num_key_value_heads": 5)", "5 does not divide num_attention_heads"},
      {"llama", R"("num_attention_heads": 0)", "'num_attention_heads' is 0"},
      {"llama", R"("num_hidden_layers": 1e9)", "expected 1 to 4096"},
      {"llama", R"("head_dim": 7)", "RoPE rotates pairs"},
      {"llama", R"("pad_token_id": 32000)", "pad_token_id"},
      {"llama", R"("eos_token_id": [1, "2"])", "eos_token_id[1]"},
      {"qwen2", R"("use_sliding_window": true)", "use_sliding_window"},
      {"qwen3", R"("layer_types": ["full_attention", "sliding_attention"])", "layer_types[1]"},
      {"deepseek_v3", R"("scoring_func": "softmax")", "scoring_func"},
      {"deepseek_v3", R"("moe_layer_freq": 2)", "moe_layer_freq"},
      {"deepseek_v3", R"("n_group": 7)", "7 does not divide n_routed_experts"},
      {"deepseek_v3", R"("topk_group": 9)", "topk_group"},
      {"deepseek_v3", R"("num_experts_per_tok": 129)", "expected 1 to 128"},
      {"deepseek_v3", R"("num_attention_heads": 16)", "'num_key_value_heads' is missing"}};
  for (const auto& one : cases) check_error([&] { read(one[0], one[1]); }, {"config.json", one[2]});
  CHECK_NOTHROW(
      read("llama", R"("architectures": ["LLaMAForCausalLM", "LlamaModel"], "auto_map": {"AutoConfig": "a.B"})"));
  // These windows never apply.
  CHECK_NOTHROW(read("qwen2", R"("sliding_window": 16)"));
  CHECK_NOTHROW(read("qwen2", R"("use_sliding_window": true, "max_window_layers": 32)"));
}

TEST_CASE("a hub name is looked up in the Hugging Face cache") {
  const ScratchFolder home;
  const std::string entry = ".cache/huggingface/hub/models--some-one--a.b/";
  home.write(entry + "refs/main", "abc123\n");
  home.write(entry + "snapshots/abc123/config.json", "{}");
  const std::string snapshot = home / (entry + "snapshots/abc123");
  const auto found = [] { return lm::find_model("some-one/a.b", {.weights = false}).string(); };
  const Variable unset[] = {
      {"HF_HUB_CACHE", ""}, {"HUGGINGFACE_HUB_CACHE", ""}, {"HF_HOME", ""}, {"XDG_CACHE_HOME", ""}};
  const Variable at_home("HOME", home.path());
  CHECK(found() == snapshot);
  check_error([] { lm::find_model("some-one/a.b"); }, {"has no model.safetensors", "\n  hf download some-one/a.b "});

  // Each of these overrides the one before.
  const char* const places[][2] = {{"XDG_CACHE_HOME", "~/.cache"},
                                   {"HF_HOME", "~/.cache/huggingface"},
                                   {"HF_HUB_CACHE", "~/.cache/huggingface/hub"}};
  for (const auto& place : places) {
    ::setenv(place[0], place[1], 1);
    CHECK(found() == snapshot);
    ::setenv(place[0], (home / "elsewhere").c_str(), 1);
    check_error(found, {"is neither a folder nor in the Hugging Face cache", "elsewhere", "hf download some-one/a.b"});
  }

  CHECK(lm::find_model(snapshot, {.weights = false}) == snapshot);
  check_error([&] { lm::find_model(snapshot, {.weights = false, .tokenizer = true}); }, {"has no tokenizer.json"});
  check_error([&] { lm::find_model(snapshot + "/config.json"); }, {"is a file"});
  for (const char* name : {"", "a/b/c", "../none", "a b", "a/$(b)", "-x", "a/b'"}) {
    check_error([&] { lm::find_model(name); }, {"is neither a folder nor a name"});
  }
}
