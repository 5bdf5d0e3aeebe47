// Llama, Qwen2 and Qwen3, which differ only in their settings.
//
// T is the weights' type, A the activations', and N that of the norms' and routers' weights. The layers are built as
// zeros; `stored` maps their tensors to the names and forms of a Hugging Face checkpoint, for loading and for saving.
#pragma once

#include "parts.hpp"

namespace lm {

template <class T, class A, class M, class N = T>
struct Llama {
  using weight_type = T;
  using activation_type = A;
  using Norm = RmsNorm<N, dyn, M>;

  // The RoPE table for the tokens' global positions, computed once a pass for all blocks.
  static auto rotation(const Settings& model, const auto& positions) {
    return rope_rotation(positions, model.rope.dims, model.rope);
  }

  struct Embed {
    // Each rank along tp has some of the vocabulary's rows.
    Table<T, M> tokens;

    Embed(const M& mesh, const Settings& model) : tokens(mesh, Matrix{model.vocabulary, model.hidden}) {
      tokens.padding = model.padding_token;
    }

    // ids [batch, tokens] give [batch, tokens, hidden], Partial on tp.
    auto operator()(const auto& ids, const auto& /*positions*/) const { return cast<Embedded<T, A>>(tokens(ids)); }

    void parameters(auto& list) const { list.add("tokens", tokens); }
    void stored(auto& file) const { file.embedding(tokens.weight); }
  };

  // The attention is split by whole heads, whose number need not divide by the ranks.
  using Layers = ResidualBlock<A, Norm, SelfAttention<T, dyn, M, tp, N>, SwiGluMlp<T, dyn, dyn, M, tp>>;

  struct Block : Layers {
    using Layers::attention_norm, Layers::attention, Layers::mlp_norm, Layers::mlp;

    Block(const M& mesh, const Settings& model, Index layer)
        : Layers{.attention_norm{mesh, Vector{model.hidden}, model.norm_eps},
                 .attention{mesh, attention_options(model, layer)},
                 .mlp_norm{mesh, Vector{model.hidden}, model.norm_eps},
                 .mlp{mesh, Matrix{model.hidden, model.ffn}, bias_if(model.mlp_bias)}} {}

    // In memory, heads and gate/up are dimensions, so that no split can cut one apart; a checkpoint has plain matrices.
    // Biases and norms that the model lacks are empty handles, which are skipped.
    void stored(auto& file) const {
      file.tensor("input_layernorm.weight", attention_norm.weight);
      file.linear("self_attn.q_proj", attention.query.weight, attention.query.bias);
      file.linear("self_attn.k_proj", attention.key.weight, attention.key.bias);
      file.linear("self_attn.v_proj", attention.value.weight, attention.value.bias);
      file.linear("self_attn.o_proj", attention.output.weight, attention.output.bias);
      file.tensor("self_attn.q_norm.weight", attention.query_norm.weight);
      file.tensor("self_attn.k_norm.weight", attention.key_norm.weight);
      file.tensor("post_attention_layernorm.weight", mlp_norm.weight);
      file.linear("mlp.gate_proj", mlp.gate_up, mlp.gate_up_bias, {.index = 0});
      file.linear("mlp.up_proj", mlp.gate_up, mlp.gate_up_bias, {.index = 1});
      file.linear("mlp.down_proj", mlp.down.weight, mlp.down.bias);
    }
  };

  struct Head : VocabularyHead<T, M, Norm> {
    using VocabularyHead<T, M, Norm>::VocabularyHead;

    void stored(auto& file) const {
      file.tensor("norm.weight", this->norm.weight);
      file.head(this->scores.weight);
    }
  };
};

}  // namespace lm
