// Checks a checkpoint's tensors against its config, and works out their names and forms.
#include "weights.hpp"

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <functional>
#include <numeric>
#include <vector>

#include "../support/is_gguf.hpp"
#include "folder.hpp"
#include "gguf.hpp"

namespace lm {
namespace {

using typeshard::Error;

constexpr const char* head_weight = "lm_head.weight";
constexpr std::string_view scale_suffix = "_scale_inv";

Index product(std::span<const Index> extents) {
  return std::accumulate(extents.begin(), extents.end(), Index{1}, std::multiplies<>());
}

[[noreturn]] void contradiction(const std::string& claim, const std::string& fact) {
  throw Error("typeshard: config.json contradicts the weights: it says " + claim + ", but " + fact);
}

// Older checkpoints store buffers that follow from the config: causal masks, positions, and RoPE's frequencies.
bool is_derived(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name.ends_with("rotary_emb.inv_freq") ||
         name.ends_with("position_ids");
}

// TRL's value head, and that of GPT2DoubleHeadsModel.
bool is_other_head(const std::string& name) {
  return name.starts_with("v_head.") || name.starts_with("multiple_choice_head.");
}

bool is_norm_or_router(const std::string& name) {
  const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
  return name.ends_with("norm.weight") || has("ln_1.") || has("ln_2.") || has("ln_f.") || has(".mlp.gate.");
}

// The scales of an FP8 matrix's tiles, which are loaded with it.
bool is_scale(const typeshard::TensorFile& files, const std::string& name) {
  if (!name.ends_with(scale_suffix)) return false;
  const std::string matrix = name.substr(0, name.size() - scale_suffix.size());
  return files.contains(matrix) && files.element(matrix) == "F8_E4M3";
}

// -1 for a tensor outside the layers.
Index layer_of(const std::string& name, const Names& names) {
  const std::string prefix = names.body + names.layers;
  Index layer = -1;
  if (name.starts_with(prefix)) std::from_chars(name.data() + prefix.size(), name.data() + name.size(), layer);
  return layer >= 0 && name.starts_with(names.layer(layer)) ? layer : -1;
}

// DeepSeek stores its multi-token prediction modules as extra layers. Only speculative decoding uses them.
bool is_mtp_layer(const Weights& weights, Index layer) {
  const auto has = [&](const char* name) { return weights.files.contains(weights.names.layer(layer) + name); };
  return has("enorm.weight") || has("eh_proj.weight");
}

// A model that was saved without its head has one level fewer in its names.
Names names_in(const typeshard::TensorFile& files, const Settings& model) {
  Names names(model);
  if (const std::string bare = names.embedding.substr(names.body.size()); files.contains(bare)) {
    names.body.clear();
    names.embedding = bare;
  }
  if (model.tied && files.contains(head_weight) && !files.contains(names.embedding)) names.embedding = head_weight;
  names.head = model.tied ? names.embedding : head_weight;
  return names;
}

// Throws unless `dimension` of the stored matrix `name` is `size * times`. `setting` is the config's key for `size`.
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
  while (has_layer(count) && !is_mtp_layer(weights, count)) ++count;
  if (count == model.layers) return;
  contradiction((model.family == Family::gpt2 ? "n_layer is " : "num_hidden_layers is ") + std::to_string(model.layers),
                "they have " + std::to_string(count) + " layers");
}

// Throws on an unknown tensor outside the layers. `Reader` checks the tensors inside them.
void require_all_known(const Weights& weights, const Settings& model) {
  const Names& names = weights.names;
  std::vector<std::string> known{names.embedding, head_weight, names.body + "norm.weight"};
  if (model.family == Family::gpt2) {
    known = {names.embedding, head_weight, names.body + "wpe.weight", names.body + "ln_f.weight",
             names.body + "ln_f.bias"};
  }
  for (const std::string& name : weights.files.names()) {
    const Index layer = layer_of(name, names);
    if (layer >= 0 && (layer < model.layers || is_mtp_layer(weights, layer))) continue;
    if (is_derived(name) || is_other_head(name) || std::ranges::count(known, name) > 0) continue;
    if (is_scale(weights.files, name)) continue;
    throw Error(
        "typeshard: the weights have " + typeshard::detail::in_quotes(name) +
        ", which is no part of the language model that config.json describes; remove it to run the model without it");
  }
}

// Calls `visit(name, type of its part)` for each tensor that a model loads.
void for_each_weight(Weights& weights, const auto& visit) {
  PartTypes& types = weights.types;
  for (const std::string& name : weights.files.names()) {
    const Index layer = layer_of(name, weights.names);
    if (is_derived(name) || is_other_head(name) || layer >= std::ssize(types.layers)) continue;
    if (layer >= 0) {
      visit(name, types.layers[static_cast<std::size_t>(layer)]);
    } else if (name != head_weight || name == weights.names.embedding) {
      visit(name, types.embedding);
    } else if (name == weights.names.head) {
      visit(name, types.head);
    }
  }
}

void choose_types(Weights& weights) {
  std::set<const Stored*> seen;
  for_each_weight(weights, [&](const std::string& name, Stored& part) {
    if (is_norm_or_router(name)) return;
    const std::string element = weights.files.element(name);
    const Stored own = element == "BF16" ? Stored::bf16 : (element == "F16" ? Stored::f16 : Stored::f32);
    part = seen.insert(&part).second || part == own ? own : Stored::f32;
  });
  if (weights.names.head == weights.names.embedding) weights.types.head = weights.types.embedding;
}

// Also counts it as `unquantized`, if it is.
Index bytes_in_memory(Weights& weights, const std::string& name, Stored part) {
  const typeshard::detail::StoredTensor& stored = files_of(weights.files).entry(name);
  const Index count = product(stored.shape);
  if (part == Stored::f32 || is_norm_or_router(name)) return 4 * count;
  if (part != Stored::quantized) return 2 * count;
  if (stored.shape.size() != 2) return 4 * count;
  // GPT-2's linear layers are stored transposed.
  const Index row = stored.shape[name.find(".c_") == std::string::npos ? 1 : 0];
  if (weights.quantize && row % 32 != 0) ++weights.unquantized;
  if (!weights.quantize || row % 32 != 0) return stored.bytes;
  return count / 32 * (weights.quantize == typeshard::QuantType::q8_0 ? 34 : 18);
}

void sum_up_types(Weights& weights) {
  weights.stored = weights.types.embedding;
  weights.bytes = weights.unquantized = 0;
  for_each_weight(weights, [&](const std::string& name, Stored part) {
    if (part != weights.stored) weights.stored = Stored::f32;
    weights.bytes += bytes_in_memory(weights, name, part);
  });
}

}  // namespace

