// Llama, Qwen2 and Qwen3, which differ only in their settings.
//
// T is the weights' type and A the activations'. The parts are built as zeros; `stored` then says under which names,
// and in which form, a Hugging Face checkpoint has their tensors, for loading and for saving alike.
#pragma once

#include "layout.hpp"

namespace lm {

template <class T, class A, class M>
struct Llama {
  using Norm = RmsNorm<T, dyn, M>;

  // What every block needs to know of the tokens' positions in the whole sequence. It is worked out once a pass.
  static auto rotation(const Settings& model, const auto& positions) {
    return rope_rotation(positions, model.rope.dims, rope_options(model.rope));
  }

  struct Embed {
    // Each rank along tp has some of the vocabulary's rows.
    Table<T, M> tokens;

    Embed(const M& mesh, const Settings& model) : tokens(mesh, Matrix{model.vocabulary, model.hidden}) {
      tokens.padding = model.padding_token;
    }

    // ids [batch, tokens] give [batch, tokens, hidden], Partial on tp.
    auto operator()(const auto& ids, const auto& /*positions*/) const { return cast<A>(tokens(ids)); }

    void parameters(auto& list) const { list.add("tokens", tokens); }
    void stored(auto& file) const { file.embedding(tokens.weight); }
  };

  struct Block {
    Norm attention_norm;
    // Splits whole heads, whatever their number and that of the ranks.
    SelfAttention<T, dyn, M, tp> attention;
    Norm mlp_norm;
    SwiGluMlp<T, dyn, dyn, M, tp> mlp;

    Block(const M& mesh, const Settings& model, Index layer)
        : attention_norm(mesh, Vector{model.hidden}, model.norm_eps),
          attention(mesh, attention_options(model, layer)),
          mlp_norm(mesh, Vector{model.hidden}, model.norm_eps),
          mlp(mesh, Matrix{model.hidden, model.ffn}, bias_if(model.mlp_bias)) {}

    // The result has x's type, and that type decides the communication. If x is Replicate on tp, as for decoding, each
    // of the two layers ends in an all-reduce. If tp splits its tokens, as for training, the norms and sums are split
    // too, and each layer all-gathers and reduce-scatters. `earlier` is a KV cache, or the CausalMask of whole
    // sequences.
    template <class X>
    X operator()(const X& x, const auto& rotation, auto& earlier) const {
      const X attended = x + attention(attention_norm(x), rotation, earlier);
      return attended + mlp(mlp_norm(attended));
    }

    auto make_cache(Index batch, Index capacity) const { return attention.template make_cache<A>(batch, capacity); }

    // Optimizers, FSDP and checkpoints work from this list. No name or shape in it depends on the mesh.
    void parameters(auto& list) const {
      list.add("attention_norm", attention_norm);
      list.add("attention", attention);
      list.add("mlp_norm", mlp_norm);
      list.add("mlp", mlp);
    }

    // Here heads are dimensions, and so is the choice of gate or up, so that no split can cut one apart. The files have
    // plain matrices. Biases and norms that the model lacks are empty handles, which are left out.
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

  struct Head {
    Norm norm;
    typename Table<T, M>::head_type scores;

    // Shares the table of `tied`, if that is given.
    Head(const M& mesh, const Settings& model, const Embed* tied)
        : norm(mesh, Vector{model.hidden}, model.norm_eps),
          scores(tied != nullptr ? tied->tokens.tied_head()
                                 : decltype(scores)(mesh, Matrix{model.vocabulary, model.hidden}, WithBias::no)) {}

    // The logits [batch, tokens, vocabulary] stay split along the vocabulary: the loss and the sampler take them so.
    auto operator()(const auto& x) const { return scores(norm(x)); }

    void parameters(auto& list) const {
      list.add("norm", norm);
      list.add("scores", scores);
    }

    void stored(auto& file) const {
      file.tensor("norm.weight", norm.weight);
      file.head(scores.weight);
    }
  };
};

}  // namespace lm
