// The precisions in which grouped layers and experts compute in MXFP8.
#pragma once

#include <type_traits>
#include <utility>

#include "typeshard/moe/experts.hpp"
#include "typeshard/quant/grouped_products.hpp"
#include "typeshard/quant/ops.hpp"

namespace typeshard {

/// The precision of a layer that computes as `Mxfp8<Rule>` does, and keeps its weights only as `Mxfp8Tensor`s, with
/// their last dimension in blocks. They are frozen; the input still gets a gradient.
template <BlockScaling Rule = BlockScaling::round_up>
struct Mxfp8Weights {};

namespace detail {

template <>
struct Definition<op::quantize_weight> : Operation<op::quantize_weight> {
  static constexpr InferResult rule(const Layout& w) {
    const InferResult blocked = rules::in_blocks(w);
    return blocked.ok() ? rules::quantize(blocked.layout) : blocked;
  }
};

template <AnyTensor W, class Inferred = Infer<op::quantize_weight, W>, bool = Inferred::ok>
struct KeptWeight {
  using type = BuildQuantized<typename Traits<W>::mesh, Inferred>;

  static type from(const W& weight, BlockScaling rule, SourceLocation where) {
    const CallSite site{"a layer", where};
    const DeviceMesh& mesh = enter({&array_of(weight)}, site);
    const InferResult outcome = Definition<op::quantize_weight>::rule(array_of(weight)->layout);
    require(outcome.status, mesh, site);
    return type(mx::quantize_piece<typename W::device_type, typename W::element_type>(*array_of(weight), outcome.layout,
                                                                                      rule, site));
  }
};

template <AnyTensor W, class Inferred>
struct KeptWeight<W, Inferred, false> {
  using Checked = decltype(Reason<Inferred>::raise());
  using type = RefusedQuantized<typename Traits<W>::mesh>;

  static type from(const W& /*weight*/, BlockScaling /*rule*/, SourceLocation /*where*/) { return {}; }
};

// Takes the place of `Weights`, an ExpertWeights.
template <class Weights, BlockScaling Rule>
struct QuantizedExpertWeights {
  using pairs_type = typename Weights::pairs_type;
  using mesh_type = typename Weights::mesh_type;
  /// Before they are quantised.
  using gate_up_type = typename Weights::gate_up_type;
  using down_type = typename Weights::down_type;

  typename KeptWeight<gate_up_type>::type gate_up;
  typename KeptWeight<down_type>::type down;

  QuantizedExpertWeights() = default;
  QuantizedExpertWeights(decltype(gate_up) first, decltype(down) second)
      : gate_up(std::move(first)), down(std::move(second)) {}

  /// From the same layer in another precision.
  explicit QuantizedExpertWeights(const Weights& layer, SourceLocation where = {})
      : gate_up(KeptWeight<gate_up_type>::from(layer.gate_up, Rule, where)),
        down(KeptWeight<down_type>::from(layer.down, Rule, where)) {}

  // There is nothing to train.
  void parameters(auto& /*list*/) const {}
};

template <BlockScaling Rule>
struct PrecisionOf<Mxfp8<Rule>> : PrecisionOf<FullPrecision> {
  template <class Op>
  using Operation = op::quantized<Op, Mxfp8<Rule>>;
};

template <BlockScaling Rule>
struct PrecisionOf<Mxfp8Weights<Rule>> : PrecisionOf<Mxfp8<Rule>> {
  template <AnyTensor W>
  using Weight = typename KeptWeight<W>::type;
  template <class Weights>
  using Pair = QuantizedExpertWeights<Weights, Rule>;

  template <AnyTensor W>
  static Weight<W> keep(const W& weight, SourceLocation where) {
    return KeptWeight<W>::from(weight, Rule, where);
  }

  static Array unblocked(const base::Handle& kept, const CallSite& site) { return mx::unblocked(array_of(kept), site); }

  template <QuantizedTensor Q>
  static auto stacked(const Q& kept, const LocalShape<dyn, dyn, dyn>& shape, SourceLocation /*where*/) {
    const TensorImpl& piece = *array_of(kept);
    const Layout layout = rules::in_blocks(with_shape(Layout{}, rules::decoded_type, extents_of(shape))).layout;
    return LocalMxfp8Tensor<LocalShape<dyn, dyn, dyn, mx::block_values>, typename Q::device_type>(
        mx::view_blocks(piece, piece.rank().alone(), layout, whole_box(layout)));
  }
};

// Stands for a layer's argument when the rule of its plain operation is asked: a quantised weight is unblocked.
template <class A>
struct Unblocked {
  using type = A;
};
template <QuantizedTensor Q>
struct Unblocked<Q> {
  using mesh = typename Q::mesh_type;
  static constexpr InferResult outcome =
      Traits<Q>::is_refused ? InferResult(Layout{}) : InferResult(rules::unblocked(Traits<Q>::declared));
  using type =
      std::conditional_t<Traits<Q>::is_refused, RefusedTensor<bf16, mesh>, typename Build<bf16, mesh, Unblocked>::type>;
};

// A layer's operation is judged as the plain one is, and then by `Self::blocks` of its arguments' layouts.
template <class Op, class Self>
struct BlockOperation {
  static constexpr const char* name = Definition<Op>::name;

