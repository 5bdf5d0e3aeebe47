// The second half of one layer of a Hugging Face model, x + mlp(norm(x)), of which each rank loads only its piece.
#pragma once

#include <filesystem>
#include <stdexcept>
#include <string>
#include <typeshard/safetensors.hpp>

#include "report.hpp"

namespace mlp {

// What config.json says about one layer, and where its weights are.
struct Checkpoint {
  JsonConfig config;
  Safetensors weights;
  bool is_gpt2 = false;
  Index hidden = 0;
  Index ffn = 0;
  std::string prefix;

  Checkpoint(const std::filesystem::path& folder, Index layer) : config(folder / "config.json"), weights(folder) {
    is_gpt2 = choice("model_type", "", {"gpt2", "llama", "mistral", "qwen2", "qwen3"}) == "gpt2";
    const auto layers = is_gpt2 ? config.get<Index>("n_layer", 12) : config.get<Index>("num_hidden_layers");
    if (layer < 0 || layer >= layers) {
      throw std::runtime_error("--layer is " + std::to_string(layer) + ", but the model has layers 0 to " +
                               std::to_string(layers - 1));
    }
    hidden = is_gpt2 ? size("n_embd", 768) : size("hidden_size", 0);
    ffn = is_gpt2 ? size("n_inner", 4 * hidden) : size("intermediate_size", 0);

    // A model that was saved with its head has one more level in its names.
    prefix = (is_gpt2 ? "h." : "layers.") + std::to_string(layer) + ".";
    if (!weights.contains(prefix + (is_gpt2 ? "ln_2.weight" : "post_attention_layernorm.weight"))) {
      prefix = (is_gpt2 ? "transformer." : "model.") + prefix;
    }
  }

  // A setting that we do not implement is refused, never ignored.
  std::string choice(const std::string& key, const std::string& fallback,
                     std::initializer_list<std::string> known) const {
    const auto value = config.get<std::string>(key, fallback);
    std::string list;
    for (const std::string& name : known) {
      if (name == value) return name;
      list += (list.empty() ? "" : ", ") + name;
    }
    throw std::runtime_error("config.json has " + key + " \"" + value + "\"; this example supports " + list);
  }

  Index size(const std::string& key, Index fallback) const {
    const auto value = config.get<Index>(key, fallback);
    if (value > 0 && value < Index{1} << 31) return value;
    throw std::runtime_error("config.json needs a " + key + " from 1 to 2147483647");
  }

  template <class Placement, class M, class S>
  auto read(const M& mesh, const S& shape, const std::string& name) const {
    return load<float, Placement>(mesh, shape, weights, prefix + name);
  }
};

template <class M>
using Tokens = Tensor<float, Shape<dyn, dyn>, M, Shard<0>>;

// GPT-2 stores its matrices as [in, out].
template <class M>
auto gpt2_block(const M& mesh, const Checkpoint& model) {
  const Shape<dyn> hidden{model.hidden};
  const auto scale = model.read<Replicate>(mesh, hidden, "ln_2.weight");
  const auto shift = model.read<Replicate>(mesh, hidden, "ln_2.bias");
  const auto eps = model.config.get<double>("layer_norm_epsilon", 1e-5);
  const bool exact =
      model.choice("activation_function", "gelu_new", {"gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"}) == "gelu";

  using Mlp = GeluMlp<float, dyn, dyn, M, tp>;
  const typename Mlp::up_type up(
      transpose<0, 1>(model.read<Shard<1>>(mesh, Shape<dyn, dyn>{model.hidden, model.ffn}, "mlp.c_fc.weight")),
      model.read<Shard<0>>(mesh, Shape<dyn>{model.ffn}, "mlp.c_fc.bias"));
  const typename Mlp::down_type down(
      transpose<0, 1>(model.read<Shard<0>>(mesh, Shape<dyn, dyn>{model.ffn, model.hidden}, "mlp.c_proj.weight")),
      model.read<Replicate>(mesh, hidden, "mlp.c_proj.bias"));
  const Mlp mlp(up, down, exact ? GeluForm::erf : GeluForm::tanh);
  return [=](const Tokens<M>& x) { return x + mlp(layer_norm(x, scale, shift, eps)); };
}

template <class M>
auto llama_block(const M& mesh, const Checkpoint& model) {
  const Shape<dyn> hidden{model.hidden};
  const auto scale = model.read<Replicate>(mesh, hidden, "post_attention_layernorm.weight");
  const auto eps = model.config.get<double>("rms_norm_eps", 1e-6);
  model.choice("hidden_act", "silu", {"silu", "swish"});

  const auto gate_and_up = [&](const auto& shape, const std::string& kind) {
    return concat<0>(model.read<Shard<1>>(mesh, shape, "mlp.gate_proj." + kind),
                     model.read<Shard<1>>(mesh, shape, "mlp.up_proj." + kind));
  };
  using Mlp = SwiGluMlp<float, dyn, dyn, M, tp>;
  const typename Mlp::down_type down(
      model.read<Shard<1>>(mesh, Shape<dyn, dyn>{model.hidden, model.ffn}, "mlp.down_proj.weight"));
  Mlp mlp(gate_and_up(Shape<1, dyn, dyn>{model.ffn, model.hidden}, "weight"), down);
  if (model.config.get<bool>("mlp_bias", false)) {
    mlp.gate_up_bias = gate_and_up(Shape<1, dyn>{model.ffn}, "bias");
    mlp.down.bias = model.read<Replicate>(mesh, hidden, "mlp.down_proj.bias");
  }
  return [=](const Tokens<M>& x) { return x + mlp(rms_norm(x, scale, eps)); };
}

// With no file, 64 generated tokens.
template <class M>
Tokens<M> read_input(const M& mesh, const std::string& file, Index hidden) {
  if (file.empty()) return normal<float, Shard<0>>(mesh, Shape<dyn, dyn>{64, hidden}, Key{0});
  const Safetensors input(file);
  const std::vector<Index> stored = input.shape("x");
  if (stored.size() != 2) throw std::runtime_error(file + ": x must be [tokens, " + std::to_string(hidden) + "]");
  return load<float, Shard<0>>(mesh, Shape<dyn, dyn>{stored[0], hidden}, input, "x");
}

template <class M>
void run_layer(const M& mesh, const Checkpoint& model, const std::string& input, const std::string& output) {
  const auto run = [&](const auto& block) {
    const Tokens<M> x = read_input(mesh, input, model.hidden);
    const Report report(mesh, "x + mlp(norm(x)) of " + model.prefix + "*");
    const Tokens<M> y = block(x);
    report.stage("input", x);
    report.stage("output", y);
    report.cost([&] { return block(x); });
    const std::vector<float> whole = to_vector(y);
    if (mesh.rank() == 0 && !output.empty()) save(output, {{"y", View{whole.data(), y.shape()}}});
  };
  if (model.is_gpt2) {
    run(gpt2_block(mesh, model));
  } else {
    run(llama_block(mesh, model));
  }
}

}  // namespace mlp
