// Quantising, decoding, and `linear` in MXFP8. None communicates.
#pragma once

#include <concepts>
#include <type_traits>

#include "typeshard/ops/perform.hpp"
#include "typeshard/quant/compute.hpp"
#include "typeshard/quant/tensor.hpp"

namespace typeshard {

/// The precision of a product or a layer whose operands are rounded to MXFP8, forward and backward. Parameters and
/// results keep their own element types.
template <BlockScaling Rule = BlockScaling::round_up>
struct Mxfp8 {};

namespace detail {

// A quantised argument of an operation.
template <Device D>
struct Blocks : compute::Argument {};

template <Device D>
struct PassedBlocks {
  using parameter = base::Handle;
  static Blocks<D> as_argument(const base::Handle& x) { return {{array_of(x)}}; }
};

template <QuantizedTensor Q>
struct Passed<Q> {
  using kind = PassedBlocks<typename Q::device_type>;
};

template <>
struct Definition<op::quantize> : Operation<op::quantize> {
  static constexpr InferResult rule(const Layout& x) { return rules::quantize(x); }
};

template <Element To>
struct Definition<op::dequantize<To>> : Operation<op::dequantize<To>> {
  static constexpr InferResult rule(const Layout& x) { return rules::dequantize(x, dtype_of<To>); }
};

template <int In, BlockScaling Rule>
struct Definition<op::quantized<op::linear<In>, Mxfp8<Rule>>> {
  static constexpr const char* name = "linear";

  template <class X, class W>
  static constexpr InferResult infer() {
    if constexpr (constexpr Status status = check_operands<X, W>(); !status.ok()) {
      return status;
    } else if constexpr (QuantizedTensor<X>) {
      InferResult y = rules::block_linear(Traits<X>::declared, Traits<W>::declared, In == 1 ? 2 : In, true);
      y.layout.dtype = DType::f32;
      return y;
    } else if constexpr (QuantizedTensor<W>) {
      return rules::stored_linear(Traits<X>::declared, Traits<W>::declared, In);
    } else {
      return rules::block_linear(Traits<X>::declared, Traits<W>::declared, In, false);
    }
  }

  template <class D, class X, class W>
  static Array run(const Invocation& call, const Typed<D, X>& x, const Typed<D, W>& w) {
    return mx::linear<D, X, W>(x.array, w.array, In, Rule, call);
  }
  template <class D, class X>
  static Array run(const Invocation& call, const Typed<D, X>& x, const Blocks<D>& w) {
    return mx::linear<D, X, mx::Block>(In == 1 ? mx::in_blocks(x.array, call) : x.array, w.array, In == 1 ? 2 : In,
                                       Rule, call);
  }
};

}  // namespace detail

/// x [..., blocks, 32] as an `Mxfp8Tensor` of the same shape and placements, whose bytes are the same on any mesh.
/// It has no gradient, and throws if x is being tracked.
template <BlockScaling Rule = BlockScaling::round_up, detail::AnyTensor X>
auto quantize(const X& x, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::quantize, X>;
  using M = typename detail::Traits<X>::mesh;
  if constexpr (Inferred::ok) {
    return detail::BuildQuantized<M, Inferred>(detail::mx::quantize<typename X::device_type, typename X::element_type>(
        array_of(x), Rule, {"quantize", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedQuantized<M>();
  }
}

/// The values that x stands for, in the same shape and placements.
template <Element T = float, detail::QuantizedTensor Q>
auto dequantize(const Q& x, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::dequantize<T>, Q>;
  using M = typename Q::mesh_type;
  if constexpr (Inferred::ok) {
    return typename detail::Build<T, M, Inferred>::type(
        detail::mx::dequantize<typename Q::device_type, T>(array_of(x), {"dequantize", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<T, M>();
  }
}

/// `linear<In>(x, w)` of both operands rounded to MXFP8 along the inputs. Each of the two gradients rounds its own
/// operands from the originals, along the outputs and along the batch. Neither operand may be Partial, and w is split
/// only between blocks, of its inputs and of its outputs.
template <int In = 1, detail::AnyTensor X, detail::AnyTensor W, BlockScaling Rule>
auto linear(const X& x, const W& w, Mxfp8<Rule> /*precision*/, detail::SourceLocation where = {}) {
  return detail::perform<op::quantized<op::linear<In>, Mxfp8<Rule>>>(where, x, w);
}

/// The same with a stored weight [out..., blocks, 32], which is decoded as it is used; x gets a gradient. x is
/// [batch..., blocks * 32], or, for `linear<2>`, [batch..., blocks, 32].
template <int In = 1, detail::AnyTensor X, detail::QuantizedTensor W, BlockScaling Rule = BlockScaling::round_up>
auto linear(const X& x, const W& w, Mxfp8<Rule> /*precision*/ = {}, detail::SourceLocation where = {}) {
  return detail::perform<op::quantized<op::linear<In>, Mxfp8<Rule>>>(where, x, w);
}

/// The same for an x [batch..., blocks, 32] that is quantised already. The result is in float.
template <int In = 1, detail::QuantizedTensor X, detail::QuantizedTensor W>
auto linear(const X& x, const W& w, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::quantized<op::linear<In>, Mxfp8<>>, X, W>;
  using M = typename X::mesh_type;
  if constexpr (Inferred::ok) {
    using detail::mx::Block;
    const detail::CallSite site{"linear", where};
    const detail::OpScope scope = scope_of(array_of(x), site);
    return typename detail::Build<float, M, Inferred>::type(
        finished(scope,
                 detail::mx::linear<typename X::device_type, Block, Block>(array_of(x), array_of(w), In == 1 ? 2 : In,
                                                                           BlockScaling{}, site),
                 site));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<float, M>();
  }
}

}  // namespace typeshard