Names::Names(const Settings& model)
    : body(model.family == Family::gpt2 ? "transformer." : "model."),
      layers(model.family == Family::gpt2 ? "h." : "layers."),
      embedding(body + (model.family == Family::gpt2 ? "wte.weight" : "embed_tokens.weight")),
      head(model.tied ? embedding : "lm_head.weight") {}

std::string Names::layer(Index number) const { return body + layers + std::to_string(number) + "."; }

Weights::Weights(const std::filesystem::path& path, const Settings& model)
    : files(example::is_gguf(path) ? open_gguf_weights(path, model) : typeshard::Safetensors(weights_file(path))),
      names(names_in(files, model)) {
  if (!model.tied && !files.contains(head_weight)) {
    contradiction("tie_word_embeddings is false", "they have no '" + names.head + "'");
  }
  require_layers(*this, model);
  require_sizes(*this, model);
  require_all_known(*this, model);
  for (const std::string& name : files.names()) {
    if (is_other_head(name)) other_heads.push_back(name);
  }
  types.layers.resize(static_cast<std::size_t>(model.layers));
  if (model.quantized) {
    convert_to(Stored::quantized);
  } else {
    choose_types(*this);
    sum_up_types(*this);
  }
}

void Weights::convert_to(Stored type) {
  types = {type, std::vector<Stored>(types.layers.size(), type), type};
  sum_up_types(*this);
}

void Weights::quantize_to(typeshard::QuantType type) {
  quantize = type;
  convert_to(Stored::quantized);
}

bool has_own_head(const typeshard::TensorFile& files, const Settings& model) {
  const std::string embedding = names_in(files, model).embedding;
  if (embedding == head_weight || !files.contains(embedding) || !files.contains(head_weight)) return false;
  const std::vector<Index> shape = files.shape(embedding);
  if (shape.size() != 2 || shape != files.shape(head_weight)) return true;
  // Training a few added tokens changes only their rows, so no sample of the rows would do.
  const Index step = 1 + (Index{1} << 18) / (shape[1] + 1);
  for (Index row = 0; row < shape[0]; row += step) {
    const Index count = std::min(step, shape[0] - row);
    if (files.rows<float>(embedding, row, count) != files.rows<float>(head_weight, row, count)) return true;
  }
  return false;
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
  if (const std::string scale = name + std::string(scale_suffix); is_scale(weights_.files, scale)) read_.insert(scale);
  if (progress_) progress_(std::ssize(read_), tensors_);
}

}  // namespace lm
