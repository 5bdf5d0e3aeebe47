// The axes that the models know, and the few types that all families share.
#pragma once

#include <typeshard/transformer.hpp>

#include "settings.hpp"

namespace lm {

using namespace typeshard;

// A model names only tp, so it runs on any mesh that has it. dp and cp split its input, and pp its parts.
struct pp : Axis<"pp"> {};
struct dp : Axis<"dp"> {};
struct cp : Axis<"cp"> {};
struct tp : Axis<"tp"> {};

using Vector = Shape<dyn>;
using Matrix = Shape<dyn, dyn>;

constexpr WithBias bias_if(bool wanted) { return wanted ? WithBias::yes : WithBias::no; }

// Looking up gives each rank's term of a sum, which the caller reduces into the placements that it wants.
template <class T, class M>
using Table = VocabParallelEmbedding<T, dyn, dyn, M, tp, Partial<>>;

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

inline RopeOptions rope_options(const RopeSettings& rope) {
  constexpr RopeScaling scalings[] = {RopeScaling::none, RopeScaling::none, RopeScaling::linear, RopeScaling::llama3,
                                      RopeScaling::yarn};
  return {.theta = rope.theta,
          .pairs = rope.interleaved ? RopePairs::adjacent : RopePairs::halves,
          .scaling = scalings[static_cast<int>(rope.kind)],
          .factor = rope.factor,
          .original_context = rope.original_positions,
          .low_freq_factor = rope.low_freq_factor,
          .high_freq_factor = rope.high_freq_factor,
          .beta_fast = rope.beta_fast,
          .beta_slow = rope.beta_slow,
          .truncate = rope.truncate,
          .attention_factor = rope.attention_factor};
}

}  // namespace lm
