// Rank-local layers over ragged groups of rows, such as the tokens of each expert that a rank holds.
#pragma once

#include <span>
#include <type_traits>
#include <utility>

#include "typeshard/nn/linear.hpp"
#include "typeshard/ops/elementwise.hpp"
#include "typeshard/ops/shapes.hpp"

namespace typeshard {
namespace detail {

template <Index Out, Index In>
struct Definition<op::grouped_features<Out, In>> {
  template <AnyMesh M, AnySize OutFeatures, AnySize InFeatures>
  static constexpr Outcome judge() {
    if (!LocalExtent<OutFeatures> || !LocalExtent<InFeatures>) return Verdict{rule::local_features};
    const Extents given{3, {dyn, static_size<OutFeatures>, static_size<InFeatures>}};
    return rules::same_tensor(with_shape(Layout{}, DType::f32, given),
                              with_shape(Layout{}, DType::f32, {3, {dyn, Out, In}}));
  }
};

template <>
struct Definition<op::grouped_linear> : Operation<op::grouped_linear> {
  using Counts = std::span<const Index>;
  static constexpr const char* name = "GroupedLinear";
  static constexpr Outcome rule(const Layout& x, const Layout& w, std::type_identity<Counts> /*counts*/ = {}) {
    return rules::grouped_linear(x, w);
  }
  template <class D, class X, class W>
  static Array run(const Invocation& call, const Typed<D, X>& x, const Typed<D, W>& w, Counts counts) {
    return compute::grouped_linear<D, X, WeightFor<X, W>>(x.array, w.array, counts.data(),
                                                          static_cast<Index>(counts.size()), call);
  }
};

template <>
struct Definition<op::grouped_mlp> : Operation<op::grouped_mlp> {
  static constexpr Outcome rule(const Layout& fc1, const Layout& fc2) { return rules::grouped_mlp(fc1, fc2); }
};

}  // namespace detail

/// The outputs of a fused gate/up product that feeds `features` inputs: the one way to double a `Local`.
template <Index N>
constexpr auto gate_and_up(Local<N> features) {
  return Local<(N == dyn ? dyn : 2 * N)>{2 * features};
}

/// One weight for each group of rows. It lives on one rank and never communicates, so its features are `Local`
/// extents: a global size, or local x TP, does not compile, even where TP is 1.
template <Element T, Index Out, Index In, detail::Device D = Cpu>
class GroupedLinear {
 public:
  using weight_type = LocalTensor<T, LocalShape<dyn, Out, In>, D>;

  /// [groups, out_features, in_features]
  weight_type weight;

  GroupedLinear() = default;

  /// From this rank's weights, such as `to_local` of a sharded tensor.
  template <Index Groups>
  explicit GroupedLinear(const LocalTensor<T, LocalShape<Groups, Out, In>, D>& weights) : weight(weights) {}

  /// Weights of zeros, to be filled through `weight.mutable_local()`.
  template <detail::AnyAxis... Axes, detail::AnySize Groups, detail::AnySize OutFeatures, detail::AnySize InFeatures>
  GroupedLinear(const Mesh<D, Axes...>& mesh, Groups groups, OutFeatures out_features, InFeatures in_features,
                detail::Where where = detail::Where::here()) {
    using Judged = detail::Judgement<op::grouped_features<Out, In>, Mesh<D, Axes...>, OutFeatures, InFeatures>;
    if constexpr (Judged::ok) {
      weight = weight_type(mesh, LocalShape<dyn, Out, In>({groups, where}, out_features, in_features), where);
    } else {
      detail::Reason<Judged>::raise();
    }
  }

  /// x [rows, In] holds `counts[g]` rows for each group g, one group after another; the result is [rows, Out].
  template <detail::AnyTensor X>
  auto operator()(const X& x, std::span<const Index> counts, detail::Where where = detail::Where::here()) const {
    return detail::perform<op::grouped_linear>(where, x, weight, counts);
  }
};

template <Element T, Index Groups, Index Out, Index In, detail::Device D>
GroupedLinear(LocalTensor<T, LocalShape<Groups, Out, In>, D>) -> GroupedLinear<T, Out, In, D>;

/// `fc2(swiglu(fc1(x)))` for each group. FC1's outputs are the gates and then the up projections, so they must be
/// twice FC2's inputs.
template <class Fc1, class Fc2>
  requires detail::AnyTensor<typename Fc1::weight_type> && detail::AnyTensor<typename Fc2::weight_type>
class GroupedMlp {
  using Judged = detail::Judgement<op::grouped_mlp, typename Fc1::weight_type, typename Fc2::weight_type>;
  using Checked = decltype(detail::Reason<Judged>::raise());

 public:
  Fc1 fc1;
  Fc2 fc2;

  GroupedMlp(Fc1 first, Fc2 second, detail::Where where = detail::Where::here())
      : fc1(std::move(first)), fc2(std::move(second)) {
    const detail::Site site{"GroupedMlp", where};
    const detail::Arrangement& mesh = detail::enter({&array_of(fc1.weight), &array_of(fc2.weight)}, site);
    detail::require(detail::rules::grouped_mlp(array_of(fc1.weight)->layout, array_of(fc2.weight)->layout), mesh, site);
  }

  template <detail::AnyTensor X>
  auto operator()(const X& x, std::span<const Index> counts, detail::Where where = detail::Where::here()) const {
    const auto hidden = fc1(x, counts, where);
    if constexpr (Judged::ok && !detail::Traits<std::remove_const_t<decltype(hidden)>>::is_refused) {
      const auto rows = hidden.template extent<0>();
      const auto features = fc2.weight.template extent<2>();
      const LocalShape<decltype(rows)::static_value, 2, decltype(features)::static_value> pairs{rows, 2, features};
      return fc2(swiglu(reshape(hidden, pairs, where), where), counts, where);
    } else {
      return detail::RefusedTensor<typename X::element_type, typename detail::Traits<X>::mesh>();
    }
  }
};

}  // namespace typeshard
