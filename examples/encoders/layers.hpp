// The layers that the three models share, in fp32 and split along tp.
#pragma once

#include <cstdint>
#include <string>

#include "files.hpp"

namespace encoders {

// [batch, tokens, hidden]
template <class M>
using Hidden = Tensor<float, Shape<dyn, dyn, dyn>, M, Replicate>;
template <class M>
using Ids = Tensor<Index, Matrix, M, Replicate>;
template <class M>
using Attention = SelfAttention<float, dyn, M, tp>;
template <class M>
using Norm = LayerNorm<float, dyn, M>;

enum class Activation : std::uint8_t { gelu, gelu_tanh, relu, silu };

// `setting` is where `name` comes from.
inline Activation activation_named(const std::string& name, const JsonConfig& setting) {
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") return Activation::gelu_tanh;
  if (name == "relu") return Activation::relu;
  if (name == "silu" || name == "swish") return Activation::silu;
  setting.refuse("expected gelu, gelu_new, relu or silu");
}

// down(activation(up(x))), in which `gated`, if there is one, multiplies the activation. One all-reduce.
template <class M>
struct Mlp {
  Activation activation;
  ColumnParallelLinear<float, dyn, dyn, M, tp> up, gated;
  RowParallelLinear<float, dyn, dyn, M, tp> down;

  Mlp(const M& mesh, Index hidden, Index ffn, WithBias bias, Activation function)
      : activation(function), up(mesh, Matrix{ffn, hidden}, bias), down(mesh, Matrix{hidden, ffn}, bias) {}

  Hidden<M> operator()(const Hidden<M>& x) const {
    auto inner = up(x);
    if (activation == Activation::gelu) inner = gelu(inner);
    if (activation == Activation::gelu_tanh) inner = gelu_tanh(inner);
    if (activation == Activation::relu) inner = relu(inner);
    if (activation == Activation::silu) inner = silu(inner);
    return down(gated.weight.has_value() ? inner * gated(x) : inner);
  }
};

// What BERT and ViT share: their settings, and a block's layers. They differ in where its norms apply.
struct EncoderSettings {
  Index hidden, heads, ffn, layers;
  double eps;
  Activation activation;

  explicit EncoderSettings(const Pretrained& model)
      : hidden(model.size("hidden_size", 768)),
        heads(model.size("num_attention_heads", 12)),
        ffn(model.size("intermediate_size", 3072)),
        layers(model.size("num_hidden_layers", 12)),
        eps(values::positive(model.config["layer_norm_eps"], 1e-12)),
        activation(activation_named(model.config.get<std::string>("hidden_act", "gelu"), model.config["hidden_act"])) {
    if (hidden % heads != 0) model.config["num_attention_heads"].refuse("expected a divisor of hidden_size");
  }
};

template <class M>
struct EncoderBlock {
  Attention<M> attention;
  Mlp<M> mlp;
  Norm<M> attention_norm, mlp_norm;

  // Loads all but the norms. `projections` is the part of the names of Q, K and V that differs between the families.
  EncoderBlock(const M& mesh, const Pretrained& model, const EncoderSettings& sizes, const std::string& prefix,
               const std::string& projections, bool qkv_bias, bool causal)
      : attention(mesh, {.hidden = sizes.hidden,
                         .heads = sizes.heads,
                         .qkv_bias = qkv_bias,
                         .output_bias = true,
                         .scores = {.causal = causal}}),
        mlp(mesh, sizes.hidden, sizes.ffn, WithBias::yes, sizes.activation),
        attention_norm(mesh, Vector{sizes.hidden}, sizes.eps),
        mlp_norm(mesh, Vector{sizes.hidden}, sizes.eps) {
    model.load_layer(prefix + projections + "query", attention.query);
    model.load_layer(prefix + projections + "key", attention.key);
    model.load_layer(prefix + projections + "value", attention.value);
    model.load_layer(prefix + "attention.output.dense", attention.output);
    model.load_layer(prefix + "intermediate.dense", mlp.up);
    model.load_layer(prefix + "output.dense", mlp.down);
  }
};

}  // namespace encoders
