// Rank-local layers over ragged groups of rows, such as the tokens of each expert that a rank holds.
#pragma once

#include <concepts>
#include <span>
#include <utility>

#include "typeshard/moe/grouped_ops.hpp"
#include "typeshard/nn/linear.hpp"
#include "typeshard/ops/reshape.hpp"

namespace typeshard {

/// All the gates, and then all the up projections: [2, F, hidden].
struct Halves {
  static constexpr Index block = 0;
};

/// `Block` gates, their up projections, and so on: [F / Block, 2, Block, hidden].
template <Index Block = 32>
  requires(Block > 0)
struct Interleaved {
  static constexpr Index block = Block;
};

/// How an MLP runs: as one operation, or as FC1, `scaled_swiglu` and FC2. Neither ever falls back on the other.
struct Fused {};
struct Unfused {};

/// Operands are multiplied as they are. The other precisions are in <typeshard/mxfp8_experts.hpp>.
struct FullPrecision {};

namespace detail {

template <class P>
concept PairLayout = std::same_as<P, Halves> || std::same_as<P, Interleaved<P::block>>;

template <class P>
concept MlpPath = std::same_as<P, Fused> || std::same_as<P, Unfused>;

// How a layer of some precision stores its weights and multiplies by them.
template <class Precision>
struct PrecisionOf;

template <class Precision>
concept AnyPrecision = requires { sizeof(PrecisionOf<Precision>); };

template <>
struct PrecisionOf<FullPrecision> {
  // What a layer calls in place of `Op`.
  template <class Op>
  using Operation = Op;

  // What it stores in place of one weight, and of an expert's two.
  template <AnyTensor W>
  using Weight = W;
  template <class Weights>
  using Pair = Weights;

  template <AnyTensor W>
  static W store(const W& weight, SourceLocation /*where*/) {
    return weight;
  }

  // A stored weight, as an operand in the weight's own layout, of which the last dimensions are inputs.
  template <AnyTensor W>
  static const W& operand(const W& stored, SourceLocation /*where*/, int /*inputs*/ = 1) {
    return stored;  // NOLINT(bugprone-return-const-ref-from-parameter)
  }

  // This rank's piece of a stored weight, as [groups, out, in].
  template <AnyTensor W>
  static auto stacked(const W& stored, const LocalShape<dyn, dyn, dyn>& shape, SourceLocation where) {
    return reshape(to_local(stored, where), shape, where);
  }
};

template <AnyPrecision Precision, class Op>
using OperationIn = typename PrecisionOf<Precision>::template Operation<Op>;

constexpr Index times(Index a, Index b) { return a == dyn || b == dyn ? dyn : a * b; }

}  // namespace detail

namespace op {

/// Mesh, output features, input features. Building a `GroupedLinear<T, Out, In>`.
template <Index Out = dyn, Index In = dyn>
struct grouped_features {
  template <AnyMesh M, AnySize OutFeatures, AnySize InFeatures>
  static constexpr InferResult infer() {
    if (!LocalExtent<OutFeatures> || !LocalExtent<InFeatures>) return Status{rule::local_features};
    const Extents given{3, {dyn, static_size<OutFeatures>, static_size<InFeatures>}};
    return rules::same_tensor(with_shape(Layout{}, DType::f32, given),
                              with_shape(Layout{}, DType::f32, {3, {dyn, Out, In}}));
  }
};

}  // namespace op

/// The outputs of a fused gate/up product that feeds `features` inputs: the one way to double a `Local`.
template <Index N>
constexpr auto gate_and_up(Local<N> features) {
  return Local<detail::times(2, N)>{2 * features};
}

/// `silu(gate) * up * scale[row]` of a local x [rows, 2 * F], whose rows lie as `Pairs` says. `scale` is `NoScale`, or
/// [rows] in float, or in double for doubles.
template <detail::PairLayout Pairs = Halves, detail::AnyTensor X, detail::RowScale Scale>
auto scaled_swiglu(const X& x, const Scale& scale, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::scaled_swiglu<Pairs>, X, Scale>>(where, op::scaled_swiglu<Pairs>{}, x,
                                                                            detail::scale_operand<X>(scale));
}

/// One weight for each group of rows. It lives on one rank and never communicates, so its features are `Local`
/// extents: a global size, or local x TP, does not compile, even where TP is 1. `Pairs` is the order of its outputs
/// when it is an FC1.
template <Element T, Index Out, Index In, detail::Device D = Cpu, detail::PairLayout Pairs = Halves,
          detail::AnyPrecision Precision = FullPrecision>
class GroupedLinear {
  using Policy = detail::PrecisionOf<Precision>;

