// The operations on groups of rows that need no communication: a grouped product, scaled SwiGLU, and MLPs of those.
#pragma once

#include <utility>
#include <vector>

#include "typeshard/moe/fused_mlp.hpp"
#include "typeshard/moe/rules.hpp"

namespace typeshard::detail::compute {

inline const Layout* layout_if(const Array* x) { return x != nullptr ? &(*x)->layout : nullptr; }

inline GroupWeights group_weights(const TensorImpl& w) { return {w, w.layout.extent[1], w.layout.extent[2]}; }

inline void require_counts(Counts counts, const TensorImpl& x, const TensorImpl& w, const CallSite& site) {
  require(rules::group_counts(counts.data(), std::ssize(counts), w.layout.extent[0], x.layout.extent[0]), x.mesh, site);
  check_arguments(x.mesh, {hash_bytes(counts.data(), static_cast<Index>(counts.size_bytes()))}, site);
}

// Rank-local. x [rows, in] holds `counts[g]` rows for each group g of w [groups, out, in], one group after another.
template <class Products>
[[gnu::noinline]] Array grouped_linear(const Array& x, const Array& w, Counts counts, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x, &w}, site);
  require(rules::grouped_linear(x->layout, w->layout).status, mesh, site);
  require_counts(counts, *x, *w, site);
  Array y = GroupedProducts<Products>(group_weights(*w), counts, site).forward(*x);
  if constexpr (Floating<typename Products::element_type>) {
    if (!is_tracked(x) && !is_tracked(w)) return y;
    const auto backward = [rows = std::vector<Index>(counts.begin(), counts.end())](BackwardContext& pass) {
      const Array g = Products::gradient(pass);
      const Array weight = pass.saved(1);
      const GroupedProducts<Products> products(group_weights(*weight), rows, pass.site());
      if (pass.wants(0)) pass.give_piece(0, products.input_gradient(*g));
      if (pass.wants(1)) pass.give_piece(1, products.weight_gradient(*g, *pass.saved(0)));
    };
    recorder(mesh)->record(y, {{&x, bit(1)}, {&w, always}}, backward, site);
  }
  return y;
}

// Rank-local. `scale` may be null.
template <Device D, Floating X>
[[gnu::noinline]] Array scaled_swiglu(const Array& x, const Array* scale, Index block, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x, scale}, site);
  require(rules::scaled_swiglu(x->layout, layout_if(scale), block).status, mesh, site);
  const Gating<D, X> gating{x->layout.extent[1] / 2, block};
  Array y = gating.forward(*x, scale != nullptr ? *scale : Array(), site);
  if (Tape* tape = recorder(mesh)) {
    const auto backward = [gating, is_scaled = scale != nullptr](BackwardContext& pass) {
      const auto [d_pairs, d_scale] =
          gating.backward(*pass.saved(0), is_scaled ? pass.saved(1) : Array(), *pass.gradient(), pass.site());
      pass.give_piece(0, d_pairs);
      if (is_scaled) pass.give_piece(1, d_scale);
    };
    tape->record(y, {{&x, always}, {scale, always}}, backward, site);
  }
  return y;
}

// Runs an MLP whose operands have been accepted, as one step of the tape. `result` lies on x's mesh.
template <class Products>
Array run_mlp(const Array& x, const Array& fc1, const Array& fc2, const Array* scale, const MlpSizes& sizes,
              Counts counts, const Layout& result, const CallSite& site) {
  const DeviceMesh& mesh = x->mesh;
  const bool is_recorded =
      is_tracked(x) || is_tracked(fc1) || is_tracked(fc2) || (scale != nullptr && is_tracked(*scale));
  Array pairs;
  const Array rows = FusedMlp<Products>(*fc1, *fc2, sizes, counts, site)
                         .forward(*x, scale != nullptr ? *scale : Array(), is_recorded ? &pairs : nullptr);
  Array y = alias(*rows, mesh, result, own_box(mesh, result));
  if (!is_recorded) return y;
  const auto backward = [sizes, is_scaled = scale != nullptr,
                         groups = std::vector<Index>(counts.begin(), counts.end())](BackwardContext& pass) {
    const Array g = Products::gradient(pass);
    const Array first = pass.saved(1);
    const Array second = pass.saved(2);
    const MlpGradients d = FusedMlp<Products>(*first, *second, sizes, groups, pass.site())
                               .backward(pass, *pass.saved(0), is_scaled ? pass.saved(3) : Array(), *pass.saved(4), *g);
    int k = 0;
    for (const Array* piece : {&d.x, &d.fc1, &d.fc2, &d.scale}) give_local(pass, k++, g->mesh, *piece);
  };
  recorder(mesh)->record(y, {{&x, always}, {&fc1, always}, {&fc2, always}, {scale, always}, {&pairs, always}}, backward,
                         site);
  return y;
}

// Rank-local. `scale` may be null.
template <class Products>
[[gnu::noinline]] Array fused_mlp(const Array& x, const Array& fc1, const Array& fc2, const Array* scale, Counts counts,
                                  Index block, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x, &fc1, &fc2, scale}, site);
  require(rules::grouped_mlp(fc1->layout, fc2->layout), mesh, site);
  const InferResult outcome = rules::fused_mlp(x->layout, fc1->layout, fc2->layout, layout_if(scale), block);
  require(outcome.status, mesh, site);
  require_counts(counts, *x, *fc1, site);
  const MlpSizes sizes{x->layout.extent[1], fc2->layout.extent[2], fc2->layout.extent[1], block};
  return run_mlp<Products>(x, fc1, fc2, scale, sizes, counts, outcome.layout, site);
}

// Of this rank's piece of weights that lie as rules::MlpWeights says.
inline MlpSizes piece_sizes(const TensorImpl& down, int lead) {
  const Box& box = down.box;
  const Index hidden = box.extent[lead];
  return {hidden, product(box.extent, lead + 1, box.dims), hidden, box.dims == lead + 3 ? box.extent[lead + 2] : 0};
}

inline Index token_count(const TensorImpl& x) { return product(x.box.extent, 0, x.box.dims - 1); }

// All of this rank's tokens are one group.
template <class Products>
[[gnu::noinline]] Array shared_expert(const Array& x, const Array& gate_up, const Array& down, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x, &gate_up, &down}, site);
  const InferResult outcome = rules::shared_expert(x->layout, {gate_up->layout, down->layout, 0});
  require(outcome.status, mesh, site);
  const Index tokens = token_count(*x);
  return run_mlp<Products>(x, gate_up, down, nullptr, piece_sizes(*down, 0), Counts(&tokens, 1), outcome.layout, site);
}

}  // namespace typeshard::detail::compute
