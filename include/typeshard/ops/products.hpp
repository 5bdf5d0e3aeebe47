// Matrix products. None communicates: contracting a split dimension gives a Partial sum.
#pragma once

#include "typeshard/compute/products.hpp"
#include "typeshard/ops/perform.hpp"

namespace typeshard {
namespace detail {

// Integer types of one DType are read as one.
template <Element X, Element W>
using WeightFor = std::conditional_t<Integer<X>, X, W>;

template <int In>
struct Definition<op::linear<In>> : Operation<op::linear<In>> {
  static constexpr const char* name = "linear";
  static constexpr InferResult rule(const Layout& x, const Layout& w) {
    return rules::linear(x, w, nullptr, In).outcome;
  }
  static constexpr InferResult rule(const Layout& x, const Layout& w, const Layout& bias) {
    return rules::linear(x, w, &bias, In).outcome;
  }
  template <class D, class X, class W>
  static Array run(const Invocation& call, const Typed<D, X>& x, const Typed<D, W>& w) {
    return compute::linear<D, X, WeightFor<X, W>>(x.array, w.array, nullptr, In, call);
  }
  template <class D, class X, class W, class B>
  static Array run(const Invocation& call, const Typed<D, X>& x, const Typed<D, W>& w, const Typed<D, B>& bias) {
    return compute::linear<D, X, WeightFor<X, W>, B>(x.array, w.array, &bias.array, In, call);
  }
};

template <>
struct Definition<op::matmul> : Operation<op::matmul> {
  static constexpr const char* name = "matmul";
  static constexpr InferResult rule(const Layout& a, const Layout& b) {
    return rules::matmul(broadcasting(a), broadcasting(b)).outcome;
  }
  template <class D, class X, class W>
  static Array run(const Invocation& call, const Typed<D, X>& a, const Typed<D, W>& b) {
    return compute::matmul<D, X, WeightFor<X, W>>(a, b, call);
  }
};

}  // namespace detail

/// x [batch..., in...] by w [out..., in...] gives [batch..., out...] in x's element type; `in...` is the last `In`
/// dimensions. A split batch or output dimension stays split, and a split input gives `Partial<Sum>`.
/// float, bf16 and f16 mix freely, and accumulate in fp32.
template <int In = 1, detail::AnyTensor X, detail::AnyTensor W>
auto linear(const X& x, const W& w, detail::SourceLocation where = {}) {
  return detail::perform<op::linear<In>>(where, x, w);
}

/// The same, plus bias [out...], which a Partial result counts once.
template <int In = 1, detail::AnyTensor X, detail::AnyTensor W, detail::AnyTensor B>
auto linear(const X& x, const W& w, const B& bias, detail::SourceLocation where = {}) {
  return detail::perform<op::linear<In>>(where, x, w, bias);
}

/// a [batch..., m, k] by b [batch..., k, n] gives [batch..., m, n], with the placements of `linear`. Batches
/// broadcast; an operand of one dimension is a vector of length k.
template <detail::AnyTensor A, detail::AnyTensor B>
auto matmul(const A& a, const B& b, detail::SourceLocation where = {}) {
  return detail::perform<op::matmul>(where, a, b);
}

}  // namespace typeshard
