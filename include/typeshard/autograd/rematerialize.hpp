// Decides which results the backward pass recomputes instead of having them saved. All ranks decide alike.
#pragma once

#include "typeshard/autograd/sums.hpp"

namespace typeshard::detail::autograd {

inline bool is_restorable(const GradNode* node) {
  return node != nullptr && (node->fsdp_hook || node->is_rematerialized);
}

// The nodes of a chain are rematerialized by recursion, and their results are all alive at once.
inline bool ends_long_chain(const GradNode* node) {
  constexpr int longest = 16;
  int length = 0;
  for (; node != nullptr && node->is_rematerialized && length < longest; node = node->edges[0].source.get()) ++length;
  return length == longest;
}

// Equal for two views of one order of ranks if they cut a tensor alike, whatever they call their axes.
inline Digest cuts_of(const Layout& layout) {
  Digest cuts = 0;
  Index stride = 1;
  for (int a = layout.axes - 1; a >= 0; stride *= layout.size[a--]) {
    const Placement& p = layout.placement[a];
    if (!p.is_shard() || layout.size[a] == 1) continue;
    cuts = mix_index(mix_index(mix_index(mix_index(cuts, p.dim), p.order), layout.size[a]), stride);
    if (const SplitRule* split = split_of(layout, a)) cuts = mix(cuts, split->digest);
  }
  return mix_index(cuts, stride);
}

inline bool stays_in_place(const TensorImpl& x, const TensorImpl& result) {
  if (&x.mesh == &result.mesh) return !communicates(x.layout, result.layout);
  return partial_axes(result.layout) == 0 && cuts_of(x.layout) == cuts_of(result.layout) &&
         x.mesh.order() == result.mesh.order();
}

// A cheap function of what is saved anyway; a gather under SavePieces; or another form of a value that is not saved,
// which saving would keep after all.
inline bool is_worth_rematerializing(const Recorded& call, const TensorImpl& result) {
  const GradFn::Kind kind = call.fn.kind;
  if (kind != GradFn::Kind::redistribute && (call.fn.rematerialize == nullptr || call.has_communicated)) return false;
  const TensorImpl& x = **call.uses[0].given;
  const GradNode* source = origin_of(x);
  // A chain of them would all be recomputed at once.
  if (kind == GradFn::Kind::operation) return source == nullptr || !source->is_rematerialized;
  if (partial_axes(x.layout) != 0) return false;
  if (kind == GradFn::Kind::redistribute && &x.mesh == &result.mesh && x.rank().gradients().saves_pieces &&
      group_size(x.layout, shard_axes(x.layout) & ~shard_axes(result.layout)) > 1) {
    return true;
  }
  return is_restorable(source) && !ends_long_chain(source) && (kind == GradFn::Kind::view || stays_in_place(x, result));
}

}  // namespace typeshard::detail::autograd
