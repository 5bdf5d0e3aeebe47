// Elementwise operations. None communicates: operands must be split alike, or be replicated where another is split.
#pragma once

#include <type_traits>

#include "typeshard/autograd/engine.hpp"
#include "typeshard/compute/elementwise.hpp"
#include "typeshard/ops/perform.hpp"

namespace typeshard {
namespace detail {

template <class Op, Unary Kind>
struct UnaryOperation : Operation<Op> {
  static constexpr InferResult rule(const Layout& x) { return rules::unary(Kind, x); }

  template <class D, class T>
  static Array run(const Invocation& call, const Typed<D, T>& x) {
    return compute::unary<D, T, Kind>(x.array, call);
  }
};

// A scalar on the left of an operator, which carries the caller's location.
template <bool IsReal>
struct LeftScalar {
  compute::Number value;
  SourceLocation where;

  template <Scalar S>
    requires(IsReal != std::integral<S>)
  LeftScalar(S scalar, SourceLocation call = {}) : value(static_cast<compute::Number>(scalar)), where(call) {}
};

// An integer of any type, without loss.
struct WholeNumber {
  compute::Number value;
  explicit operator compute::Number() const { return value; }
};

template <class Op, Binary Kind>
struct BinaryOperation : Operation<Op> {
  static constexpr InferResult rule(const Layout& a, const Layout& b) {
    return rules::binary(Kind, broadcasting(a), broadcasting(b)).outcome;
  }
  template <class S>
  static constexpr InferResult rule(const Layout& x, std::type_identity<S> /*scalar*/, Side side = Side::right) {
    if (LocalExtent<S> && x.axes > 0) return Status{rule::local_scalar};
    if (!is_floating(x.dtype) && !AnySize<S> && !std::same_as<S, WholeNumber>) {
      return Status{rule::real_scalar, {element_fact(x.dtype)}};
    }
    return rules::with_scalar(Kind, x, side);
  }
  template <class S>
  static constexpr InferResult rule(std::type_identity<S> scalar, const Layout& x) {
    return rule(x, scalar, Side::left);
  }

