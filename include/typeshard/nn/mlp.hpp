// Tensor-parallel MLPs. The output has the input's placements: an input that is Replicate on the layer's axis costs
// one all-reduce, and one that is split along its tokens there costs one all-gather and one reduce-scatter.
#pragma once

#include <cstdint>
#include <utility>

#include "typeshard/nn/linear.hpp"
#include "typeshard/ops/swiglu_cpu.hpp"
#include "typeshard/ops/unary.hpp"

namespace typeshard {

/// Which of `gelu` and `gelu_tanh` an MLP uses.
enum class GeluForm : std::uint8_t { erf, tanh };

namespace detail {

// Gives y the placements of tensor type X.
template <AnyTensor X, AnyTensor Y>
auto placed_like(const Y& y, SourceLocation where) {
  if constexpr (Traits<Y>::is_refused) {
    return y;
  } else {
    return [&]<class T, class S, class M, class... P>(std::type_identity<Tensor<T, S, M, P...>> /*type*/) {
      return redistribute<P...>(y, where);
    }(std::type_identity<typename Canonical<X>::type>{});
  }
}

// The same for the result of a row-parallel layer that leaves it Partial.
template <AnyTensor X, class Layer, AnyTensor H>
auto applied_like(LayerOverlap& overlap, const Layer& layer, const H& hidden, SourceLocation where) {
  return [&]<class T, class S, class M, class... P>(std::type_identity<Tensor<T, S, M, P...>> /*type*/) {
    return multiply_and_reduce<P...>(overlap, hidden, layer.weight, layer.bias, where);
  }(std::type_identity<typename Canonical<X>::type>{});
}

}  // namespace detail

/// `down(gelu(up(x)))` on x [..., Hidden], with `Ffn` split along axis `A`.
template <detail::LayerElement T, Index Hidden, Index Ffn, detail::AnyMesh M, detail::AnyAxis A>
class GeluMlp {
 public:
  using up_type = ColumnParallelLinear<T, Ffn, Hidden, M, A>;
  using down_type = RowParallelLinear<T, Hidden, Ffn, M, A, Partial<>>;

  up_type up;
  down_type down;
  GeluForm form = GeluForm::erf;

  GeluMlp() = default;
  GeluMlp(up_type first, down_type second, GeluForm activation = GeluForm::erf)
      : up(std::move(first)), down(std::move(second)), form(activation) {}

  /// Zeros, to be loaded, for sizes [hidden, ffn].
  GeluMlp(const M& mesh, const Shape<Hidden, Ffn>& sizes, WithBias with_bias, GeluForm activation = GeluForm::erf,
          detail::SourceLocation where = {})
      : up(mesh, Shape<Ffn, Hidden>{sizes.template extent<1>(), sizes.template extent<0>()}, with_bias, where),
        down(mesh, sizes, with_bias, where),
        form(activation) {}

  /// Xavier-normal weights and biases of zeros, for sizes [hidden, ffn].
  GeluMlp(const M& mesh, const Shape<Hidden, Ffn>& sizes, Key key, GeluForm activation = GeluForm::erf,
          detail::SourceLocation where = {})
      : up(mesh, Shape<Ffn, Hidden>{sizes.template extent<1>(), sizes.template extent<0>()}, key.fold(0), WithBias::yes,
           where),
        down(mesh, sizes, key.fold(1), WithBias::yes, where),
        form(activation) {}

  GeluMlp(const M& mesh, Key key, GeluForm activation = GeluForm::erf, detail::SourceLocation where = {})
    requires detail::StaticShape<Shape<Hidden, Ffn>>
      : GeluMlp(mesh, Shape<Hidden, Ffn>{}, key, activation, where) {}

  void parameters(auto& list) const {
    list.add("up", up);
    list.add("down", down);
  }

