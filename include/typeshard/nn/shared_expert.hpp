// The expert that every token goes through: a tensor-parallel SwiGLU MLP on the grouped path.
#pragma once

#include <concepts>

#include "typeshard/nn/expert_weights.hpp"
#include "typeshard/nn/grouped.hpp"
#include "typeshard/nn/mlp.hpp"

namespace typeshard {
namespace detail {

template <>
struct Definition<op::shared_expert> : Operation<op::shared_expert> {
  static constexpr const char* name = "SharedExpert";
  static constexpr Outcome rule(const Layout& x, const Layout& gate_up, const Layout& down) {
    return rules::shared_expert(x, {gate_up, down, 0});
  }
  template <class D, class X, class W>
  static Array run(const Invocation& call, const Typed<D, X>& x, const Typed<D, W>& gate_up, const Typed<D, W>& down) {
    return compute::shared_expert<compute::PlainProducts<D, X, W>>(x.array, gate_up.array, down.array, call);
  }
};

template <Element T, Index Hidden, Index Ffn, AnyMesh M, AnyAxis A, PairLayout Pairs>
struct SharedTypes {
  using Judged = Judgement<op::expert_layer<Pairs, Ffn, A>, M>;
  using Shapes = MlpShapes<Pairs, Hidden, Ffn>;
  using Weights =
      ExpertWeights<Shapes, Pairs, Shape<Hidden, Ffn>,
                    ExpertParameter<Judged, T, typename Shapes::gate_up, M, On<A, Shard<Shapes::feature_dim>>>,
                    ExpertParameter<Judged, T, typename Shapes::down, M, On<A, Shard<1>>>>;
};

// The same result as op::shared_expert, from the rank-local layers one after another.
template <PairLayout Pairs, AnyTensor X, AnyTensor GateUp, AnyTensor Down>
auto unfused_expert(const X& x, const GateUp& gate_up, const Down& down, Where where) {
  using Judged = Judgement<op::shared_expert, X, GateUp, Down>;
  using Result = typename Build<typename X::element_type, typename X::mesh_type, Judged>::type;
  const Site site{"SharedExpert", where};
  const Arrangement& mesh = enter({&array_of(x), &array_of(gate_up), &array_of(down)}, site);
  const Node& input = *array_of(x);
  require(rules::shared_expert(input.layout, {array_of(gate_up)->layout, array_of(down)->layout, 0}).verdict, mesh,
          site);

  const auto [hidden, features, out, block] = compute::piece_sizes(*array_of(down), 0);
  const Index rows = compute::token_count(input);
  using Stack = LocalShape<dyn, dyn, dyn>;
  using Fc1 = GroupedLinear<typename GateUp::element_type, dyn, dyn, typename X::device_type, Pairs>;
  const GroupedMlp mlp(Fc1(reshape(to_local(gate_up, where), Stack{1, 2 * features, hidden}, where)),
                       GroupedLinear(reshape(to_local(down, where), Stack{1, out, features}, where)), Unfused{}, where);
  const auto piece = to_local(x, where);
  const auto term = mlp(reshape(piece, LocalShape<dyn, dyn>{rows, hidden}, where), {&rows, 1}, NoScale{}, where);
  const Blueprint plan{mesh, input.layout.dtype, x.shape(where).extents(), packed<Judged>};
  return Result(make_from_local(plan, array_of(reshape(term, piece.shape(where), where)), site));
}

}  // namespace detail

/// `down(silu(gate(x)) * up(x))` on x [tokens..., Hidden], with `Ffn` split along axis `A`, which is the only one that
/// it communicates on. The output has the input's placements: Replicate there costs one all-reduce, and split tokens
/// one all-gather and one reduce-scatter. Built from its two weights, or at random from sizes [hidden, ffn].
template <Element T, Index Hidden, Index Ffn, detail::AnyMesh M, detail::AnyAxis A, detail::PairLayout Pairs = Halves,
          detail::MlpPath Path = Fused>
class SharedExpert : public detail::SharedTypes<T, Hidden, Ffn, M, A, Pairs>::Weights {
  using Types = detail::SharedTypes<T, Hidden, Ffn, M, A, Pairs>;
  using Base = typename Types::Weights;
  using Checked = decltype(detail::Reason<typename Types::Judged>::raise());

 public:
  using axis = A;
  static constexpr bool is_fused = std::same_as<Path, Fused>;

  using Base::Base;

  template <detail::AnyTensor X>
  auto operator()(const X& x, detail::Where where = detail::Where::here()) const {
    using Judged = detail::Judgement<op::column_parallel<A>, X, typename Base::gate_up_type>;
    if constexpr (Judged::ok) {
      return detail::placed_like<X>(terms(redistribute<A, Replicate>(x, where), where), where);
    } else {
      detail::Reason<Judged>::raise();
      return detail::RefusedTensor<typename X::element_type, M>();
    }
  }

  /// The part between the collectives: from an x that is Replicate along `A` to a result that is Partial there.
  template <detail::AnyTensor X>
  auto terms(const X& x, detail::Where where = detail::Where::here()) const {
    if constexpr (is_fused || !allowed<op::shared_expert, X, typename Base::gate_up_type, typename Base::down_type>) {
      return detail::perform<op::shared_expert>(where, x, this->gate_up, this->down);
    } else {
      return detail::unfused_expert<Pairs>(x, this->gate_up, this->down, where);
    }
  }
};

}  // namespace typeshard
