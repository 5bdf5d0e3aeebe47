// Rank-local layers over ragged groups of rows, such as the tokens of each expert that a rank holds.
#pragma once

#include <concepts>
#include <span>
#include <type_traits>
#include <utility>

#include "typeshard/moe/grouped_ops.hpp"
#include "typeshard/nn/gate_up.hpp"
#include "typeshard/nn/linear.hpp"
#include "typeshard/nn/precision.hpp"
#include "typeshard/ops/shapes.hpp"

namespace typeshard {

/// Stands where rows are not scaled.
struct NoScale {};

namespace detail {

// A number is one too, so that it is refused in our words.
template <class S>
concept RowScale = std::same_as<S, NoScale> || TensorOrScalar<S>;

constexpr const Layout* scale_layout(const Layout& scale) { return &scale; }
// `one_number` lasts as long as the caller's expression.
template <class S>
constexpr const Layout* scale_layout(std::type_identity<S> /*scale*/, const Layout& one_number = Layout()) {
  return std::same_as<S, NoScale> ? nullptr : &one_number;
}

inline const Array* scale_array(const compute::Argument& scale) { return &scale.array; }
inline const Array* scale_array(NoScale /*scale*/) { return nullptr; }

template <Index Out, Index In>
struct Definition<op::grouped_features<Out, In>> {
  template <AnyMesh M, AnySize OutFeatures, AnySize InFeatures>
  static constexpr InferResult infer() {
    if (!LocalExtent<OutFeatures> || !LocalExtent<InFeatures>) return Status{rule::local_features};
    const Extents given{3, {dyn, static_size<OutFeatures>, static_size<InFeatures>}};
    return rules::same_tensor(with_shape(Layout{}, DType::f32, given),
                              with_shape(Layout{}, DType::f32, {3, {dyn, Out, In}}));
  }
};

template <>
struct Definition<op::grouped_linear> : Operation<op::grouped_linear> {
  static constexpr const char* name = "GroupedLinear";
  static constexpr InferResult rule(const Layout& x, const Layout& w,
                                    std::type_identity<compute::Counts> /*counts*/ = {}) {
    return rules::grouped_linear(x, w);
  }
  template <class D, class X, class W>
  static Array run(const Invocation& call, const Typed<D, X>& x, const Typed<D, W>& w, compute::Counts counts) {
    return compute::grouped_linear<compute::PlainProducts<D, X, WeightFor<X, W>>>(x.array, w.array, counts, call);
  }
};

template <class Pairs>
struct Definition<op::scaled_swiglu<Pairs>> : Operation<op::scaled_swiglu<Pairs>> {
  static constexpr const char* name = "scaled_swiglu";
  template <class Scale>
  static constexpr InferResult rule(const Layout& x, const Scale& scale) {
    return rules::scaled_swiglu(x, scale_layout(scale), Pairs::block);
  }
  template <class D, class X, class Scale>
  static Array run(const Invocation& call, const Typed<D, X>& x, const Scale& scale) {
    return compute::scaled_swiglu<D, X>(x.array, scale_array(scale), Pairs::block, call);
  }
};

template <>
struct Definition<op::grouped_mlp> : Operation<op::grouped_mlp> {
  static constexpr InferResult rule(const Layout& fc1, const Layout& fc2) { return rules::grouped_mlp(fc1, fc2); }
};

template <class Pairs>
struct Definition<op::fused_mlp<Pairs>> : Operation<op::fused_mlp<Pairs>> {
  static constexpr const char* name = "GroupedMlp";
  template <class Scale>
  static constexpr InferResult rule(const Layout& x, const Layout& fc1, const Layout& fc2, const Scale& scale,
                                    std::type_identity<compute::Counts> /*counts*/ = {}) {
    // The layer has said so already.
    if (!rules::grouped_mlp(fc1, fc2).ok()) return Status{already_refused};
    return rules::fused_mlp(x, fc1, fc2, scale_layout(scale), Pairs::block);
  }
  template <class D, class X, class W, class Scale>
  static Array run(const Invocation& call, const Typed<D, X>& x, const Typed<D, W>& fc1, const Typed<D, W>& fc2,
                   const Scale& scale, compute::Counts counts) {
    return compute::fused_mlp<compute::PlainProducts<D, X, W>>(x.array, fc1.array, fc2.array, scale_array(scale),
                                                               counts, Pairs::block, call);
  }
};

constexpr Index times(Index a, Index b) { return a == dyn || b == dyn ? dyn : a * b; }

}  // namespace detail

/// The outputs of a fused gate/up product that feeds `features` inputs: the one way to double a `Local`.
template <Index N>
constexpr auto gate_and_up(Local<N> features) {
  return Local<detail::times(2, N)>{2 * features};
}

/// `silu(gate) * up * scale[row]` of a local x [rows, 2 * F], whose rows lie as `Pairs` says. `scale` is `NoScale`, or
/// [rows] in float, or in double for doubles.
template <detail::PairLayout Pairs = Halves, detail::AnyTensor X, detail::RowScale Scale>
auto scaled_swiglu(const X& x, const Scale& scale, detail::SourceLocation where = {}) {
  return detail::perform<op::scaled_swiglu<Pairs>>(where, x, scale);
}

/// One weight for each group of rows. It lives on one rank and never communicates, so its features are `Local`
/// extents: a global size, or local x TP, does not compile, even where TP is 1. `Pairs` is the order of its outputs
/// when it is an FC1.
template <Element T, Index Out, Index In, detail::Device D = Cpu, detail::PairLayout Pairs = Halves,
          detail::AnyPrecision Precision = FullPrecision>
class GroupedLinear {
  using Keeper = detail::PrecisionOf<Precision>;

