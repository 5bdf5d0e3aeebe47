// GPT-2: the structure that llama.hpp explains, with learnt position embeddings, LayerNorm and GELU.
#pragma once

#include "parts.hpp"

namespace lm {

template <class T, class A, class M, class N = T>
struct Gpt2 {
  using weight_type = T;
  using activation_type = A;
  using Norm = LayerNorm<N, dyn, M>;

  static NoRotation rotation(const Settings& /*model*/, const auto& /*positions*/) { return {}; }

  struct Embed {
    Table<T, M> tokens;
    Table<T, M> places;

    Embed(const M& mesh, const Settings& model)
        : tokens(mesh, Matrix{model.vocabulary, model.hidden}),
          places(mesh, Matrix{model.max_positions, model.hidden}) {}

    // The sum of two Partial values is Partial, so a single reduction serves both lookups.
    auto operator()(const auto& ids, const auto& positions) const {
      return cast<Embedded<T, A>>(tokens(ids)) + cast<Embedded<T, A>>(places(positions));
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

  using Layers = ResidualBlock<A, Norm, SelfAttention<T, dyn, M, tp, N>, GeluMlp<T, dyn, dyn, M, tp>>;

  struct Block : Layers {
    using Layers::attention_norm, Layers::attention, Layers::mlp_norm, Layers::mlp;

    Block(const M& mesh, const Settings& model, Index layer)
        : Layers{.attention_norm{mesh, Vector{model.hidden}, model.norm_eps},
                 .attention{mesh, attention_options(model, layer)},
                 .mlp_norm{mesh, Vector{model.hidden}, model.norm_eps},
                 .mlp{mesh, Matrix{model.hidden, model.ffn}, WithBias::yes,
                      model.activation == Activation::gelu_erf ? GeluForm::erf : GeluForm::tanh}} {}

    // A checkpoint stores every matrix as [in, out], and Q, K and V side by side in one. A rank reads its own heads'
    // columns from each third; splitting the stored matrix directly would give rank 0 nothing but Q.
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

  struct Head : VocabularyHead<T, M, Norm> {
    using VocabularyHead<T, M, Norm>::VocabularyHead;

    void stored(auto& file) const {
      file.tensor("ln_f.weight", this->norm.weight);
      file.tensor("ln_f.bias", this->norm.bias);
      file.head(this->scores.weight);
    }
  };
};

}  // namespace lm
