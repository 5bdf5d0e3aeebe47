// The mesh axes, and the few types that all model families share.
#pragma once

#include <type_traits>
#include <typeshard/transformer.hpp>

#include "settings.hpp"

namespace lm {

using namespace typeshard;

// A model names only tp, so it runs on any mesh that has that axis. dp and cp split its input, and pp its layers.
struct pp : Axis<"pp"> {};
struct dp : Axis<"dp"> {};
struct cp : Axis<"cp"> {};
struct tp : Axis<"tp"> {};

using Vector = Shape<dyn>;
using Matrix = Shape<dyn, dyn>;

constexpr WithBias bias_if(bool wanted) { return wanted ? WithBias::yes : WithBias::no; }

// A lookup is Partial on tp; the caller reduces it into the placements that it needs.
template <class T, class M>
using Table = VocabParallelEmbedding<T, dyn, dyn, M, tp, Partial<>>;

// Its type, for activations A. A quantised table gives float, whose terms may not be rounded.
template <class T, class A>
using Embedded = std::conditional_t<Element<T>, A, float>;

inline SelfAttentionOptions attention_options(const Settings& model, Index layer) {
  return {.hidden = model.hidden,
          .heads = model.heads,
          .kv_heads = model.kv_heads,
          .head_dim = model.head_dim,
          .qkv_bias = model.qkv_bias,
          .output_bias = model.output_bias,
          .head_norms = model.head_norms,
          .norm_eps = model.norm_eps,
          .scores = {.scale = model.attention_scale / double(model.scale_by_inverse_layer ? layer + 1 : 1)}};
}

}  // namespace lm
