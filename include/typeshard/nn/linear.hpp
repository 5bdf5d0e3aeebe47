// Tensor-parallel linear layers. Each is declared by its global sizes, and communicates along its own axis only.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "typeshard/nn/overlap.hpp"
#include "typeshard/ops/normal.hpp"
#include "typeshard/tensor/create.hpp"
#include "typeshard/tensor/redistribute.hpp"

namespace typeshard {

/// Whether a new layer gets a bias, of zeros.
enum class WithBias : std::uint8_t { no, yes };

namespace op {

/// Input, weight. What column-parallel layers and MLPs ask of their input.
template <class A>
struct column_parallel {
  static constexpr InferResult rule(const Layout& x, const Layout& weight) {
    const int axis = first_of(shard_axes(weight));
    const Placement& p = x.placement[axis];
    if (p.is_partial() || (p.is_shard() && p.dim == x.dims - 1)) return refuse_placement(rule::layer_input, x, axis);
    if (p.is_shard() && p.order + 1 < chain_of(x, p.dim).length) {
      return refuse_two_axes(rule::layer_nesting, x, axis, x, chain_of(x, p.dim).axis[p.order + 1]);
    }
    return rules::linear(replicated_on(x, bit(axis)), weight, nullptr, 1).outcome;
  }
};

}  // namespace op

namespace detail {

// A layer's parameter. If the mesh lacks the axis, the layer raises one compile error, and these raise none.
template <LayerElement T, AnyShape S, AnyMesh M, AnyAxis A, BarePlacement P>
using Parameter = std::conditional_t<allowed<op::axes<A>, M>, TensorOn<BiasElement<T>, S, M, On<A, P>>,
                                     RefusedTensor<BiasElement<T>, M>>;

// The same for a matrix, which may be quantised.
template <LayerElement T, AnyShape S, AnyMesh M, AnyAxis A, BarePlacement P>
using WeightOn = WeightLike<T, Parameter<T, S, M, A, P>>;

// A layer of such sizes can be built without being told them.
template <class S>
concept StaticShape = product(declared_extents<S>.at, 0, S::dims) != dyn;

template <AnyWeight W>
TensorSpec spec_of(const MeshHandle& mesh, const Extents& shape) {
  return {device_mesh_of(mesh), Traits<W>::declared.dtype, shape, packed<Traits<W>>};
}

// A product contracts its last `inputs` dimensions.
template <AnyWeight W>
W zeros_of(const MeshHandle& mesh, const Extents& shape, SourceLocation where, [[maybe_unused]] int inputs = 1) {
  if constexpr (AnyTensor<W>) {
    return W(make_zeros(spec_of<W>(mesh, shape), {"a layer", where}));
  } else {
    return W(Traits<W>::zeros(spec_of<W>(mesh, shape), inputs, {"a layer", where}));
  }
}

// fan_out + fan_in, which are the last two of a layer's sizes.
constexpr Index fans_of(const Extents& sizes) { return sizes.at[sizes.dims - 2] + sizes.at[sizes.dims - 1]; }

// The standard deviation comes from the global sizes, so it is the same on any mesh.
template <AnyWeight W>
W xavier_normal(const MeshHandle& mesh, const Extents& shape, Index fans, Key key, SourceLocation where) {
  if constexpr (AnyTensor<W>) {
    const double stddev = __builtin_sqrt(2 / static_cast<double>(max(fans, 1)));
    return W(make_normal<typename W::device_type, typename W::element_type>(spec_of<W>(mesh, shape), key, stddev,
                                                                            {"a layer", where}));
  } else {
    CompileError<rule::quantized_from_key.id, Key, typename W::mesh_type>::raise();
    return W();
  }
}

template <AnyWeight W>
W xavier_normal(const MeshHandle& mesh, const ShapeValue& shape, Key key, SourceLocation where) {
  return xavier_normal<W>(mesh, extents_of(shape), fans_of(extents_of(shape)), key, where);
}

// One zero for each output of a weight, or an empty handle.
template <AnyTensor B, AnyMesh M, AnyShape S>
B initial_bias(const M& mesh, const S& weight, WithBias wanted, SourceLocation where) {
  if (wanted == WithBias::no) return B();
  Extents outputs = extents_of(weight);
  outputs.at[--outputs.dims] = 0;
  return zeros_of<B>(mesh, outputs, where);
}

// Checks a shape as it is passed, because g++ drops the user's line from an error in an inherited constructor.
template <AnyWeight W, AnyShape S = typename W::shape_type>
struct WeightShape {
  S shape;

