// The residual block and the output head that all families share, as templates over their layers.
#pragma once

#include <concepts>

#include "layout.hpp"

namespace lm {

// A GPU uses tensor cores only for operands of the same 16-bit type, and batched GEMMs only for those of the same type.
template <class M>
inline constexpr bool is_on_gpu = !std::same_as<typename M::device_type, Cpu>;

// `cast`, but without a grad node if there is nothing to convert.
template <class To, class X>
auto converted(X x) {
  if constexpr (std::same_as<To, typename X::element_type>) {
    return x;
  } else {
    return cast<To>(x);
  }
}

// Attention and then an MLP, each after a norm, and each added to its input. A is the type of those two layers'
// activations. x may be wider, and then so are the norms and the residual sums, as under torch.autocast.
//
// The result has x's type, and that type decides the communication. If x is Replicate on tp, as for decoding, each of
// the two layers ends in an all-reduce. If tp splits its tokens, as for training, the norms and sums are split too, and
// each layer all-gathers and reduce-scatters.
template <class A, class Norm, class Attention, class Mlp>
struct ResidualBlock {
  Norm attention_norm;
  Attention attention;
  Norm mlp_norm;
  Mlp mlp;

  // `context` is a KV cache, or the AttentionMask of whole sequences.
  template <class X>
  X attend(const X& x, const auto& rotation, auto& context) const {
    return x + converted<typename X::element_type>(attention(converted<A>(attention_norm(x)), rotation, context));
  }

  template <class X>
  X feed_forward(const X& x) const {
    return x + converted<typename X::element_type>(mlp(converted<A>(mlp_norm(x))));
  }

  template <class X>
  X operator()(const X& x, const auto& rotation, auto& context) const {
    return feed_forward(attend(x, rotation, context));
  }

  auto make_cache(Index batch, Index capacity) const { return attention.template make_cache<A>(batch, capacity); }

  // Optimizers, FSDP and checkpoints use this list. No name or shape in it depends on the mesh.
  void parameters(auto& list) const {
    list.add("attention_norm", attention_norm);
    list.add("attention", attention);
    list.add("mlp_norm", mlp_norm);
    list.add("mlp", mlp);
  }
};

// The final norm and the LM head.
template <class T, class M, class Norm>
struct VocabularyHead {
  Norm norm;
  typename Table<T, M>::head_type scores;

  // Shares its weight with the embedding `tied`, unless that is null.
  VocabularyHead(const M& mesh, const Settings& model, const Table<T, M>* tied)
      : norm(mesh, Vector{model.hidden}, model.norm_eps),
        scores(tied != nullptr ? tied->tied_head()
                               : decltype(scores)(mesh, Matrix{model.vocabulary, model.hidden}, WithBias::no)) {}

  // The logits [batch, tokens, vocabulary] stay split along the vocabulary, which the loss and the sampler accept.
  auto operator()(const auto& x) const { return scores(norm(x)); }

  void parameters(auto& list) const {
    list.add("norm", norm);
    list.add("scores", scores);
  }
};

}  // namespace lm