 public:
  using weight_type = LocalTensor<T, LocalShape<dyn, Out, In>, D>;
  using pairs_type = Pairs;
  using precision_type = Precision;

  /// [groups, out_features, in_features]
  typename Policy::template Weight<weight_type> weight;

  GroupedLinear() = default;

  /// From this rank's weights, such as `to_local` of a sharded tensor.
  template <Index Groups>
  explicit GroupedLinear(const LocalTensor<T, LocalShape<Groups, Out, In>, D>& weights,
                         detail::SourceLocation where = {})
      : weight(Policy::store(weight_type(weights), where)) {}

  /// The same weights in another precision.
  template <class Other>
  explicit GroupedLinear(const GroupedLinear<T, Out, In, D, Pairs, Other>& other, detail::SourceLocation where = {})
      : weight(Policy::store(other.weight, where)) {}

  /// Weights of zeros, to be filled through `weight.mutable_local()`.
  template <detail::AnyAxis... Axes, detail::AnySize Groups, detail::AnySize OutFeatures, detail::AnySize InFeatures>
  GroupedLinear(const Mesh<D, Axes...>& mesh, Groups groups, OutFeatures out_features, InFeatures in_features,
                detail::SourceLocation where = {}) {
    using Inferred = detail::Infer<op::grouped_features<Out, In>, Mesh<D, Axes...>, OutFeatures, InFeatures>;
    if constexpr (Inferred::ok) {
      weight = Policy::store(
          weight_type(mesh, LocalShape<dyn, Out, In>({groups, where}, out_features, in_features), where), where);
    } else {
      detail::Reason<Inferred>::raise();
    }
  }

  /// x [rows, In] holds `counts[g]` rows for each group g, one group after another; the result is [rows, Out].
  template <detail::AnyTensor X>
  auto operator()(const X& x, std::span<const Index> counts, detail::SourceLocation where = {}) const {
    using Op = detail::OperationIn<Precision, op::grouped_linear>;
    return detail::call_op<detail::Infer<Op, X, decltype(weight)>>(where, Op{{{{counts.begin(), counts.end()}}}}, x,
                                                                   Policy::operand(weight, where));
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
  using Policy = detail::PrecisionOf<Precision>;

 public:
  static constexpr bool is_fused = std::same_as<Path, Fused>;

  Fc1 fc1;
  Fc2 fc2;

  GroupedMlp(Fc1 first, Fc2 second, Path /*path*/ = {}, detail::SourceLocation where = {})
      : fc1(std::move(first)), fc2(std::move(second)) {
    const detail::CallSite site{"GroupedMlp", where};
    const detail::Array gate_up = array_of(Policy::operand(fc1.weight, where));
    const detail::Array down = array_of(Policy::operand(fc2.weight, where));
    const detail::DeviceMesh& mesh = detail::enter({&gate_up, &down}, site);
    detail::require(detail::rules::grouped_mlp(gate_up->layout, down->layout), mesh, site);
  }

  /// x and `counts` are as for `GroupedLinear`, and `scale` as for `scaled_swiglu`.
  template <detail::AnyTensor X, detail::RowScale Scale = NoScale>
  auto operator()(const X& x, std::span<const Index> counts, const Scale& scale = {},
                  detail::SourceLocation where = {}) const {
    if constexpr (is_fused || !Inferred::ok) {
      using Op = detail::OperationIn<Precision, op::fused_mlp<Pairs>>;
      return detail::call_op<detail::Infer<Op, X, decltype(fc1.weight), decltype(fc2.weight), Scale>>(
          where, Op{{{{counts.begin(), counts.end()}}}}, x, Policy::operand(fc1.weight, where),
          Policy::operand(fc2.weight, where), detail::scale_operand<X>(scale));
    } else {
      return fc2(scaled_swiglu<Pairs>(fc1(x, counts, where), scale, where), counts, where);
    }
  }
};

}  // namespace typeshard
