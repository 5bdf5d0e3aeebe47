// Routed experts: dispatch, the fused MLP and combine as one operation, and the layer that holds their weights.
#pragma once

#include <concepts>
#include <optional>
#include <type_traits>
#include <utility>

#include "typeshard/moe/dispatch.hpp"
#include "typeshard/moe/expert_weights.hpp"

namespace typeshard {
namespace detail {

// Whether the tokens lie on the experts' own mesh. Throws unless the two have the same ranks.
[[gnu::noinline]] inline bool is_on_experts_mesh(const Array& x, const Array& gate_up, const Array& down,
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
  static constexpr OpTraits traits{
      .second_mesh = bit(fc1) | bit(fc2), .takes_any_split = true, .partial_gradient = Gemm::partial_gradient};
  template <class Other>
  using with_gemm = RoutedExpertsOp<Other>;

  bool is_same_mesh;
  OverlapWork overlap_work;
  // `forward` leaves this for `backward`.
  mutable std::optional<DispatchPlan> plan{};

  template <AnyTensor X, AnyTensor Ids, AnyTensor Weights, AnyWeight GateUp, AnyWeight Down>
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
    OpCall& call = *ctx->call;
    if (Reproducible* mode = ctx->rank().reproducible()) {
      if (!std::same_as<Gemm, DefaultGemm>) refuse_as_irreproducible(ctx->rank(), ctx->site, "routed experts in MXFP8");
      if (overlap_work) overlap_work();
      Array kept[5];
      mode->experts_forward(call, kept, GroupedProducts<D, Gemm, X, W>::reproducible_gemm);
      return ctx.save_for_backward(ctx->template ref<const W>(call.operand(fc1)),
                                   ctx->template ref<const W>(call.operand(fc2)), kept[0], kept[1], kept[2], kept[3],
                                   kept[4]);
    }
    // The first three operands are sliced to the tokens that this rank is responsible for.
    const Mask partial = partial_axes(y->layout);
    for (int k = 0; k < fc1; ++k)
      call.slice(k, with_placements(call.given(k)->layout, pack_placements(replicated_on(y->layout, partial))));
    // The all-to-all runs along these axes of the experts' mesh.
    const Mask axes = is_same_mesh || partial == 0 ? shard_axes(gate_up->layout) & ~partial : 0;
    TokenDispatcher<D, X> dispatcher(*gate_up, rules::MlpWeights{gate_up->layout, down->layout, lead}.feature_dim(),
                                     axes, ctx->site);
    dispatcher.template run<Gemm>(call.operand(0), *call.operand(1), *call.operand(2), overlap_work);

    const TokenPermutations<D, X>& permutations = dispatcher.permutations;
    const FusedMlp<D, Gemm, X, W> mlp(*gate_up, *down, mlp_sizes(*x, *down, lead), dispatcher.plan.counts, ctx->site);
    Array pairs;
    const Array rows = mlp.forward(*permutations.permute_by_expert(*dispatcher.received), dispatcher.scales,
                                   call.is_recorded() ? &pairs : nullptr);
    share_memory(*y, *permutations.combine(*rows), ctx->site);
    plan = std::move(dispatcher.plan);
    return ctx.save_for_backward(gate_up, down, dispatcher.received, dispatcher.scales, pairs,
                                 permutations.by_rank.array, permutations.by_expert.array);
  }

  template <Device D, Floating X, class W>
  void backward(const Context<D>& ctx, In<X> dy, In<W> gate_up, In<W> down, const Array& received, const Array& scales,
                const Array& pairs, const Array& by_rank, const Array& by_expert) const {
    BackwardContext& grad = *ctx->grad;
    if (Reproducible* mode = ctx->rank().reproducible())
      return mode->experts_backward(grad, GroupedProducts<D, Gemm, X, W>::reproducible_gemm);
    const TokenPermutations<D, X> permutations{*plan, {by_rank}, {by_expert}, ctx->site};
    const FusedMlp<D, Gemm, X, W> mlp(*gate_up, *down, mlp_sizes(*dy, *down, lead), plan->counts, ctx->site);
    const Array d_rows = permutations.permute_by_expert(*permutations.dispatch(array_of(dy)));
    const MlpGradients d = mlp.backward(grad, fc1, *permutations.permute_by_expert(*received), scales, *pairs, *d_rows);
    if (grad.needs_gradient(0)) grad.accumulate_piece(0, permutations.combine(*d.x));
    if (grad.needs_gradient(2)) grad.accumulate_piece(2, permutations.combine_weights(*d.scale));
    accumulate_weight(grad, fc1, *gate_up, d.fc1);
    accumulate_weight(grad, fc2, *down, d.fc2);
  }

