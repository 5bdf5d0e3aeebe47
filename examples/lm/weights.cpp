// Checks a checkpoint's tensors against its config, and works out their names and forms.
#include "weights.hpp"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <numeric>
#include <vector>

namespace lm {
namespace {

using typeshard::Error;

Index product(std::span<const Index> extents) {
  return std::accumulate(extents.begin(), extents.end(), Index{1}, std::multiplies<>());
}

[[noreturn]] void contradiction(const std::string& claim, const std::string& fact) {
  throw Error("typeshard: config.json contradicts the weights: it says " + claim + ", but " + fact);
}

// Older files store what is computed from the config: causal masks, and RoPE's frequencies.
bool is_derived(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name.ends_with("rotary_emb.inv_freq");
}

// One size of the config, and a stored tensor whose dimension must have it, `times` over.
void require_size(const Weights& weights, const std::string& setting, Index size, const std::string& name,
                  std::size_t dimension, Index times = 1) {
  const std::vector<Index> shape = weights.files.shape(name);
  if (shape.size() == 2 && shape[dimension] == size * times) return;
  std::string extents;
  for (const Index extent : shape) extents += (extents.empty() ? "" : ", ") + std::to_string(extent);
  contradiction(
      setting + " is " + std::to_string(size) + (times == 1 ? "" : " (of " + std::to_string(times) + " values each)"),
      "'" + name + "' has shape [" + extents + "]");
}

void require_sizes(const Weights& weights, const Settings& model) {
  const bool is_gpt2 = model.family == Family::gpt2;
  const std::string first = weights.names.layer(0);
  require_size(weights, "vocab_size", model.vocabulary, weights.names.embedding, 0);
  require_size(weights, is_gpt2 ? "n_embd" : "hidden_size", model.hidden, weights.names.embedding, 1);
  if (is_gpt2) {
    require_size(weights, "n_positions", model.max_positions, weights.names.body + "wpe.weight", 0);
    require_size(weights, "n_inner", model.ffn, first + "mlp.c_fc.weight", 1);
  } else if (model.family != Family::deepseek_v3) {
    require_size(weights, "num_attention_heads", model.heads, first + "self_attn.q_proj.weight", 0, model.head_dim);
    require_size(weights, "num_key_value_heads", model.kv_heads, first + "self_attn.k_proj.weight", 0, model.head_dim);
    require_size(weights, "intermediate_size", model.ffn, first + "mlp.down_proj.weight", 1);
  } else {
    const ExpertSettings& experts = model.experts;
    require_size(weights, "num_attention_heads", model.heads, first + "self_attn.o_proj.weight", 1, model.value_dim);
    require_size(weights, "kv_lora_rank", model.latent.kv_rank, first + "self_attn.kv_b_proj.weight", 1);
    if (experts.dense_layers > 0)
      require_size(weights, "intermediate_size", model.ffn, first + "mlp.down_proj.weight", 1);
    if (experts.routed == 0) return;
    const std::string routed = weights.names.layer(experts.dense_layers) + "mlp.";
    require_size(weights, "n_routed_experts", experts.routed, routed + "gate.weight", 0);
    require_size(weights, "moe_intermediate_size", experts.ffn, routed + "experts.0.down_proj.weight", 1);
  }
}

void require_layers(const Weights& weights, const Settings& model) {
  const std::vector<std::string> names = weights.files.names();
  const auto has_layer = [&](Index layer) {
    const std::string prefix = weights.names.layer(layer);
    const auto found = std::ranges::lower_bound(names, prefix);
    return found != names.end() && found->starts_with(prefix);
  };
  Index count = 0;
  while (has_layer(count)) ++count;
  // DeepSeek stores a module that predicts a second token as one more layer.
  if (count == model.layers || (model.family == Family::deepseek_v3 && count == model.layers + 1)) return;
  contradiction((model.family == Family::gpt2 ? "n_layer is " : "num_hidden_layers is ") + std::to_string(model.layers),
                "they have " + std::to_string(count) + " layers");
}

// Some files store a tied table twice. A head that was trained apart differs in every row, so a sample of them tells.
void require_tied(const typeshard::Safetensors& files, const std::string& embedding, const std::string& head) {
  constexpr Index samples = 64;
  const std::vector<Index> shape = files.shape(embedding);
  bool same = shape == files.shape(head);
  for (Index i = 0; same && i < samples; ++i) {
    const Index row = i * (shape[0] - 1) / (samples - 1);
    same = files.rows<float>(embedding, row, 1) == files.rows<float>(head, row, 1);
  }
  if (!same) contradiction("tie_word_embeddings is true", "'" + head + "' differs from '" + embedding + "'");
}

}  // namespace

Names::Names(const Settings& model)
    : body(model.family == Family::gpt2 ? "transformer." : "model."),
      layers(model.family == Family::gpt2 ? "h." : "layers."),
      embedding(body + (model.family == Family::gpt2 ? "wte.weight" : "embed_tokens.weight")),
      head(model.tied ? embedding : "lm_head.weight") {}

std::string Names::layer(Index number) const { return body + layers + std::to_string(number) + "."; }

Weights::Weights(const std::filesystem::path& folder, const Settings& model) : files(folder), names(model) {
  // A model that was saved without its head has one level fewer in its names.
  if (const std::string bare = names.embedding.substr(names.body.size()); files.contains(bare)) {
    names.body.clear();
    names.embedding = bare;
  }
  const std::string head = "lm_head.weight";
  if (model.tied && files.contains(head) && !files.contains(names.embedding)) names.embedding = head;
  names.head = model.tied ? names.embedding : head;
  if (!model.tied && !files.contains(head))
    contradiction("tie_word_embeddings is false", "they have no '" + head + "'");
  require_layers(*this, model);
  require_sizes(*this, model);
  if (names.head != head && files.contains(head)) require_tied(files, names.embedding, head);

  const std::string type = files.element(names.embedding);
  bool is_uniform = true;
  for (const std::string& name : files.names()) {
    // DeepSeek's selection bias is fp32 among 16-bit weights, and stays so.
    if (is_derived(name) || name.ends_with("e_score_correction_bias") || (name == head && names.head != head)) continue;
    is_uniform = is_uniform && files.element(name) == type;
    bytes += product(files.shape(name));
  }
  if (is_uniform && (type == "BF16" || type == "F16")) stored = type == "BF16" ? Stored::bf16 : Stored::f16;
  bytes *= stored == Stored::f32 ? 4 : 2;
}

std::string Entry::full_name(std::string_view prefix) const { return std::string(prefix).append(name).append(suffix); }

Form Entry::form(std::span<const Index> shape) const {
  if (outputs == 0) return {};
  const int first = linear.expert < 0 ? 0 : 1;
  shape = shape.subspan(static_cast<std::size_t>(first));
  const auto split = static_cast<std::size_t>(outputs);
  const Index out = product(shape.first(split)) / (linear.index < 0 ? 1 : shape[0]);
  const bool is_matrix = shape.size() > split;
  const bool transposes = is_matrix && linear.transposed;
  typeshard::StoredAs stored{.shape = {out}};
  if (linear.expert >= 0) stored.parts.push_back({0, linear.expert});
  if (linear.index >= 0) stored.parts.push_back({first, linear.index});
  if (is_matrix) stored.shape.insert(stored.shape.begin() + (transposes ? 0 : 1), product(shape.subspan(split)));
  for (std::size_t d = 0; transposes && d < shape.size(); ++d) {
    stored.order.push_back(static_cast<int>((d + split) % shape.size()));
  }
  if (share.of == 1) return {stored};
  return {stored, {transposes ? 1 : 0, share.number * out, share.of * out}};
}

Reader::Reader(const Weights& weights, Progress progress)
    : weights_(weights), progress_(std::move(progress)), tensors_(std::ssize(weights.files.names())) {}

Reader::~Reader() = default;

void Reader::require_all_read(Index layer) const {
  const std::string prefix = weights_.names.layer(layer);
  for (const std::string& name : weights_.files.names()) {
    if (!name.starts_with(prefix) || read_.contains(name) || is_derived(name)) continue;
    contradiction("nothing of '" + name + "'", "they have it");
  }
}

void Reader::note(const std::string& name) {
  read_.insert(name);
  if (progress_) progress_(std::ssize(read_), tensors_);
}

}  // namespace lm
