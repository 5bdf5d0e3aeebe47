// What a Hugging Face model's config files, or a GGUF file's metadata, say, in the same words for every family.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "folder.hpp"
#include "typeshard/attention/rope_frequencies.hpp"
#include "typeshard/core/index.hpp"

namespace lm {

using typeshard::Index;

enum class Family { gpt2, llama, qwen2, qwen3, deepseek_v3 };

/// GPT-2 has one of the GELUs; the other families gate with SiLU.
enum class Activation { gelu_erf, gelu_tanh, silu };

/// YaRN's mscale options are already folded into `attention_factor`.
struct RopeSettings : typeshard::RopeOptions {
  Index dims = 0;  ///< rotated values per head: all, the last ones under latent attention, or none in GPT-2
  std::shared_ptr<const std::vector<float>> stored_divisors;  ///< what `divisors` points to, in every copy
};

/// DeepSeek's latent attention. A query or key head is `plain_dims` values and then `rope.dims`.
struct LatentSettings {
  Index query_rank = 0;  ///< 0 if queries come from one `q_proj`
  Index kv_rank = 0;
  Index plain_dims = 0;
  double norm_eps = 1e-6;  ///< of the two latent norms, whatever `rms_norm_eps` is
};

/// DeepSeek's mixture of experts, with sigmoid scores and a selection bias. `routed` is 0 in other families.
struct ExpertSettings {
  Index routed = 0;
  Index per_token = 0;
  Index groups = 1;
  Index groups_per_token = 1;
  Index ffn = 0;           ///< of one routed expert
  Index shared_ffn = 0;    ///< of the shared experts together; may be 0
  Index dense_layers = 0;  ///< the first ones, which have a plain MLP
  bool normalize = false;
  double scale = 1;
};

/// The expert options that come from the command line, not from the model's files.
struct ExpertUse {
  Index ranks = 1;          ///< the expert-parallel size
  double balance_loss = 0;  ///< the weight of each layer's load-balancing loss
  double bias_rate = 0;     ///< how far each step moves the selection bias
};

struct DropoutSettings {
  double embedding = 0;
  double attention = 0;
  double residual = 0;
};

/// The model's generation config. None of it concerns training.
struct DecodingSettings {
  std::vector<Index> end_tokens;
  bool sample = false;
  double temperature = 1;
  Index top_k = 0;  ///< 0 for no limit
  double top_p = 1;
  double repetition_penalty = 1;
  Index max_new_tokens = 0;  ///< 0 for no limit
  Index max_length = 0;      ///< with the prompt; 0 for no limit
  /// If not empty, the message with which a program that decodes must refuse the model, as for beam search.
  std::string refusal;
  /// The same for a setting that applies only to sampling, such as `min_p`.
  std::string sampling_refusal;
};

struct Settings {
  Family family = Family::llama;
  Index vocabulary = 0;
  Index hidden = 0;
  Index ffn = 0;
  Index layers = 0;
  Index heads = 0;
  Index kv_heads = 0;
  Index head_dim = 0;   ///< of queries and keys
  Index value_dim = 0;  ///< of values
  Index max_positions = 0;

  bool qkv_bias = false;  ///< under latent attention, of `q_a_proj` and `kv_a_proj_with_mqa`
  bool output_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;  ///< an RMS norm on each query and key head, before RoPE
  bool tied = false;        ///< the head is the embedding
  bool quantized = false;   ///< a GGUF file, or a folder with a quantization_config
  double norm_eps = 0;
  Activation activation = Activation::silu;
  double attention_scale = 1;           ///< multiplies the scores
  bool scale_by_inverse_layer = false;  ///< and layer i, from 0, also divides them by i + 1
  Index padding_token = -1;             ///< looking this token up gives its embedding no gradient; -1 if there is none

  RopeSettings rope;
  LatentSettings latent;
  ExpertSettings experts;
  ExpertUse expert_use;
  DropoutSettings dropout;
  DecodingSettings decoding;
};

/// Of a folder or a GGUF file. A setting that would change the result and is not supported is refused by name. If a
/// folder's weights are needed, and hold a head that differs from the embedding, the model is not tied, whatever its
/// config says, as in transformers 5.
Settings read_settings(const std::filesystem::path& folder, Needs needs = {});

/// `model` with `expert_use` set. Throws if it has no experts to use, or `use.ranks` does not divide `ranks`.
Settings using_experts(Settings model, const ExpertUse& use, Index ranks);

}  // namespace lm