 public:
  using weight_type = LocalTensor<T, LocalShape<dyn, Out, In>, D>;
  using pairs_type = Pairs;
  using precision_type = Precision;

  /// [groups, out_features, in_features]
  typename Keeper::template Weight<weight_type> weight;

  GroupedLinear() = default;

  /// From this rank's weights, such as `to_local` of a sharded tensor.
  template <Index Groups>
  explicit GroupedLinear(const LocalTensor<T, LocalShape<Groups, Out, In>, D>& weights,
                         detail::SourceLocation where = {})
      : weight(Keeper::keep(weight_type(weights), where)) {}

  /// The same weights in another precision.
  template <class Other>
  explicit GroupedLinear(const GroupedLinear<T, Out, In, D, Pairs, Other>& other, detail::SourceLocation where = {})
      : weight(Keeper::keep(other.weight, where)) {}

  /// Weights of zeros, to be filled through `weight.mutable_local()`.
  template <detail::AnyAxis... Axes, detail::AnySize Groups, detail::AnySize OutFeatures, detail::AnySize InFeatures>
  GroupedLinear(const Mesh<D, Axes...>& mesh, Groups groups, OutFeatures out_features, InFeatures in_features,
                detail::SourceLocation where = {}) {
    using Inferred = detail::Infer<op::grouped_features<Out, In>, Mesh<D, Axes...>, OutFeatures, InFeatures>;
    if constexpr (Inferred::ok) {
      weight = Keeper::keep(
          weight_type(mesh, LocalShape<dyn, Out, In>({groups, where}, out_features, in_features), where), where);
    } else {
      detail::Reason<Inferred>::raise();
    }
  }

  /// x [rows, In] holds `counts[g]` rows for each group g, one group after another; the result is [rows, Out].
  template <detail::AnyTensor X>
  auto operator()(const X& x, std::span<const Index> counts, detail::SourceLocation where = {}) const {
    return detail::perform<detail::OperationIn<Precision, op::grouped_linear>>(where, x, weight, counts);
  }
};

template <Element T, Index Groups, Index Out, Index In, detail::Device D>
GroupedLinear(LocalTensor<T, LocalShape<Groups, Out, In>, D>) -> GroupedLinear<T, Out, In, D>;

/// The FC1 of this rank's piece [groups, 2, F, in], in `Halves`.
template <Element T, Index Groups, Index F, Index In, detail::Device D>
auto gate_up_linear(const LocalTensor<T, LocalShape<Groups, 2, F, In>, D>& w, detail::SourceLocation where = {}) {
  constexpr Index out = detail::times(2, F);
  const auto [groups, two, features, in] = w.shape(where).to_array();
  return GroupedLinear<T, out, In, D>(reshape(w, LocalShape<Groups, out, In>{groups, two * features, in}, where));
}

/// The FC1 of this rank's piece [groups, F / Block, 2, Block, in], which is `Interleaved<Block>`.
template <Element T, Index Groups, Index Blocks, Index Block, Index In, detail::Device D>
auto gate_up_linear(const LocalTensor<T, LocalShape<Groups, Blocks, 2, Block, In>, D>& w,
                    detail::SourceLocation where = {}) {
  constexpr Index out = detail::times(2 * Block, Blocks);
  const auto [groups, blocks, two, block, in] = w.shape(where).to_array();
  return GroupedLinear<T, out, In, D, Interleaved<Block>>(
      reshape(w, LocalShape<Groups, out, In>{groups, blocks * two * block, in}, where));
}

/// `fc2(scaled_swiglu(fc1(x), scale))` for each group, so FC1's outputs must be twice FC2's inputs.
template <class Fc1, class Fc2, detail::MlpPath Path = Fused>
  requires detail::AnyTensor<typename Fc1::weight_type> && detail::AnyTensor<typename Fc2::weight_type> &&
           std::same_as<typename Fc1::precision_type, typename Fc2::precision_type>
class GroupedMlp {
  using Inferred = detail::Infer<op::grouped_mlp, typename Fc1::weight_type, typename Fc2::weight_type>;
  using Checked = decltype(detail::Reason<Inferred>::raise());
  using Pairs = typename Fc1::pairs_type;
  using Precision = typename Fc1::precision_type;

 public:
  static constexpr bool is_fused = std::same_as<Path, Fused>;

  Fc1 fc1;
  Fc2 fc2;

  GroupedMlp(Fc1 first, Fc2 second, Path /*path*/ = {}, detail::SourceLocation where = {})
      : fc1(std::move(first)), fc2(std::move(second)) {
    const detail::CallSite site{"GroupedMlp", where};
    const detail::Array& gate_up = detail::PrecisionOf<Precision>::unblocked(fc1.weight, site);
    const detail::Array& down = detail::PrecisionOf<Precision>::unblocked(fc2.weight, site);
    const detail::DeviceMesh& mesh = detail::enter({&gate_up, &down}, site);
    detail::require(detail::rules::grouped_mlp(gate_up->layout, down->layout), mesh, site);
  }

  /// x and `counts` are as for `GroupedLinear`, and `scale` as for `scaled_swiglu`.
  template <detail::AnyTensor X, detail::RowScale Scale = NoScale>
  auto operator()(const X& x, std::span<const Index> counts, const Scale& scale = {},
                  detail::SourceLocation where = {}) const {
    if constexpr (is_fused || !Inferred::ok) {
      return detail::perform<detail::OperationIn<Precision, op::fused_mlp<Pairs>>>(where, x, fc1.weight, fc2.weight,
                                                                                   scale, counts);
    } else {
      return fc2(detail::perform<op::scaled_swiglu<Pairs>>(where, fc1(x, counts, where), scale), counts, where);
    }
  }
};

}  // namespace typeshard
