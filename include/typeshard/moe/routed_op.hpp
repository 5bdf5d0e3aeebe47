// Routed experts as one operation: dispatch, the fused MLP, and the way back.
#pragma once

#include <optional>
#include <utility>

#include "typeshard/moe/dispatch.hpp"
#include "typeshard/moe/grouped_ops.hpp"

namespace typeshard {
namespace detail {

// Whether the tokens lie on the experts' own mesh. Throws unless the two have the same ranks.
[[gnu::noinline]] inline bool lies_with_experts(const Array& x, const Array& gate_up, const Array& down,
                                                bool meshes_have_one_type, const CallSite& site) {
  const DeviceMesh& mesh = described(x, site).mesh;
  const DeviceMesh& experts = described(gate_up, site).mesh;
  if (&described(down, site).mesh != &experts) refuse_meshes(experts, down->mesh, site);
  if (&mesh == &experts) return true;
  // The result's type has taken axes of one name for the same axis, which matters only where tokens are replicated.
  const bool is_mistaken = meshes_have_one_type && axes_of(x->layout, Placement::Kind::replicate) != 0;
  const bool has_same_ranks =
      &mesh.rank() == &experts.rank() && mesh.size() == experts.size() && experts.lies_within(mesh);
  if (is_mistaken || !has_same_ranks) refuse_meshes(mesh, experts, site);
  return false;
}

template <class Gemm>
struct RoutedExpertsOp {
  static constexpr const char* name = "RoutedExperts";
  static constexpr int fc1 = 3, fc2 = 4, lead = 1;
  static constexpr OpTraits traits{.second_mesh = bit(fc1) | bit(fc2), .partial_gradient = Gemm::partial_gradient};
  template <class Other>
  using with_gemm = RoutedExpertsOp<Other>;

  bool is_same_mesh;
  OverlapWork overlap_work;
  // `forward` leaves this for `backward`.
  mutable std::optional<DispatchPlan> plan{};

  template <AnyTensor X, AnyTensor Ids, AnyTensor Weights, AnyTensor GateUp, AnyTensor Down>
  static constexpr InferResult infer() {
    if (Traits<GateUp>::is_refused) return Status{already_refused};
    if (const Status status = check_operands<X, Ids, Weights>(); !status.ok()) return status;
    if (!MeshTensor<X>) return Status{rule::local_with_global};
    if (!std::same_as<typename X::device_type, typename GateUp::device_type>) return Status{rule::different_devices};
    return rules::routed_experts(Traits<X>::declared, Traits<Ids>::declared, Traits<Weights>::declared,
                                 {Traits<GateUp>::declared, Traits<Down>::declared, 1},
                                 std::same_as<typename Traits<X>::mesh, typename Traits<GateUp>::mesh>);
  }

  InferResult rule(const Layout& x, const Layout& ids, const Layout& weights, const Layout& gate_up,
                   const Layout& down) const {
    return rules::routed_experts(x, ids, weights, {gate_up, down, lead}, is_same_mesh);
  }
  static Digest digest(const OpCall& /*call*/) { return 0; }

  template <Device D, Floating X, Integer Id, class W>
  auto forward(const Context<D>& ctx, Out<X> y, In<X> x, In<Id> /*ids*/, In<Wide<X>> /*weights*/, In<W> gate_up,
               In<W> down) const {
    // The first three operands are sliced to the tokens that this rank answers for.
    OpCall& call = *ctx->call;
    const Mask terms = partial_axes(y->layout);
    for (int k = 0; k < fc1; ++k)
      call.slice(k, with_placements(call.given(k)->layout, pack_placements(replicated_on(y->layout, terms))));
    // Tokens travel along these axes of the experts' mesh.
    const Mask axes = is_same_mesh || terms == 0 ? shard_axes(gate_up->layout) & ~terms : 0;
    Dispatch<D, X> dispatch(*gate_up, rules::MlpWeights{gate_up->layout, down->layout, lead}.feature_dim(), axes,
                            ctx->site);
    dispatch.template run<Gemm>(call.operand(0), *call.operand(1), *call.operand(2), overlap_work);

    const Paths<D, X>& paths = dispatch.paths;
    const FusedMlp<D, Gemm, X, W> mlp(*gate_up, *down, mlp_sizes(*x, *down, lead), dispatch.plan.counts, ctx->site);
    Array pairs;
    const Array rows =
        mlp.forward(*paths.to_experts(*dispatch.arrived), dispatch.scales, call.is_recorded() ? &pairs : nullptr);
    share_memory(*y, *paths.from_experts(*rows), ctx->site);
    plan = std::move(dispatch.plan);
    return ctx.save_for_backward(gate_up, down, dispatch.arrived, dispatch.scales, pairs, paths.by_member.array,
                                 paths.by_expert.array);
  }

  template <Device D, Floating X, class W>
  void backward(const Context<D>& ctx, In<X> dy, In<W> gate_up, In<W> down, const Array& arrived, const Array& scales,
                const Array& pairs, const Array& by_member, const Array& by_expert) const {
    BackwardContext& grad = *ctx->grad;
    const Paths<D, X> paths{*plan, {by_member}, {by_expert}, ctx->site};
    const FusedMlp<D, Gemm, X, W> mlp(*gate_up, *down, mlp_sizes(*dy, *down, lead), plan->counts, ctx->site);
    const Array d_rows = paths.to_experts(*paths.send(array_of(dy)));
    const MlpGradients d = mlp.backward(grad, fc1, *paths.to_experts(*arrived), scales, *pairs, *d_rows);
    if (grad.needs_gradient(0)) grad.accumulate_piece(0, paths.from_experts(*d.x));
    if (grad.needs_gradient(2)) grad.accumulate_piece(2, paths.weights_from_experts(*d.scale));
    accumulate_weight(grad, fc1, *gate_up, d.fc1);
    accumulate_weight(grad, fc2, *down, d.fc2);
  }

  // On another mesh, no two ranks that hold the same weights have seen the same tokens.
  void accumulate_weight(BackwardContext& grad, int k, const TensorImpl& weight, const Array& piece) const {
    if (is_same_mesh || !piece) return grad.accumulate_piece(k, piece);
    grad.accumulate(k, alias(*piece, weight.mesh, as_type(dual_of(weight.layout), piece->layout.dtype), weight.box));
  }
};

}  // namespace detail

namespace op {

/// Input, experts, weights, gate_up, down.
struct routed_experts : RoutedExpertsOp<DefaultGemm> {};

}  // namespace op
}  // namespace typeshard
