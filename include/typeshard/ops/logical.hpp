// Logic on tensors, in which any value but 0 is true. Results are 32-bit 0 or 1, as comparisons give. None
// communicates.
#pragma once

#include <cstdint>

#include "typeshard/ops/arithmetic.hpp"
#include "typeshard/ops/reduce.hpp"

namespace typeshard {
namespace detail {

struct IsTrue : Vectorized {
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return math::flags(x != 0); }
};

struct IsPositive : Vectorized {
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return math::flags(x > 0); }
};

// `any` is the maximum of the flags, and `all` their minimum.
template <Reduction Op>
struct AnyOrAll {
  static constexpr const char* name = Op == Reduction::max ? "any" : "all";
  static constexpr OpTraits traits{.takes_any_split = true};
  static constexpr Kinds elements = kinds::ordered;

  int dim;

  constexpr InferResult rule(const Layout& x) const { return rules::reduction(x, dim, Role::opaque, Op, DType::i32); }

  template <Device D, Integer Y, Element T>
  void forward(const Context<D>& ctx, Out<Y> y, In<T> x) const {
    const TensorRef<Y> flags = ctx.template empty_like<Y>(x);
    ctx.map(IsTrue{}, flags, x);
    Kernels<D>::template reduce<Op>(ctx->queue(), reduced_span(*x, dim), y.data(), flags.data(), Y{1});
    // An empty piece gives the lowest or the highest integer.
    ctx.map(IsPositive{}, y, y);
  }
};

}  // namespace detail

namespace op {

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses)
#define TYPESHARD_LOGICAL(tag, symbol) \
  struct tag : BinaryOp<tag, true> { \
    static constexpr const char* name = #tag; \
    static constexpr Kinds elements = kinds::ordered; \
    static constexpr Role role_of(int, bool) { return Role::opaque; } \
    struct Function : Vectorized { \
      template <Numeric V> TYPESHARD_KERNEL auto operator()(const V& a, const V& b) const { return IsTrue{}(a) symbol IsTrue{}(b); } \
    }; \
  };
// NOLINTEND(bugprone-macro-parentheses)
// clang-format on
TYPESHARD_LOGICAL(logical_and, &)
TYPESHARD_LOGICAL(logical_or, |)
TYPESHARD_LOGICAL(logical_xor, ^)
#undef TYPESHARD_LOGICAL

struct logical_not {
  static constexpr const char* name = "logical_not";
  static constexpr OpTraits traits{.takes_any_split = true};
  static constexpr Kinds elements = kinds::ordered;

  static constexpr InferResult rule(const Layout& x) {
    return rules::elementwise({{x, 0, Role::opaque}}, DType::i32).outcome;
  }

  template <Device D, Integer Y, Element T>
  static void forward(const Context<D>& ctx, Out<Y> y, In<T> x) {
    ctx.map(equal::Function{}, y, x, Input<T>{});
  }
};

template <int Dim = all_dims>
struct any : Along<AnyOrAll<Reduction::max>, Dim> {};
template <int Dim = all_dims>
struct all : Along<AnyOrAll<Reduction::min>, Dim> {};

}  // namespace op

/// The operands have one element type, and broadcast as they do for `+`.
template <detail::AnyTensor A, detail::AnyTensor B>
auto logical_and(const A& a, const B& b, detail::SourceLocation where = {}) {
  return detail::call_binary<op::logical_and>(where, a, b);
}
template <detail::AnyTensor A, detail::AnyTensor B>
auto logical_or(const A& a, const B& b, detail::SourceLocation where = {}) {
  return detail::call_binary<op::logical_or>(where, a, b);
}
template <detail::AnyTensor A, detail::AnyTensor B>
auto logical_xor(const A& a, const B& b, detail::SourceLocation where = {}) {
  return detail::call_binary<op::logical_xor>(where, a, b);
}
template <detail::AnyTensor X>
auto logical_not(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::logical_not{}, x);
}

/// Drops dimension `Dim`, or all of them. Over a split dimension the result is `Partial<Max>`.
template <int Dim = detail::all_dims, detail::AnyTensor X>
auto any(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::any<Dim>, X>>(where, op::any<Dim>::make(), x);
}

/// Like `any`, giving `Partial<Min>`.
template <int Dim = detail::all_dims, detail::AnyTensor X>
auto all(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::all<Dim>, X>>(where, op::all<Dim>::make(), x);
}

TYPESHARD_MISUSE(any, dimension_argument, x)
TYPESHARD_MISUSE(all, dimension_argument, x)

}  // namespace typeshard
