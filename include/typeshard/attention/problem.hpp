// From one rank's queries, a mask and the options, to the kernels' arguments for a block of keys.
#pragma once

#include "typeshard/attention/cpu.hpp"
#include "typeshard/attention/mask.hpp"
#include "typeshard/attention/rules.hpp"

namespace typeshard {

/// The last argument of `attention` and `ring_attention`.
struct AttentionOptions {
  /// What the scores are multiplied by; 0 stands for 1 / sqrt(head_dim).
  double scale = 0;
  /// Whether a query sees only the keys that are not after it.
  bool causal = true;
  /// A sliding window: how many tokens before and after its own a query sees; -1 for all.
  Index window_left = -1, window_right = -1;
  /// Unless this is 0, a scaled score s becomes softcap * tanh(s / softcap).
  double softcap = 0;
};

namespace detail {

inline Digest digest_of(const AttentionOptions& o) {
  return digest_of_arguments(o.scale, int{o.causal}, o.window_left, o.window_right, o.softcap);
}

[[gnu::noinline]] inline void require_options(const AttentionOptions& o, const DeviceMesh& mesh, const CallSite& site) {
  require_scale(o.scale, "attention's scale", mesh, site);
  const char* problem = nullptr;
  if (!(o.softcap == 0 || (o.softcap >= 1e-30 && o.softcap <= 1e30))) problem = "softcap is 0, or from 1e-30 to 1e30";
  if (min(o.window_left, o.window_right) < -1) problem = "window is 0 or more tokens to each side, or -1 for all";
  if (o.causal && o.window_right > 0) problem = "window_right needs causal = false";
  if (problem != nullptr) fail_on(mesh.rank().index(), site, join({"typeshard: attention's ", problem}));
}

// Of a piece that lines up with [batch, queries, kv_heads, group, keys] at its last dimension.
inline RowStrides row_strides(const Box& x) {
  const Strides steps = row_major_strides(x);
  const auto along = [&](int dim) { return (dim += x.dims - 5) >= 0 && x.extent[dim] > 1 ? steps.at[dim] : 0; };
  return {along(0), along(1), along(2), along(3)};
}

// Of a piece [batch, tokens, heads, length].
template <class T>
Heads<T> dense_heads(const TensorImpl& x) {
  const Strides steps = row_major_strides(x.box);
  return {x.as<T>(), steps.at[0], steps.at[1], steps.at[2]};
}

struct AttentionProblem {
  const TensorImpl& q;
  // Of the whole sequence, whose last tokens the queries are.
  Index all_keys;
  const AttentionOptions& options;
  const MaskState& mask;
  // In the wide type. May be null.
  const TensorImpl* bias = nullptr;

  [[gnu::noinline]] AttentionSizes sizes(Range keys, Index value_dim) const {
    namespace dim = attention_dim;
    const Index* extent = q.box.extent;
    const Index sequence = q.box.offset[dim::batch];
    const Index query = q.box.offset[dim::tokens] + all_keys - q.layout.extent[dim::tokens];
    const auto view = [&](const Index* lists) {
      Visibility seen = mask.view(lists, sequence, query, keys.offset);
      seen.left = min(options.window_left, max_elements);
      seen.right = options.causal ? 0 : min(options.window_right, max_elements);
      return seen;
    };
    const double usual_scale = 1 / __builtin_sqrt(static_cast<double>(max(extent[dim::features], 1)));
    const bool is_listed = static_cast<bool>(mask.on_device);
    return {.batch = extent[dim::batch],
            .heads = extent[dim::heads],
            .group = extent[dim::group],
            .queries = extent[dim::tokens],
            .keys = keys.extent,
            .head_dim = extent[dim::features],
            .value_dim = value_dim,
            .scale = options.scale != 0 ? options.scale : usual_scale,
            .mask = view(is_listed ? mask.on_device->as<const Index>() : nullptr),
            .mod = score_mod(keys.offset),
            .host_mask = is_listed && !mask.lists ? Visibility{} : view(is_listed ? mask.lists->at.begin() : nullptr),
            .mask_id = is_listed ? digest_of_arguments(mask.digest(), sequence, query, keys.offset) : 0,
            .is_batch_invariant = q.rank().reproducible() != nullptr};
  }

  ScoreMod score_mod(Index first_key) const {
    ScoreMod mod{options.softcap};
    if (bias != nullptr && bias->box.count > 0) {
      mod.bias = bias->data + first_key * bias->element_size();
      mod.bias_strides = row_strides(bias->box);
    }
    if (const double p = mask.dropout; p > 0) {
      const Index* at = q.box.offset;
      const Index group = q.layout.extent[attention_dim::group];
      const RowStrides heads{q.layout.extent[attention_dim::heads] * group, 0, group, 1};
      mod.dropout = {mask.seed, static_cast<Index>(p * 0x1p32), p < 1 ? 1 / (1 - p) : 0,
                     heads.offset(at[0], 0, at[2], at[3]), heads};
    }
    return mod;
  }
};

}  // namespace detail
}  // namespace typeshard