  template <detail::AnyTensor X>
  auto operator()(const X& x, detail::SourceLocation where = {}) const {
    if constexpr (allowed<op::gelu, decltype(up(x, where))>) {
      detail::LayerOverlap overlap(true);
      const auto hidden = detail::gather_and_multiply<A>(overlap, x, up.weight, up.bias, where);
      return detail::applied_like<X>(overlap, down,
                                     form == GeluForm::erf ? overlap.activate(op::gelu{}, hidden, where)
                                                           : overlap.activate(op::gelu_tanh{}, hidden, where),
                                     where);
    } else {
      // One error, not one for each form.
      return gelu(up(x, where), where);
    }
  }
};

/// `down(silu(gate(x)) * up(x))` on x [..., Hidden], with `Ffn` split along axis `A`. Gate and up are one product,
/// and a dimension of their weight, so that no split can separate a pair.
template <detail::LayerElement T, Index Hidden, Index Ffn, detail::AnyMesh M, detail::AnyAxis A>
class SwiGluMlp {
 public:
  using gate_up_type = detail::WeightOn<T, Shape<2, Ffn, Hidden>, M, A, Shard<1>>;
  using gate_up_bias_type = detail::Parameter<T, Shape<2, Ffn>, M, A, Shard<1>>;
  using down_type = RowParallelLinear<T, Hidden, Ffn, M, A, Partial<>>;

  /// The gate's weight, then the up projection's.
  gate_up_type gate_up;
  /// May be an empty handle.
  gate_up_bias_type gate_up_bias;
  down_type down;

  SwiGluMlp() = default;
  SwiGluMlp(gate_up_type first, down_type second) : gate_up(std::move(first)), down(std::move(second)) {}
  SwiGluMlp(gate_up_type first, gate_up_bias_type bias, down_type second)
      : gate_up(std::move(first)), gate_up_bias(std::move(bias)), down(std::move(second)) {}

  /// Zeros, to be loaded, for sizes [hidden, ffn].
  SwiGluMlp(const M& mesh, const Shape<Hidden, Ffn>& sizes, WithBias with_bias, detail::SourceLocation where = {})
      : down(mesh, sizes, with_bias, where) {
    const Shape<2, Ffn, Hidden> pairs{2, sizes.template extent<1>(), sizes.template extent<0>()};
    gate_up = detail::zeros_of<gate_up_type>(mesh, extents_of(pairs), where);
    gate_up_bias = detail::initial_bias<gate_up_bias_type>(mesh, pairs, with_bias, where);
  }

  /// Xavier-normal weights and no biases, for sizes [hidden, ffn].
  SwiGluMlp(const M& mesh, const Shape<Hidden, Ffn>& sizes, Key key, detail::SourceLocation where = {})
      : gate_up(detail::xavier_normal<gate_up_type>(
            mesh, Shape<2, Ffn, Hidden>{2, sizes.template extent<1>(), sizes.template extent<0>()}, key.fold(0),
            where)),
        down(mesh, sizes, key.fold(1), WithBias::no, where) {}

  SwiGluMlp(const M& mesh, Key key, detail::SourceLocation where = {})
    requires detail::StaticShape<Shape<Hidden, Ffn>>
      : SwiGluMlp(mesh, Shape<Hidden, Ffn>{}, key, where) {}

  void parameters(auto& list) const {
    list.add("gate_up.weight", gate_up);
    list.add("gate_up.bias", gate_up_bias);
    list.add("down", down);
  }

  template <detail::AnyTensor X>
  auto operator()(const X& x, detail::SourceLocation where = {}) const {
    using Inferred = detail::Infer<op::column_parallel<A>, X, gate_up_type>;
    if constexpr (Inferred::ok) {
      detail::LayerOverlap overlap(true);
      const auto pairs = detail::gather_and_multiply<A>(overlap, x, gate_up, gate_up_bias, where);
      return detail::applied_like<X>(overlap, down, overlap.activate(op::swiglu{}, pairs, where), where);
    } else {
      detail::Reason<Inferred>::raise();
      return detail::RefusedTensor<typename X::element_type, M>();
    }
  }
};

}  // namespace typeshard
