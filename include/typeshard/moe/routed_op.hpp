// Routed experts as one step of the tape: dispatch, the fused MLP, and the way back.
#pragma once

#include <utility>

#include "typeshard/moe/dispatch.hpp"
#include "typeshard/moe/grouped_ops.hpp"

namespace typeshard::detail::compute {

struct ExpertOperands {
  const Array& x;
  const Array& ids;
  const Array& weights;
  const Array& gate_up;
  const Array& down;
  bool meshes_have_one_type;
};

inline bool have_same_ranks(const DeviceMesh& a, const DeviceMesh& b) {
  return &a.rank() == &b.rank() && a.size() == b.size() && b.lies_within(a);
}

// The operands, sliced to the tokens that this rank answers for.
struct FittedTokens {
  Array x, ids, weights;
  Layout result;
  // Of the experts' mesh, along which tokens travel.
  Mask axes = 0;
};

[[gnu::noinline]] inline FittedTokens fit_tokens(const ExpertOperands& in, const CallSite& site) {
  const DeviceMesh& mesh = enter({&in.x, &in.ids, &in.weights}, site);
  const DeviceMesh& experts = enter({&in.gate_up, &in.down}, site);
  const Layout& x = in.x->layout;
  const bool is_same = &mesh == &experts;
  // The result's type has taken axes of one name for the same axis, which matters only where tokens are replicated.
  const bool is_mistaken = in.meshes_have_one_type && axes_of(x, Placement::Kind::replicate) != 0;
  if (!is_same && (is_mistaken || !have_same_ranks(mesh, experts))) refuse_meshes(mesh, experts, site);
  const InferResult outcome =
      rules::routed_experts(x, in.ids->layout, in.weights->layout, {in.gate_up->layout, in.down->layout, 1}, is_same);
  require(outcome.status, mesh, site);

  const Mask terms = partial_axes(outcome.layout);
  const Packed tokens = pack_placements(replicated_on(outcome.layout, terms));
  const auto sliced = [&](const Array& a) { return fit(a, with_placements(a->layout, tokens), site); };
  const Mask split = shard_axes(in.gate_up->layout);
  const Mask axes = is_same ? split & ~terms : (terms != 0 ? 0 : split);
  return {sliced(in.x), sliced(in.ids), sliced(in.weights), outcome.layout, axes};
}

template <class Products>
class ExpertsGradient {
 public:
  // The uses. The first three are where FusedMlp expects them.
  enum : int { x, gate_up, down, weights, arrived, scales, pairs, by_member, by_expert };

  ExpertsGradient(DispatchPlan plan, const MlpSizes& sizes) : plan_(std::move(plan)), sizes_(sizes) {}

  void operator()(BackwardContext& pass) const {
    const CallSite& site = pass.site();
    const Array g = Products::gradient(pass);
    const Paths<typename Products::device_type, typename Products::element_type> paths{
        plan_, {plan_.exchanges() ? pass.saved(by_member) : Array()}, {pass.saved(by_expert)}, site};
    const Array fc1 = pass.saved(gate_up);
    const Array fc2 = pass.saved(down);
    const MlpGradients d = FusedMlp<Products>(*fc1, *fc2, sizes_, plan_.counts, site)
                               .backward(pass, *paths.to_experts(*pass.saved(arrived)), pass.saved(scales),
                                         *pass.saved(pairs), *paths.to_experts(*paths.send(g)));
    if (pass.wants(x)) give_local(pass, x, g->mesh, paths.from_experts(*d.x));
    if (pass.wants(weights)) give_local(pass, weights, g->mesh, paths.weights_from_experts(*d.scale));
    give_weight(pass, gate_up, *fc1, g->mesh, d.fc1);
    give_weight(pass, down, *fc2, g->mesh, d.fc2);
  }

 private:
  // On another mesh, no two ranks that hold the same weights have seen the same tokens.
  static void give_weight(BackwardContext& pass, int k, const TensorImpl& weight, const DeviceMesh& mesh,
                          const Array& piece) {
    if (&weight.mesh == &mesh || !pass.wants(k)) return give_local(pass, k, mesh, piece);
    Layout layout = dual_of(weight.layout);
    layout.dtype = piece->layout.dtype;
    pass.give(k, alias(*piece, weight.mesh, layout, weight.box));
  }

  DispatchPlan plan_;
  MlpSizes sizes_;
};

template <class Products>
[[gnu::noinline]] Array routed_experts(const ExpertOperands& in, const OverlapWork& overlap_work,
                                       const CallSite& site) {
  const FittedTokens own = fit_tokens(in, site);
  const DeviceMesh& mesh = in.x->mesh;
  const int feature_dim = rules::MlpWeights{in.gate_up->layout, in.down->layout, 1}.feature_dim();
  Dispatch<typename Products::device_type, typename Products::element_type> dispatch(*in.gate_up, feature_dim, own.axes,
                                                                                     site);
  dispatch.template run<Products>(own.x, *own.ids, *own.weights, overlap_work);

  const bool is_recorded = is_tracked(in.x) || is_tracked(in.weights) || is_tracked(in.gate_up) || is_tracked(in.down);
  const MlpSizes sizes = piece_sizes(*in.down, 1);
  const auto& paths = dispatch.paths;
  Array pairs;
  const Array rows =
      FusedMlp<Products>(*in.gate_up, *in.down, sizes, dispatch.plan.counts, site)
          .forward(*paths.to_experts(*dispatch.arrived), dispatch.scales, is_recorded ? &pairs : nullptr);
  Array y = alias(*paths.from_experts(*rows), mesh, own.result, own.x->box);
  if (!is_recorded) return y;
  recorder(mesh)->record(y,
                         {{&in.x, 0, own.x.get()},
                          {&in.gate_up, always},
                          {&in.down, always},
                          {&in.weights, 0, own.weights.get()},
                          {&dispatch.arrived, always},
                          {&dispatch.scales, always},
                          {&pairs, always},
                          {&paths.by_member.array, always},
                          {&paths.by_expert.array, always}},
                         ExpertsGradient<Products>(std::move(dispatch.plan), sizes), site);
  return y;
}

}  // namespace typeshard::detail::compute
