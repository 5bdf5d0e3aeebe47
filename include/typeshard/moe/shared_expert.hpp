// The expert that every token goes through: a tensor-parallel SwiGLU MLP on the grouped path.
#pragma once

#include <concepts>

#include "typeshard/moe/expert_weights.hpp"
#include "typeshard/nn/mlp.hpp"

namespace typeshard {
namespace detail {

template <LayerElement T, Index Hidden, Index Ffn, AnyMesh M, AnyAxis A, PairLayout Pairs, AnyPrecision Precision>
struct SharedTypes {
  using Inferred = Infer<op::expert_layer<Pairs, Ffn, A>, M>;
  using Shapes = MlpShapes<Pairs, Hidden, Ffn>;
  using Weights = typename PrecisionOf<Precision>::template Pair<
      ExpertWeights<Shapes, Pairs, Shape<Hidden, Ffn>,
                    ExpertParameter<Inferred, T, typename Shapes::gate_up, M, On<A, Shard<Shapes::feature_dim>>>,
                    ExpertParameter<Inferred, T, typename Shapes::down, M, On<A, Shard<1>>>>>;
};

// The same result as op::shared_expert, from the rank-local layers one after another.
template <class Layer, AnyPrecision Precision, AnyTensor X>
auto unfused_expert(const X& x, const Layer& layer, SourceLocation where) {
  using Policy = PrecisionOf<Precision>;
  using GateUp = typename Layer::gate_up_type;
  using Inferred = Infer<op::shared_expert, X, GateUp, typename Layer::down_type>;
  using Result = typename Build<typename X::element_type, typename X::mesh_type, Inferred>::type;
  const CallSite site{"SharedExpert", where};
  const Array gate_up = array_of(Policy::operand(layer.gate_up, where));
  const Array down = array_of(Policy::operand(layer.down, where));
  const DeviceMesh& mesh = enter({&array_of(x), &gate_up, &down}, site);
  const TensorImpl& input = *array_of(x);
  using Op = OperationIn<Precision, op::shared_expert>;
  if constexpr (requires { Op::check_blocks; }) require(Op::check_blocks(gate_up->layout, down->layout), mesh, site);
  require(Op::rule(input.layout, gate_up->layout, down->layout).status, mesh, site);
  const auto [hidden, features, out, block] = mlp_sizes(input, *down, 0);
  const Index rows = token_count(input);
  using Stack = LocalShape<dyn, dyn, dyn>;
  using T = typename GateUp::element_type;
  GroupedLinear<T, dyn, dyn, typename X::device_type, typename Layer::pairs_type, Precision> fc1;
  GroupedLinear<T, dyn, dyn, typename X::device_type, Halves, Precision> fc2;
  fc1.weight = Policy::stacked(layer.gate_up, Stack{1, 2 * features, hidden}, where);
  fc2.weight = Policy::stacked(layer.down, Stack{1, out, features}, where);
  const GroupedMlp mlp(fc1, fc2, Unfused{}, where);
  const auto piece = to_local(x, where);
  const auto partial = mlp(reshape(piece, LocalShape<dyn, dyn>{rows, hidden}, where), {&rows, 1}, NoScale{}, where);
  const auto shape = x.shape(where);
  const TensorSpec spec{mesh, input.layout.dtype, extents_of(shape), packed<Inferred>};
  return Result(make_from_local(spec, array_of(reshape(partial, piece.shape(where), where)), site));
}

}  // namespace detail

/// `down(silu(gate(x)) * up(x))` on x [tokens..., Hidden], with `Ffn` split along axis `A`, which is the only one that
/// it communicates on. The output has the input's placements: Replicate there costs one all-reduce, and split tokens
/// one all-gather and one reduce-scatter. Built from its two weights, or at random from sizes [hidden, ffn].
template <detail::LayerElement T, Index Hidden, Index Ffn, detail::AnyMesh M, detail::AnyAxis A,
          detail::PairLayout Pairs = Halves, detail::MlpPath Path = Fused,
          detail::AnyPrecision Precision = FullPrecision>
  requires detail::TakesPrecision<T, Precision>
class SharedExpert : public detail::SharedTypes<T, Hidden, Ffn, M, A, Pairs, Precision>::Weights {
  using Types = detail::SharedTypes<T, Hidden, Ffn, M, A, Pairs, Precision>;
  using Base = typename Types::Weights;
  using Checked = decltype(detail::Reason<typename Types::Inferred>::raise());

 public:
  using axis_type = A;
  static constexpr bool is_fused = std::same_as<Path, Fused>;

  using Base::Base;

  template <detail::AnyTensor X>
  auto operator()(const X& x, detail::SourceLocation where = {}) const {
    using Inferred = detail::Infer<op::column_parallel<A>, X, typename Base::gate_up_type>;
    if constexpr (Inferred::ok) {
      return detail::placed_like<X>(terms(redistribute<A, Replicate>(x, where), where), where);
    } else {
      detail::Reason<Inferred>::raise();
      return detail::RefusedTensor<typename X::element_type, M>();
    }
  }

  /// The part between the collectives: from an x that is Replicate along `A` to a result that is Partial there.
  template <detail::AnyTensor X>
  auto terms(const X& x, detail::SourceLocation where = {}) const {
    using Op = detail::OperationIn<Precision, op::shared_expert>;
    using Inferred = detail::Infer<Op, X, decltype(this->gate_up), decltype(this->down)>;
    if constexpr (Inferred::ok) {
      using Result = typename detail::Build<typename X::element_type, M, Inferred>::type;
      if (described(array_of(x), {Op::name, where}).rank().reproducible() != nullptr) {
        return Result(detail::Array(array_of(linear_terms(x, where))));
      }
    }
    if constexpr (is_fused || !Inferred::ok) {
      return fused_terms(x, where);
    } else if constexpr (!Element<T>) {
      return linear_terms(x, where);
    } else {
      return detail::unfused_expert<Base, Precision>(x, *this, where);
    }
  }

 private:
  template <detail::AnyTensor X>
  auto fused_terms(const X& x, detail::SourceLocation where) const {
    using Op = detail::OperationIn<Precision, op::shared_expert>;
    using Policy = detail::PrecisionOf<detail::PrecisionWith<T, Precision>>;
    return detail::call_op<detail::Infer<Op, X, decltype(this->gate_up), decltype(this->down)>>(
        where, Op{}, x, Policy::operand(this->gate_up, where),
        Policy::operand(this->down, where, detail::down_inputs<Pairs>), detail::scale_operand<X>(NoScale{}));
  }

  // `linear` can sum over split features in reproducible mode, where the fused operation would gather its weights.
  template <detail::AnyTensor X>
  auto linear_terms(const X& x, detail::SourceLocation where) const {
    if constexpr (std::same_as<Precision, FullPrecision>) {
      return linear<detail::down_inputs<Pairs>>(swiglu(linear(x, this->gate_up, where), where), this->down, where);
    } else {
      return fused_terms(x, where);
    }
  }
};

}  // namespace typeshard
