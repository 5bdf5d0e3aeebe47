// GPT-2. It has the parts that llama.hpp explains, with learnt positions, LayerNorm and a GELU.
#pragma once

#include "layout.hpp"

namespace lm {

template <class T, class A, class M>
struct Gpt2 {
  using Norm = LayerNorm<T, dyn, M>;

  static NoRotation rotation(const Settings& /*model*/, const auto& /*positions*/) { return {}; }

  struct Embed {
    Table<T, M> tokens;
    Table<T, M> places;

    Embed(const M& mesh, const Settings& model)
        : tokens(mesh, Matrix{model.vocabulary, model.hidden}),
          places(mesh, Matrix{model.max_positions, model.hidden}) {}

    // Two pending sums add up to one, so a single reduction finishes both lookups.
    auto operator()(const auto& ids, const auto& positions) const {
      return cast<A>(tokens(ids)) + cast<A>(places(positions));
    }

    void parameters(auto& list) const {
      list.add("tokens", tokens);
      list.add("places", places);
    }

    void stored(auto& file) const {
      file.embedding(tokens.weight);
      file.tensor("wpe.weight", places.weight);
    }
  };

  struct Block {
    Norm attention_norm;
    SelfAttention<T, dyn, M, tp> attention;
    Norm mlp_norm;
    GeluMlp<T, dyn, dyn, M, tp> mlp;

    Block(const M& mesh, const Settings& model, Index layer)
        : attention_norm(mesh, Vector{model.hidden}, model.norm_eps),
          attention(mesh, attention_options(model, layer)),
          mlp_norm(mesh, Vector{model.hidden}, model.norm_eps),
          mlp(mesh, Matrix{model.hidden, model.ffn}, WithBias::yes,
              model.activation == Activation::gelu_erf ? GeluForm::erf : GeluForm::tanh) {}

    template <class X>
    X operator()(const X& x, NoRotation rotation, auto& earlier) const {
      const X attended = x + attention(attention_norm(x), rotation, earlier);
      return attended + mlp(mlp_norm(attended));
    }

    auto make_cache(Index batch, Index capacity) const { return attention.template make_cache<A>(batch, capacity); }

    void parameters(auto& list) const {
      list.add("attention_norm", attention_norm);
      list.add("attention", attention);
      list.add("mlp_norm", mlp_norm);
      list.add("mlp", mlp);
    }

    // The files have every matrix as [in, out], and Q, K and V side by side in one. A rank reads its own heads' columns
    // from each third, where splitting the stored matrix would give rank 0 nothing but Q.
    void stored(auto& file) const {
      file.tensor("ln_1.weight", attention_norm.weight);
      file.tensor("ln_1.bias", attention_norm.bias);
      file.fused("attn.c_attn", {.transposed = true}, attention.query, attention.key, attention.value);
      file.linear("attn.c_proj", attention.output.weight, attention.output.bias, {.transposed = true});
      file.tensor("ln_2.weight", mlp_norm.weight);
      file.tensor("ln_2.bias", mlp_norm.bias);
      file.linear("mlp.c_fc", mlp.up.weight, mlp.up.bias, {.transposed = true});
      file.linear("mlp.c_proj", mlp.down.weight, mlp.down.bias, {.transposed = true});
    }
  };

  struct Head {
    Norm norm;
    typename Table<T, M>::head_type scores;

    Head(const M& mesh, const Settings& model, const Embed* tied)
        : norm(mesh, Vector{model.hidden}, model.norm_eps),
          scores(tied != nullptr ? tied->tokens.tied_head()
                                 : decltype(scores)(mesh, Matrix{model.vocabulary, model.hidden}, WithBias::no)) {}

    auto operator()(const auto& x) const { return scores(norm(x)); }

    void parameters(auto& list) const {
      list.add("norm", norm);
      list.add("scores", scores);
    }

    void stored(auto& file) const {
      file.tensor("ln_f.weight", norm.weight);
      file.tensor("ln_f.bias", norm.bias);
      file.head(scores.weight);
    }
  };
};

}  // namespace lm
