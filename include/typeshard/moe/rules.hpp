// The placement rules of grouped MLPs, routers and experts.
#pragma once

#include "typeshard/ops/linear.hpp"

namespace typeshard::detail::rules {

constexpr Status same_extent(const Layout& a, int dim, const Layout& b, int other) {
  if (may_equal(a.extent[dim], b.extent[other])) return {};
  return {rule::different_extents,
          {{Label::dimension, dim}, {Label::extent, a.extent[dim]}, {Label::other_extent, b.extent[other]}}};
}

// Rank-local: x [rows, in] and w [groups, out, in] give [rows, out].
constexpr InferResult grouped_linear(const Layout& x, const Layout& w) {
  if (x.dims != 2) return refuse_dims(x, 2);
  return linear(x, with_shape(w, w.dtype, {2, {w.extent[1], w.extent[2]}}), nullptr, 1).outcome;
}

// Weights [groups, out, in].
constexpr Status grouped_mlp(const Layout& fc1, const Layout& fc2) {
  const Index pairs = fc2.extent[2] == dyn ? dyn : 2 * fc2.extent[2];
  if (!may_equal(fc1.extent[1], pairs))
    return {rule::gate_up_width, {{Label::given, fc1.extent[1]}, {Label::expected, pairs}}};
  return same_extent(fc1, 0, fc2, 0);
}

constexpr Status group_counts(const Index* counts, Index given, Index groups, Index rows) {
  if (given != groups) return {rule::group_counts, {{Label::given, given}, {Label::expected, groups}}};
  Index total = 0;
  for (Index g = 0; g < groups; total += counts[g++]) {
    if (counts[g] < 0 || counts[g] > rows - total) {
      return {rule::group_counts, {{Label::start, total}, {Label::given, counts[g]}, {Label::extent, rows}}};
    }
  }
  return total == rows ? Status{} : Status{rule::group_counts, {{Label::given, total}, {Label::expected, rows}}};
}

// A `block` of 0 stands for two halves.
constexpr Status whole_blocks(Index features, Index block) {
  if (features == dyn || block == 0 || features % block == 0) return {};
  return {rule::pair_blocks, {{Label::extent, features}, {Label::expected, block}}};
}

// `scale` is null if there is none.
constexpr Status row_scales(const Layout& x, const Layout* scale) {
  if (scale == nullptr) return {};
  if (scale->dims != 1) return {rule::row_scales, {{Label::dimensions, scale->dims}, {Label::expected, 1}}};
  if (!may_equal(scale->extent[0], x.extent[0])) {
    return {rule::row_scales, {{Label::given, scale->extent[0]}, {Label::expected, x.extent[0]}}};
  }
  return scale->dtype == wide_type(x.dtype) ? Status{} : refuse_elements(scale->dtype, wide_type(x.dtype));
}

// Rank-local: x [rows, 2 * features] gives [rows, features].
constexpr InferResult scaled_swiglu(const Layout& x, const Layout* scale, Index block) {
  if (x.axes > 0) return Status{rule::global_for_local};
  if (x.dims != 2) return refuse_dims(x, 2);
  if (!is_floating(x.dtype)) return refuse_integer(x.dtype);
  if (const Status v = whole_blocks(x.extent[1], 2 * max(block, 1)); !v.ok()) return v;
  if (const Status v = row_scales(x, scale); !v.ok()) return v;
  return with_shape(x, x.dtype, {2, {x.extent[0], x.extent[1] == dyn ? dyn : x.extent[1] / 2}});
}

// Rank-local: x [rows, in], FC1 [groups, 2 * features, in] and FC2 [groups, out, features] give [rows, out].
constexpr InferResult fused_mlp(const Layout& x, const Layout& fc1, const Layout& fc2, const Layout* scale,
                                Index block) {
  const InferResult pairs = grouped_linear(x, fc1);
  if (!pairs.ok()) return pairs;
  if (fc1.dtype != fc2.dtype) return refuse_elements(fc1.dtype, fc2.dtype);
  const InferResult gated = scaled_swiglu(pairs.layout, scale, block);
  return gated.ok() ? grouped_linear(gated.layout, fc2) : gated;
}

// x [tokens..., features] of whole rows, which are not partial sums.
constexpr Status token_rows(const Layout& x) {
  if (x.dims < 2) return refuse_dims(x, 2);
  if (!is_floating(x.dtype)) return refuse_integer(x.dtype);
  if (const Mask axes = partial_axes(x); axes != 0)
    return refuse_placement(rule::partial_not_linear, x, first_of(axes));
  const Mask cutting = axes_splitting(x, bit(x.dims - 1));
  return cutting == 0 ? Status{} : refuse_placement(rule::needs_whole_dimension, x, first_of(cutting));
}

constexpr Layout with_last(Layout x, DType dtype, Index extent) {
  x.dtype = dtype;
  x.extent[x.dims - 1] = extent;
  return x;
}

// Whether y [tokens..., any] has x's tokens, in the same placements.
constexpr Status same_tokens(const Layout& x, const Layout& y) {
  if (y.dims != x.dims) return refuse_dims(y, x.dims);
  for (int d = 0; d + 1 < x.dims; ++d) {
    if (const Status v = same_extent(y, d, x, d); !v.ok()) return v;
  }
  for (int a = 0; a < x.axes; ++a) {
    if (x.placement[a] != y.placement[a]) return refuse_placements(rule::placements_conflict, x, y, a);
  }
  return {};
}

// After `lead` dimensions of experts: gate_up [2, F, hidden] and down [hidden, F], or, with the pairs interleaved,
// [F / B, 2, B, hidden] and [hidden, F / B, B].
struct MlpWeights {
  const Layout& gate_up;
  const Layout& down;
  int lead;

