// The larger or the smaller of two values, and bounds on both sides. NaN wins. None communicates.
#pragma once

#include "typeshard/ops/arithmetic.hpp"

namespace typeshard {
namespace detail {

template <Reduction Op>
struct Extremum : Vectorized {
  template <Numeric V>
  TYPESHARD_KERNEL V operator()(const V& a, const V& b) const {
    const V chosen = (Op == Reduction::max ? a > b : a < b) ? a : b;
    return a != a ? a : chosen;  // NOLINT(misc-redundant-expression)
  }
};

template <class Op, Reduction Kind>
struct ExtremumOp : BinaryOp<Op> {
  static constexpr Kinds elements = kinds::standard | kinds::small_integer;
  static constexpr bool commutes = true;
  static constexpr Role role_of(int /*k*/, bool /*is_real*/) { return Role::opaque; }
  using Function = Extremum<Kind>;

  // Operands that tie share the gradient.
  struct Gradient : Vectorized {
    template <Numeric V>
    TYPESHARD_KERNEL V operator()(const V& dy, const V& own, const V& other) const {
      const V share = own == other ? dy / 2 : dy;
      return (Kind == Reduction::max ? own < other : own > other) ? V{} : share;
    }
  };

  template <Device D, Element T>
  static auto saved(const Context<D>& ctx, In<T> a, In<T> b) {
    return ctx.save_for_backward(a, b);
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, Out<T> da, Out<T> db, In<T> dy, In<T> a, In<T> b) const {
    const TensorOrValue<T> left = this->template operand<T>(a), right = this->template operand<T>(b);
    map_to_gradient(ctx, 0, da, Gradient{}, dy, left, right);
    map_to_gradient(ctx, 1, db, Gradient{}, dy, right, left);
  }
};

}  // namespace detail

namespace op {

/// Either operand of these two may be a scalar type.
struct maximum : ExtremumOp<maximum, Reduction::max> {
  static constexpr const char* name = "maximum";
};
struct minimum : ExtremumOp<minimum, Reduction::min> {
  static constexpr const char* name = "minimum";
};

/// Either bound may be a scalar type.
struct clamp {
  static constexpr const char* name = "clamp";
  static constexpr OpTraits traits{.takes_any_split = true};
  static constexpr Kinds elements = maximum::elements;

  // Each stands for its bound if that is absent.
  Number scalars[2] = {};

  struct Function : Vectorized {
    template <Numeric V>
    TYPESHARD_KERNEL V operator()(const V& x, const V& low, const V& high) const {
      return Extremum<Reduction::min>{}(Extremum<Reduction::max>{}(x, low), high);
    }
  };

  // An x that equals a bound keeps the gradient.
  struct Gradient {
    int k;

    template <std::floating_point V>
    TYPESHARD_KERNEL V operator()(V dy, V x, V low, V high) const {
      return (k == 0 ? x >= low && x <= high : k == 1 ? x < low && low < high : x > high || high < low) ? dy : 0;
    }
  };

  static constexpr Aligned rule(rules::OperandLayout x, rules::OperandLayout low, rules::OperandLayout high) {
    Pattern pattern;
    pattern.dtype = x.layout->dtype;
    int dims = 0;
    for (const rules::OperandLayout& given : {x, low, high}) {
      if (given.layout == nullptr) continue;
      if (given.layout->dtype != pattern.dtype) return rules::refuse_elements(pattern.dtype, given.layout->dtype);
      dims = given.layout->dims > dims ? given.layout->dims : dims;
    }
    // x stands in for a scalar, so that the operands keep their positions.
    for (const rules::OperandLayout& given : {x, low.layout != nullptr ? low : x, high.layout != nullptr ? high : x}) {
      pattern.add(given, Role::opaque, dims - given.layout->dims, given.units);
    }
    pattern.keep(0, dims);
    return pattern;
  }

  template <AnyTensor X, class Low, class High>
  static constexpr InferResult infer() {
    for (const Status& status :
         {check_operands_of<X, Low, High>(elements), check_bound<X, Low>(), check_bound<X, High>()}) {
      if (!status.ok()) return status;
    }
    return Infer<Bounds, X, OrAbsent<Low, X>, OrAbsent<High, X>>::outcome;
  }

  // `checked_scalar` adds the scalars.
  static Digest digest(const OpCall& call) { return call.operand(1) ? 0 : 1; }

  template <Device D, Element T>
  auto forward(const Context<D>& ctx, Out<T> y, In<T> x, In<T> low, In<T> high) const {
    const Wide<T> least = checked_scalar<T>(scalars[0], ctx->mesh, ctx->site);
    const Wide<T> most = checked_scalar<T>(scalars[1], ctx->mesh, ctx->site);
    ctx.map(Function{}, y, x, TensorOrValue<T>{low, least}, TensorOrValue<T>{high, most});
    return ctx.save_for_backward(x, low, high);
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, Out<T> dx, Out<T> d_low, Out<T> d_high, In<T> dy, In<T> x, In<T> low,
                In<T> high) const {
    const TensorOrValue<T> least{low, static_cast<Wide<T>>(scalars[0])}, most{high, static_cast<Wide<T>>(scalars[1])};
    int k = 0;
    for (const TensorRef<T>& gradient : {dx, d_low, d_high}) {
      map_to_gradient(ctx, k, gradient, Gradient{k}, dy, x, least, most);
      ++k;
    }
  }

  template <class Bound, class X>
  using OrAbsent = std::conditional_t<AnyTensor<Bound>, Bound, Absent<typename X::element_type>>;

 private:
  struct Bounds {
    static constexpr Kinds elements = maximum::elements;
    static constexpr Aligned rule(rules::OperandLayout x, rules::OperandLayout low, rules::OperandLayout high) {
      return clamp::rule(x, low, high);
    }
  };

  template <class X, class Bound>
  static constexpr Status check_bound() {
    return AnyTensor<Bound> ? Status{} : check_scalar<Bound>(dtype_of<typename X::element_type>);
  }
};

}  // namespace op

/// The operands broadcast as they do for `+`, and one may be a scalar.
template <class A, class B>
  requires detail::BinaryOperands<A, B>
auto maximum(const A& a, const B& b, detail::SourceLocation where = {}) {
  return detail::call_binary<op::maximum>(where, a, b);
}
template <class A, class B>
  requires detail::BinaryOperands<A, B>
auto minimum(const A& a, const B& b, detail::SourceLocation where = {}) {
  return detail::call_binary<op::minimum>(where, a, b);
}

/// `minimum(maximum(x, low), high)`, with scalars or tensors as the bounds.
template <detail::AnyTensor X, detail::TensorOrScalar Low, detail::TensorOrScalar High>
auto clamp(const X& x, const Low& low, const High& high, detail::SourceLocation where = {}) {
  using T = typename X::element_type;
  return detail::call_op<detail::Infer<op::clamp, X, Low, High>>(
      where, op::clamp{{detail::scalar_in(low), detail::scalar_in(high)}}, x, detail::tensor_in<T>(low),
      detail::tensor_in<T>(high));
}

}  // namespace typeshard
