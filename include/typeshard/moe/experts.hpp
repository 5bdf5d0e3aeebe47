// Routed experts, and the whole layer that they make with a router and a shared expert.
#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

#include "typeshard/moe/routed_op.hpp"
#include "typeshard/moe/router.hpp"
#include "typeshard/moe/shared_expert.hpp"
#include "typeshard/ops/arithmetic.hpp"

namespace typeshard {
namespace detail {

// The call of a `RoutedExperts` layer.
template <class Layer, AnyTensor X, AnyTensor Ids, AnyTensor Weights>
auto call_experts(const Layer& layer, const X& x, const Ids& ids, const Weights& weights, OverlapWork overlap_work,
                  SourceLocation where) {
  using Keeper = PrecisionOf<typename Layer::precision_type>;
  using Op = typename Keeper::template Operation<op::routed_experts>;
  const auto& gate_up = Keeper::operand(layer.gate_up, where);
  const auto& down = Keeper::operand(layer.down, where);
  const bool is_same_mesh =
      lies_with_experts(array_of(x), array_of(gate_up), array_of(down),
                        std::same_as<typename Traits<X>::mesh, typename Layer::mesh_type>, {Op::name, where});
  return call_op<Infer<Op, X, Ids, Weights, decltype(layer.gate_up), decltype(layer.down)>>(
      where, Op{{is_same_mesh, overlap_work}}, x, ids, weights, gate_up, down);
}

template <class A>
concept AxisOrVoid = AnyAxis<A> || std::is_void_v<A>;

// `Tp` is no axis or one.
template <Element T, Index Count, Index Hidden, Index Ffn, AnyMesh M, PairLayout Pairs, AnyAxis Ep, AnyAxis... Tp>
struct RoutedTypesOn {
  using Inferred = Infer<op::expert_layer<Pairs, Ffn, Ep, Tp...>, M>;
  using Shapes = MlpShapes<Pairs, Hidden, Ffn, Count>;
  using Weights =
      ExpertWeights<Shapes, Pairs, Shape<Count, Hidden, Ffn>,
                    ExpertParameter<Inferred, T, typename Shapes::gate_up, M, On<Ep, Shard<0>>,
                                    On<Tp, Shard<Shapes::feature_dim>>...>,
                    ExpertParameter<Inferred, T, typename Shapes::down, M, On<Ep, Shard<0>>, On<Tp, Shard<2>>...>>;
};

template <Element T, Index Count, Index Hidden, Index Ffn, AnyMesh M, PairLayout Pairs, AnyAxis Ep, AxisOrVoid Tp>
struct RoutedTypes : RoutedTypesOn<T, Count, Hidden, Ffn, M, Pairs, Ep, Tp> {};
template <Element T, Index Count, Index Hidden, Index Ffn, AnyMesh M, PairLayout Pairs, AnyAxis Ep>
struct RoutedTypes<T, Count, Hidden, Ffn, M, Pairs, Ep, void> : RoutedTypesOn<T, Count, Hidden, Ffn, M, Pairs, Ep> {};

// X's layout once its sums are finished.
template <AnyTensor X>
struct Finished {
  static constexpr InferResult outcome = replicated_on(Traits<X>::declared, partial_axes(Traits<X>::declared));
};

// The sum of the routed experts' result and a shared expert's terms along A, so that one reduction serves both.
template <AnyAxis A, AnyTensor Routed, AnyTensor Terms>
auto add_shared(const Routed& routed, const Terms& terms, SourceLocation where) {
  using M = typename Routed::mesh_type;
  if constexpr (Traits<Routed>::declared.placement[MeshTraits<M>::template index_of<A>()].is_shard()) {
    using Split = typename Build<typename Routed::element_type, M, Finished<Routed>>::type;
    return call_binary<op::add>(where, routed, placed_like<Split>(terms, where));
  } else {
    return call_binary<op::add>(where, routed, terms);
  }
}

// Stands for the shared expert of a layer that has none.
struct NoSharedExpert {
  void parameters(auto& /*list*/) const {}
};

}  // namespace detail

/// `Count` SwiGLU experts on the fused path, split along axis `Ep`; with an axis `Tp`, so are their `Ffn` features.
/// Neither size need divide. Built from the two weights, or at random from sizes [experts, hidden, ffn].
template <Element T, Index Count, Index Hidden, Index Ffn, detail::AnyMesh M, detail::AnyAxis Ep,
          detail::AxisOrVoid Tp = void, detail::PairLayout Pairs = Halves,
          detail::AnyPrecision Precision = FullPrecision>
class RoutedExperts : public detail::PrecisionOf<Precision>::template Pair<
                          typename detail::RoutedTypes<T, Count, Hidden, Ffn, M, Pairs, Ep, Tp>::Weights> {
  using Types = detail::RoutedTypes<T, Count, Hidden, Ffn, M, Pairs, Ep, Tp>;
  using Base = typename detail::PrecisionOf<Precision>::template Pair<typename Types::Weights>;
  using Checked = decltype(detail::Reason<typename Types::Inferred>::raise());

 public:
  using precision_type = Precision;
  static constexpr bool is_fused = true;

  using Base::Base;

  /// For each token of x [tokens..., Hidden], the sum of its `experts` [tokens..., k] by its `weights`; none is
  /// dropped. Tokens travel along the experts' axes that split them, once to a rank, and where they are Replicate
  /// instead the result is Partial. x may lie on another view of the same ranks.
  template <detail::AnyTensor X, detail::AnyTensor Ids, detail::AnyTensor Weights>
  auto operator()(const X& x, const Ids& experts, const Weights& weights, detail::SourceLocation where = {}) const {
    return detail::call_experts(*this, x, experts, weights, {}, where);
  }
};

/// `experts(x, router(x)) + shared(x)`, in the placements of x. The router and the shared expert lie on x's mesh, and
/// the shared expert computes while the tokens travel. It may be left out of the type, or left empty.
template <class RouterType, class Routed, class Shared = detail::NoSharedExpert>
  requires detail::AnyTensor<typename RouterType::bias_type> && detail::AnyTensor<typename Routed::gate_up_type>
class MixtureOfExperts {
  using Operation = detail::OperationIn<typename Routed::precision_type, op::routed_experts>;