  constexpr bool is_interleaved() const { return gate_up.dims == lead + 4; }
  // The one that tensor parallelism splits.
  constexpr int feature_dim() const { return is_interleaved() ? lead : lead + 1; }

  constexpr Status check_input(const Layout& x) const {
    if (const Status v = token_rows(x); !v.ok()) return v;
    if (!mixes(x.dtype, gate_up.dtype)) return refuse_elements(x.dtype, gate_up.dtype);
    Status v = same_extent(x, x.dims - 1, gate_up, gate_up.dims - 1);
    if (v.ok()) v = same_extent(down, lead, gate_up, gate_up.dims - 1);
    if (v.ok()) v = same_extent(down, lead + 1, gate_up, feature_dim());
    return v.ok() && lead > 0 ? same_extent(down, 0, gate_up, 0) : v;
  }
};

// x is Replicate along the axes that split the features, and the result is Partial there.
constexpr InferResult shared_expert(const Layout& x, const MlpWeights& w) {
  if (const Status v = w.check_input(x); !v.ok()) return v;
  const Mask both = shard_axes(x) & shard_axes(w.gate_up);
  if (both != 0) return refuse_placements(rule::placements_conflict, x, w.gate_up, first_of(both));
  return summed_on(x, shard_axes(w.gate_up));
}

// Ranks that hold the same tokens and different weights each give a partial sum. Where the weights lie on another mesh,
// that is known only if all ranks are such; otherwise ranks that hold the same tokens share them out.
constexpr InferResult routed_experts(const Layout& x, const Layout& ids, const Layout& weights, const MlpWeights& w,
                                     bool is_same_mesh) {
  Status v = w.check_input(x);
  if (v.ok() && is_floating(ids.dtype)) v = refuse_floating(ids.dtype);
  if (v.ok() && ids.dtype != DType::i64) v = refuse_elements(ids.dtype, DType::i64);
  if (v.ok() && weights.dtype != wide_type(x.dtype)) v = refuse_elements(weights.dtype, wide_type(x.dtype));
  if (v.ok()) v = same_tokens(x, ids);
  if (v.ok()) v = same_tokens(x, weights);
  if (v.ok()) v = same_extent(weights, x.dims - 1, ids, x.dims - 1);
  if (!v.ok()) return v;

  const Mask replicas = axes_of(x, Placement::Kind::replicate);
  if (is_same_mesh) return summed_on(x, replicas & shard_axes(w.gate_up));
  if (shard_axes(x) == 0 && axes_of(w.gate_up, Placement::Kind::replicate) == 0) return summed_on(x, replicas);
  Layout result = x;
  for (int a = 0; a < x.axes; ++a) {
    if (has(replicas, a)) split_innermost(result, a, x.dims - 2);
  }
  return result;
}

}  // namespace typeshard::detail::rules
