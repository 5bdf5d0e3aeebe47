// A whole mixture-of-experts layer: a router, routed experts and a shared expert.
#pragma once

#include <concepts>
#include <functional>
#include <utility>

#include "typeshard/moe/routed_experts.hpp"
#include "typeshard/moe/router.hpp"
#include "typeshard/moe/shared_expert.hpp"
#include "typeshard/ops/arithmetic.hpp"

namespace typeshard {
namespace detail {

// X's layout once its partial sums are reduced.
template <AnyTensor X>
struct Reduced {
  static constexpr InferResult outcome = replicated_on(Traits<X>::declared, partial_axes(Traits<X>::declared));
};

// The sum of the routed experts' result and a shared expert's partial sums along A, so that one reduction serves both.
template <AnyAxis A, AnyTensor Routed, AnyTensor Shared>
auto add_shared(const Routed& routed, const Shared& partial, SourceLocation where) {
  using M = typename Routed::mesh_type;
  if constexpr (Traits<Routed>::declared.placement[MeshTraits<M>::template index_of<A>()].is_shard()) {
    using Split = typename Build<typename Routed::element_type, M, Reduced<Routed>>::type;
    return call_binary<op::add>(where, routed, placed_like<Split>(partial, where));
  } else {
    return call_binary<op::add>(where, routed, partial);
  }
}

// Stands for the shared expert of a layer that has none.
struct NoSharedExpert {
  void parameters(auto& /*list*/) const {}
};

}  // namespace detail

/// `experts(x, router(x)) + shared(x)`, in the placements of x. The router and the shared expert lie on x's mesh, and
/// the shared expert computes while the tokens travel. It may be left out of the type, or left empty.
template <class RouterType, class Routed, class Shared = detail::NoSharedExpert>
  requires detail::AnyTensor<typename RouterType::bias_type> && detail::AnyWeight<typename Routed::gate_up_type>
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
      // A rank's collectives run in order, so the gather goes before the all-to-all that the GEMMs overlap with.
      const auto gathered = redistribute<A, Replicate>(x, where);
      decltype(shared.terms(gathered, where)) partial;
      auto run_shared = [&] { partial = shared.terms(gathered, where); };
      const auto routed =
          detail::call_experts<op::routed_experts>(experts, x, ids, weights, std::ref(run_shared), where);
      return Result(detail::placed_like<X>(detail::add_shared<A>(routed, partial, where), where));
    } else {
      detail::Reason<Inferred>::raise();
      return detail::RefusedTensor<typename X::element_type, typename X::mesh_type>();
    }
  }
};

}  // namespace typeshard