  template <class D, class T, class U>
  static Array run(const Invocation& call, const Typed<D, T>& a, const Typed<D, U>& b) {
    return compute::binary<D, T, Kind>(a, b, call);
  }
  template <class D, class T, class S>
  static Array run(const Invocation& call, const Typed<D, T>& x, const S& scalar) {
    return compute::binary_with_scalar<D, T, Kind>(x.array, static_cast<compute::Number>(scalar), Side::right, call);
  }
  template <class D, class T, class S>
  static Array run(const Invocation& call, const S& scalar, const Typed<D, T>& x) {
    return compute::binary_with_scalar<D, T, Kind>(x.array, static_cast<compute::Number>(scalar), Side::left, call);
  }
};

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses)
#define TYPESHARD_DEFINE(tag, Base, Kinds) \
  template <> struct Definition<op::tag> : Base<op::tag, Kinds::tag> { static constexpr const char* name = #tag; };
// NOLINTEND(bugprone-macro-parentheses)
// clang-format on
TYPESHARD_DEFINE(negate, UnaryOperation, Unary)
TYPESHARD_DEFINE(relu, UnaryOperation, Unary)
TYPESHARD_DEFINE(abs, UnaryOperation, Unary)
TYPESHARD_DEFINE(silu, UnaryOperation, Unary)
TYPESHARD_DEFINE(gelu, UnaryOperation, Unary)
TYPESHARD_DEFINE(gelu_tanh, UnaryOperation, Unary)
TYPESHARD_DEFINE(exp, UnaryOperation, Unary)
TYPESHARD_DEFINE(log, UnaryOperation, Unary)
TYPESHARD_DEFINE(sqrt, UnaryOperation, Unary)
TYPESHARD_DEFINE(tanh, UnaryOperation, Unary)
TYPESHARD_DEFINE(sigmoid, UnaryOperation, Unary)
TYPESHARD_DEFINE(add, BinaryOperation, Binary)
TYPESHARD_DEFINE(subtract, BinaryOperation, Binary)
TYPESHARD_DEFINE(multiply, BinaryOperation, Binary)
TYPESHARD_DEFINE(divide, BinaryOperation, Binary)
TYPESHARD_DEFINE(less, BinaryOperation, Binary)
TYPESHARD_DEFINE(less_equal, BinaryOperation, Binary)
TYPESHARD_DEFINE(greater, BinaryOperation, Binary)
TYPESHARD_DEFINE(greater_equal, BinaryOperation, Binary)
TYPESHARD_DEFINE(equal, BinaryOperation, Binary)
TYPESHARD_DEFINE(not_equal, BinaryOperation, Binary)
#undef TYPESHARD_DEFINE

template <class Op>
struct Definition<op::assign<Op>> {
  template <AnyTensor X, class B>
  static constexpr InferResult infer() {
    const InferResult result = Infer<Op, X, B>::outcome;
    return result.ok() ? rules::assignable(Traits<X>::declared, result.layout) : result;
  }
};

// That is how PyTorch updates a parameter in place. Here the model's handle would keep its old value.
// The input of a pipeline's stage is a leaf only because of where the model was cut.
[[gnu::noinline]] inline void refuse_update(const Array& x, const CallSite& site) {
  const autograd::GradNode* leaf = autograd::origin_of(described(x, site));
  const bool is_trained = leaf != nullptr && leaf->is_leaf() && leaf->collects() && !leaf->is_finished_at_once;
  if (!is_trained && !x->is_frozen) return;
  fail_on(
      x->rank().index(), site,
      "typeshard: a compound assignment gives the handle a new tensor, so it cannot update a parameter, or anything "
      "else that requires a gradient or is frozen; write into it, as in redistribute_into(w, w - step), use an "
      "optimizer, or name the new tensor, as in auto z = x + y",
      "");
}

template <class Op, class X, class B>
auto assign(SourceLocation where, X& x, const B& b) {
  using Inferred = Infer<op::assign<Op>, X, B>;
  if constexpr (Inferred::ok) {
    const CallSite site{Definition<Op>::name, where};
    refuse_update(array_of(x), site);
    x = X(converted(array_of(perform<Op>(where, x, b)), declared_extents<typename X::shape_type>, site));
  } else {
    Reason<Inferred>::raise();
  }
}

template <Element To>
struct Definition<op::cast<To>> : Operation<op::cast<To>> {
  static constexpr const char* name = "cast";
  static constexpr InferResult rule(const Layout& x) { return rules::cast(x, dtype_of<To>); }
  template <class D, class T>
  static Array run(const Invocation& call, const Typed<D, T>& x) {
    autograd::bridge<D, T, To>(x.array);
    return compute::cast<D, To, T>(x.array, call);
  }
};

template <>
struct Definition<op::where> : Operation<op::where> {
  static constexpr const char* name = "where";
  static constexpr InferResult rule(const Layout& condition, const Layout& a, const Layout& b) {
    return rules::where(broadcasting(condition), broadcasting(a), broadcasting(b)).outcome;
  }
  template <class S>
  static constexpr InferResult rule(const Layout& condition, const Layout& a, std::type_identity<S> /*b*/) {
    if (!is_floating(a.dtype) && !std::integral<S>) return Status{rule::real_scalar, {element_fact(a.dtype)}};
    return rule(condition, a, rules::scalar_like(a));
  }

  template <class D, class C, class T, Scalar S>
  static Array run(const Invocation& call, const Typed<D, C>& condition, const Typed<D, T>& a, const S& b) {
    const Array scalar = compute::scalar_array<T>(a.array, static_cast<compute::Number>(b), call);
    return compute::where<D, C, T>(condition, a, {scalar}, call);
  }
  template <class D, class C, class T, class U>
  static Array run(const Invocation& call, const Typed<D, C>& condition, const Typed<D, T>& a, const Typed<D, U>& b) {
    return compute::where<D, C, T>(condition, a, b, call);
  }
};

template <>
struct Definition<op::swiglu> : Operation<op::swiglu> {
  static constexpr const char* name = "swiglu";
  static constexpr InferResult rule(const Layout& x) { return rules::swiglu(x); }
  template <class D, class T>
  static Array run(const Invocation& call, const Typed<D, T>& x) {
    return compute::swiglu<D, T>(x.array, call);
  }
};

}  // namespace detail

/// `+ - * /` and `< <= > >=` take tensors of one element type, or a tensor and a scalar; only a missing dimension or
/// an unsplit static 1 broadcasts. Comparisons give 32-bit 0 or 1. Of a `Partial<Sum>`, they admit what is linear,
/// and count a replicated addend once. The forms with a tensor on the left are friends of the tensor types.
/// `x += y` is `x = x + y`, and likewise `-= *= /=`: copies of the handle keep the old value.
// clang-format off
#define TYPESHARD_SCALAR_ON_LEFT(symbol, tag) \
  template <detail::AnyTensor X> auto operator symbol(detail::LeftScalar<true> s, const X& x) { \
    return detail::perform<op::tag>(s.where, s.value, x); } \
  template <detail::AnyTensor X> auto operator symbol(detail::LeftScalar<false> s, const X& x) { \
    return detail::perform<op::tag>(s.where, detail::WholeNumber{s.value}, x); }
// clang-format on
TYPESHARD_SCALAR_ON_LEFT(+, add)
TYPESHARD_SCALAR_ON_LEFT(-, subtract)
TYPESHARD_SCALAR_ON_LEFT(*, multiply)
TYPESHARD_SCALAR_ON_LEFT(/, divide)
TYPESHARD_SCALAR_ON_LEFT(<, less)
TYPESHARD_SCALAR_ON_LEFT(<=, less_equal)
TYPESHARD_SCALAR_ON_LEFT(>, greater)
TYPESHARD_SCALAR_ON_LEFT(>=, greater_equal)
#undef TYPESHARD_SCALAR_ON_LEFT

/// Elementwise comparisons like `<`. They have names, so that `==` never means anything but one truth value.
template <detail::AnyTensor A, detail::TensorOrScalar B>
auto equal(const A& a, const B& b, detail::SourceLocation where = {}) {
  return detail::perform<op::equal>(where, a, b);
}
template <detail::AnyTensor A, detail::TensorOrScalar B>
auto not_equal(const A& a, const B& b, detail::SourceLocation where = {}) {
  return detail::perform<op::not_equal>(where, a, b);
}

/// `a` where the integer `condition` is not 0, else `b`, which may be a scalar. `a` and `b` may be `Partial<Sum>`.
template <detail::AnyTensor C, detail::AnyTensor A, detail::TensorOrScalar B>
auto where(const C& condition, const A& a, const B& b, detail::SourceLocation call = {}) {
  return detail::perform<op::where, typename A::element_type>(call, condition, a, b);
}

/// Converts each element: to the nearest even between floating types; towards zero, saturating and with NaN as 0,
/// into integers; wrapping between integers. A `Partial<Sum>` may only widen.
template <Element To, detail::AnyTensor X>
auto cast(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::cast<To>, To>(where, x);
}

/// `silu(x[..., 0, :]) * x[..., 1, :]` of an x of shape [..., 2, features], whose pairs must not be split.
template <detail::AnyTensor X>
auto swiglu(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::swiglu>(where, x);
}

// The rest keep x's type and refuse Partial. All but relu and abs are for floating point.

/// NaN stays NaN.
template <detail::AnyTensor X>
auto relu(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::relu>(where, x);
}

/// The lowest signed integer wraps to itself.
template <detail::AnyTensor X>
auto abs(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::abs>(where, x);
}

/// `x * sigmoid(x)`
template <detail::AnyTensor X>
auto silu(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::silu>(where, x);
}

/// The exact form, with erf.
template <detail::AnyTensor X>
auto gelu(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::gelu>(where, x);
}

/// The approximation with tanh, as in GPT-2.
template <detail::AnyTensor X>
auto gelu_tanh(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::gelu_tanh>(where, x);
}

template <detail::AnyTensor X>
auto exp(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::exp>(where, x);
}

template <detail::AnyTensor X>
auto log(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::log>(where, x);
}

template <detail::AnyTensor X>
auto sqrt(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::sqrt>(where, x);
}

template <detail::AnyTensor X>
auto tanh(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::tanh>(where, x);
}

template <detail::AnyTensor X>
auto sigmoid(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::sigmoid>(where, x);
}

}  // namespace typeshard