  template <Index... E>
  WeightShape(const Shape<E...>& given, [[maybe_unused]] SourceLocation where = {})
      : shape(extents_of(given).at, Unchecked{}) {
    if constexpr (std::is_constructible_v<S, Shape<E...>>) {
      shape = S(given, where);
      if constexpr (!AnyTensor<W>) CompileError<rule::quantized_from_key.id, Key, typename W::mesh_type>::raise();
    } else if constexpr (!Traits<W>::is_refused) {
      CompileError<rule::layer_shape.id, Shape<E...>, S>::raise();
    }
  }
};

// The parameters of a linear layer, which the two kinds split differently.
// `Output` gives each layer a base of its own: nvcc 13 crashes if two classes inherit the same constructor, with a
// default `SourceLocation`.
template <AnyWeight Weight, AnyTensor Bias, class Output = void>
struct LinearParameters {
  using weight_type = Weight;
  using bias_type = Bias;

  /// [out_features, in_features]
  Weight weight;
  /// [out_features], or an empty handle.
  Bias bias;

  LinearParameters() = default;
  explicit LinearParameters(Weight w, Bias b = {}) : weight(std::move(w)), bias(std::move(b)) {}

  /// Zeros, to be loaded.
  LinearParameters(const typename Weight::mesh_type& mesh, const typename Weight::shape_type& shape, WithBias with_bias,
                   SourceLocation where = {})
      : weight(zeros_of<Weight>(mesh, extents_of(shape), where)),
        bias(initial_bias<Bias>(mesh, shape, with_bias, where)) {}

  /// Xavier-normal weights, with the same values on any mesh.
  LinearParameters(const typename Weight::mesh_type& mesh, const WeightShape<Weight>& given, Key key,
                   WithBias with_bias = WithBias::yes, SourceLocation where = {}) {
    if constexpr (AnyTensor<Weight> && !Traits<Weight>::is_refused) {
      weight = xavier_normal<Weight>(mesh, given.shape, key, where);
      bias = initial_bias<Bias>(mesh, given.shape, with_bias, where);
    }
  }

  LinearParameters(const typename Weight::mesh_type& mesh, Key key, WithBias with_bias = WithBias::yes,
                   SourceLocation where = {})
    requires StaticShape<typename Weight::shape_type>
      : LinearParameters(mesh, typename Weight::shape_type{}, key, with_bias, where) {}

  void parameters(auto& list) const {
    list.add("weight", weight);
    list.add("bias", bias);
  }
};

// A layer's split goes inside whatever splits the dimension already, so that other axes see no traffic.
template <BarePlacement P>
struct Innermost {
  using type = P;
};
template <int Dim, int Depth>
struct Innermost<Shard<Dim, Depth>> {
  using type = Shard<Dim, max_axes>;
};

}  // namespace detail

/// `x [..., In] -> [..., Out]`, with the outputs split along axis `A`. On that axis the input is Replicate, or split
/// along a leading dimension after any other axis (sequence parallelism), which the layer all-gathers first.
template <detail::LayerElement T, Index Out, Index In, detail::AnyMesh M, detail::AnyAxis A>
class ColumnParallelLinear : public detail::LinearParameters<detail::WeightOn<T, Shape<Out, In>, M, A, Shard<0>>,
                                                             detail::Parameter<T, Shape<Out>, M, A, Shard<0>>> {
  using Checked = decltype(detail::Reason<detail::Infer<op::axes<A>, M>>::raise());

 public:
  using ColumnParallelLinear::LinearParameters::LinearParameters;

  template <detail::AnyTensor X>
  auto operator()(const X& x, detail::SourceLocation where = {}) const {
    using Inferred = detail::Infer<op::column_parallel<A>, X, decltype(this->weight)>;
    if constexpr (Inferred::ok) {
      detail::LayerOverlap overlap;
      return detail::gather_and_multiply<A>(overlap, x, this->weight, this->bias, where);
    } else {
      detail::Reason<Inferred>::raise();
      return detail::RefusedTensor<typename X::element_type, M>();
    }
  }
};

/// `x [..., In] -> [..., Out]`, with the inputs split along axis `A`, as a column-parallel layer leaves them. The
/// output is `Output` on that axis: `Replicate` by an all-reduce, `Shard<Dim>` by a reduce-scatter (sequence
/// parallelism, after any other axis that splits `Dim`), or `Partial<>` with no communication.
template <detail::LayerElement T, Index Out, Index In, detail::AnyMesh M, detail::AnyAxis A,
          detail::BarePlacement Output = Replicate>
class RowParallelLinear : public detail::LinearParameters<detail::WeightOn<T, Shape<Out, In>, M, A, Shard<1>>,
                                                          detail::Parameter<T, Shape<Out>, M, A, Replicate>, Output> {
  using Checked = decltype(detail::Reason<detail::Infer<op::axes<A>, M>>::raise());

 public:
  using RowParallelLinear::LinearParameters::LinearParameters;

  template <detail::AnyTensor X>
  auto operator()(const X& x, detail::SourceLocation where = {}) const {
    detail::LayerOverlap overlap;
    return detail::multiply_and_reduce<A, typename detail::Innermost<Output>::type>(overlap, x, this->weight,
                                                                                    this->bias, where);
  }
};

}  // namespace typeshard