  // On another mesh, no two ranks that hold the same weights have seen the same tokens.
  void accumulate_weight(BackwardContext& grad, int k, const TensorImpl& weight, const Array& piece) const {
    if (is_same_mesh || !piece) return grad.accumulate_piece(k, piece);
    grad.accumulate(k, alias(*piece, weight.mesh, as_type(dual_of(weight.layout), piece->layout.dtype), weight.box));
  }
};

// The call of a `RoutedExperts` layer, whose operation in full precision is `Plain`.
template <class Plain, class Layer, AnyTensor X, AnyTensor Ids, AnyTensor Weights>
auto call_experts(const Layer& layer, const X& x, const Ids& ids, const Weights& weights, OverlapWork overlap_work,
                  SourceLocation where) {
  using Policy = PrecisionOf<typename Layer::precision_type>;
  using Op = OperationIn<typename Layer::precision_type, Plain>;
  const auto& gate_up = Policy::operand(layer.gate_up, where);
  const auto& down = Policy::operand(layer.down, where, down_inputs<typename Layer::pairs_type>);
  const bool is_same_mesh =
      is_on_experts_mesh(array_of(x), array_of(gate_up), array_of(down),
                         std::same_as<typename Traits<X>::mesh, typename Layer::mesh_type>, {Op::name, where});
  return call_op<Infer<Op, X, Ids, Weights, decltype(layer.gate_up), decltype(layer.down)>>(
      where, Op{{is_same_mesh, std::move(overlap_work)}}, x, ids, weights, gate_up, down);
}

template <class A>
concept AxisOrVoid = AnyAxis<A> || std::is_void_v<A>;

// `Tp` is no axis or one.
template <LayerElement T, Index Count, Index Hidden, Index Ffn, AnyMesh M, PairLayout Pairs, AnyAxis Ep, AnyAxis... Tp>
struct RoutedTypesOn {
  using Inferred = Infer<op::expert_layer<Pairs, Ffn, Ep, Tp...>, M>;
  using Shapes = MlpShapes<Pairs, Hidden, Ffn, Count>;
  using Weights =
      ExpertWeights<Shapes, Pairs, Shape<Count, Hidden, Ffn>,
                    ExpertParameter<Inferred, T, typename Shapes::gate_up, M, On<Ep, Shard<0>>,
                                    On<Tp, Shard<Shapes::feature_dim>>...>,
                    ExpertParameter<Inferred, T, typename Shapes::down, M, On<Ep, Shard<0>>, On<Tp, Shard<2>>...>>;
};

template <LayerElement T, Index Count, Index Hidden, Index Ffn, AnyMesh M, PairLayout Pairs, AnyAxis Ep, AxisOrVoid Tp>
struct RoutedTypes : RoutedTypesOn<T, Count, Hidden, Ffn, M, Pairs, Ep, Tp> {};
template <LayerElement T, Index Count, Index Hidden, Index Ffn, AnyMesh M, PairLayout Pairs, AnyAxis Ep>
struct RoutedTypes<T, Count, Hidden, Ffn, M, Pairs, Ep, void> : RoutedTypesOn<T, Count, Hidden, Ffn, M, Pairs, Ep> {};

}  // namespace detail

namespace op {

/// Input, experts, weights, gate_up, down.
struct routed_experts : RoutedExpertsOp<DefaultGemm> {};

}  // namespace op

/// `Count` SwiGLU experts on the fused path, split along axis `Ep`; with an axis `Tp`, so are their `Ffn` features.
/// Neither size need divide. Built from the two weights, or at random from sizes [experts, hidden, ffn].
template <detail::LayerElement T, Index Count, Index Hidden, Index Ffn, detail::AnyMesh M, detail::AnyAxis Ep,
          detail::AxisOrVoid Tp = void, detail::PairLayout Pairs = Halves,
          detail::AnyPrecision Precision = FullPrecision>
  requires detail::TakesPrecision<T, Precision>
class RoutedExperts : public detail::PrecisionOf<Precision>::template Pair<
                          typename detail::RoutedTypes<T, Count, Hidden, Ffn, M, Pairs, Ep, Tp>::Weights> {
  using Types = detail::RoutedTypes<T, Count, Hidden, Ffn, M, Pairs, Ep, Tp>;
  using Base = typename detail::PrecisionOf<Precision>::template Pair<typename Types::Weights>;
  using Checked = decltype(detail::Reason<typename Types::Inferred>::raise());

 public:
  using precision_type = detail::PrecisionWith<T, Precision>;
  static constexpr bool is_fused = true;

  using Base::Base;

  /// For each token of x [tokens..., Hidden], the sum of its `experts` [tokens..., k] by its `weights`; none is
  /// dropped. Tokens travel along the experts' axes that split them, once to a rank, and where they are Replicate
  /// instead the result is Partial. x may lie on another view of the same ranks.
  template <detail::AnyTensor X, detail::AnyTensor Ids, detail::AnyTensor Weights>
  auto operator()(const X& x, const Ids& experts, const Weights& weights, detail::SourceLocation where = {}) const {
    return detail::call_experts<op::routed_experts>(*this, x, experts, weights, {}, where);
  }
};

}  // namespace typeshard