 public:
  RouterType router;
  Routed experts;
  Shared shared;

  MixtureOfExperts() = default;
  MixtureOfExperts(RouterType chooser, Routed routed, Shared for_all = {})
      : router(std::move(chooser)), experts(std::move(routed)), shared(std::move(for_all)) {}

  void parameters(auto& list) const {
    list.add("router", router);
    list.add("experts", experts);
    list.add("shared", shared);
  }

  template <detail::AnyTensor X>
  auto operator()(const X& x, detail::SourceLocation where = {}) const {
    return (*this)(x, router(x, where), where);
  }

  /// With `routing = router(x)`, which the caller also wants for `balance_loss` or `expert_load`.
  template <detail::AnyTensor X, class Ids, class Weights, class All>
  auto operator()(const X& x, const Routing<Ids, Weights, All>& routing, detail::SourceLocation where = {}) const {
    using Inferred = detail::Infer<Operation, X, Ids, Weights, decltype(experts.gate_up), decltype(experts.down)>;
    if constexpr (!Inferred::ok) {
      detail::Reason<Inferred>::raise();
      return detail::RefusedTensor<typename X::element_type, typename detail::Traits<X>::mesh>();
    } else if constexpr (std::same_as<Shared, detail::NoSharedExpert>) {
      return detail::placed_like<X>(experts(x, routing.experts, routing.weights, where), where);
    } else {
      return with_shared(x, routing.experts, routing.weights, where);
    }
  }

 private:
  template <detail::AnyTensor X, detail::AnyTensor Ids, detail::AnyTensor Weights>
  auto with_shared(const X& x, const Ids& ids, const Weights& weights, detail::SourceLocation where) const {
    using A = typename Shared::axis_type;
    using Inferred = detail::Infer<op::column_parallel<A>, X, typename Shared::gate_up_type>;
    if constexpr (Inferred::ok) {
      using Result = typename detail::Canonical<X>::type;
      if (!shared.gate_up.has_value()) return Result(detail::placed_like<X>(experts(x, ids, weights, where), where));
      // A rank's collectives run in order, so the gather goes before the exchange that the products overlap with.
      using Whole = decltype(redistribute<A, Replicate>(x, where));
      struct Work {
        const Shared& layer;
        Whole input;
        detail::SourceLocation where;
        decltype(std::declval<const Shared&>().terms(std::declval<const Whole&>(),
                                                     std::declval<detail::SourceLocation>())) terms;

        static void run(void* state) {
          Work& work = *static_cast<Work*>(state);
          work.terms = work.layer.terms(work.input, work.where);
        }
      } work{shared, redistribute<A, Replicate>(x, where), where, {}};
      const auto routed = detail::call_experts(experts, x, ids, weights, {Work::run, &work}, where);
      return Result(detail::placed_like<X>(detail::add_shared<A>(routed, work.terms, where), where));
    } else {
      detail::Reason<Inferred>::raise();
      return detail::RefusedTensor<typename X::element_type, typename X::mesh_type>();
    }
  }
};

}  // namespace typeshard