  template <class X, class... Args>
  static constexpr InferResult infer() {
    if constexpr (constexpr Status v = rules::block_elements(Traits<X>::declared.dtype); !v.ok()) {
      return v;
    } else if constexpr (constexpr InferResult plain = Infer<Op, X, typename Unblocked<Args>::type...>::outcome;
                         !plain.ok()) {
      return plain;
    } else {
      const Status status = Self::blocks(Traits<X>::declared, Traits<typename Unblocked<Args>::type>::declared...);
      return status.ok() ? plain : status;
    }
  }
};

// A weight as the grouped layers read it, and the class that multiplies by it.
template <class Given>
struct GivenWeight;

template <class D, class W>
struct GivenWeight<Typed<D, W>> {
  template <class X, BlockScaling Rule>
  using Products = mx::BlockProducts<D, X, W, Rule>;
  static Array array(const Typed<D, W>& w, const CallSite& site) {
    described(w.array, site);
    return w.array;
  }
};

template <class D>
struct GivenWeight<Blocks<D>> {
  template <class X, BlockScaling Rule>
  using Products = mx::BlockProducts<D, X, mx::Block, Rule>;
  static Array array(const Blocks<D>& w, const CallSite& site) { return mx::unblocked(w.array, site); }
};

// An MLP's two weights, once their real sizes have been found to keep the blocks whole.
template <class Given, class X, BlockScaling Rule>
struct GivenMlp {
  using Products = typename GivenWeight<Given>::template Products<X, Rule>;

  GivenMlp(const Given& first, const Given& second, int lead, const CallSite& site)
      : fc1(GivenWeight<Given>::array(first, site)), fc2(GivenWeight<Given>::array(second, site)) {
    require(rules::block_mlp(fc1->layout, fc2->layout, lead), fc1->mesh, site);
  }

  Array fc1, fc2;
};

template <BlockScaling Rule>
struct Definition<op::quantized<op::grouped_linear, Mxfp8<Rule>>>
    : BlockOperation<op::grouped_linear, Definition<op::quantized<op::grouped_linear, Mxfp8<Rule>>>> {
  static constexpr Status blocks(const Layout& /*x*/, const Layout& w, const auto&... /*rest*/) {
    return rules::both_ways(w, 1, 2);
  }
  template <class D, class X, class W>
  static Array run(const Invocation& call, const Typed<D, X>& x, const W& given, compute::Counts counts) {
    const Array w = GivenWeight<W>::array(given, call);
    require(rules::both_ways(w->layout, 1, 2), w->mesh, call);
    return compute::grouped_linear<typename GivenWeight<W>::template Products<X, Rule>>(x.array, w, counts, call);
  }
};

template <class Pairs, BlockScaling Rule>
struct Definition<op::quantized<op::fused_mlp<Pairs>, Mxfp8<Rule>>>
    : BlockOperation<op::fused_mlp<Pairs>, Definition<op::quantized<op::fused_mlp<Pairs>, Mxfp8<Rule>>>> {
  static constexpr Status blocks(const Layout& /*x*/, const Layout& fc1, const Layout& fc2, const auto&... /*rest*/) {
    return rules::block_mlp(fc1, fc2, 1);
  }
  template <class D, class X, class W, class Scale>
  static Array run(const Invocation& call, const Typed<D, X>& x, const W& fc1, const W& fc2, const Scale& scale,
                   compute::Counts counts) {
    using Mlp = GivenMlp<W, X, Rule>;
    const Mlp w(fc1, fc2, 1, call);
    return compute::fused_mlp<typename Mlp::Products>(x.array, w.fc1, w.fc2, scale_array(scale), counts, Pairs::block,
                                                      call);
  }
};

template <BlockScaling Rule>
struct Definition<op::quantized<op::shared_expert, Mxfp8<Rule>>>
    : BlockOperation<op::shared_expert, Definition<op::quantized<op::shared_expert, Mxfp8<Rule>>>> {
  static constexpr Status blocks(const Layout& /*x*/, const Layout& gate_up, const Layout& down) {
    return rules::block_mlp(gate_up, down, 0);
  }
  // For the unfused path.
  static constexpr InferResult rule(const Layout& x, const Layout& gate_up, const Layout& down) {
    const Status status = blocks(x, gate_up, down);
    return status.ok() ? Definition<op::shared_expert>::rule(x, gate_up, down) : status;
  }
  template <class D, class X, class W>
  static Array run(const Invocation& call, const Typed<D, X>& x, const W& gate_up, const W& down) {
    using Mlp = GivenMlp<W, X, Rule>;
    const Mlp w(gate_up, down, 0, call);
    return compute::shared_expert<typename Mlp::Products>(x.array, w.fc1, w.fc2, call);
  }
};

template <BlockScaling Rule>
struct Definition<op::quantized<op::routed_experts, Mxfp8<Rule>>>
    : BlockOperation<op::routed_experts, Definition<op::quantized<op::routed_experts, Mxfp8<Rule>>>> {
  static constexpr Status blocks(const Layout& /*x*/, const Layout& /*ids*/, const Layout& /*weights*/,
                                 const Layout& gate_up, const Layout& down, const auto&... /*rest*/) {
    return rules::block_mlp(gate_up, down, 1);
  }
  template <class D, class X, class W>
  static Array run(const Invocation& call, const Typed<D, X>& x, const compute::Argument& ids,
                   const compute::Argument& weights, const W& gate_up, const W& down, bool meshes_have_one_type,
                   const compute::OverlapWork& overlap_work) {
    using Mlp = GivenMlp<W, X, Rule>;
    const Mlp w(gate_up, down, 1, call);
    return compute::routed_experts<typename Mlp::Products>(
        {x.array, ids.array, weights.array, w.fc1, w.fc2, meshes_have_one_type}, overlap_work, call);
  }
};

}  // namespace detail
}  // namespace typeshard
