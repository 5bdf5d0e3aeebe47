// Arithmetic and comparisons of two tensors, or of a tensor and a scalar. None communicates.
#pragma once

#include "typeshard/ops/op.hpp"
#include "typeshard/ops/scalar.hpp"

namespace typeshard {
namespace detail {

// A scalar on the left of an operator, which carries the caller's location.
template <bool IsReal>
struct LeftScalar {
  Number value;
  SourceLocation where;

  template <Scalar S>
    requires(IsReal != std::integral<S>)
  LeftScalar(S scalar, SourceLocation call = {}) : value(static_cast<Number>(scalar)), where(call) {}
};

// An integer of any type, without loss.
struct WholeNumber {
  Number value;
  explicit operator Number() const { return value; }
};

// Op has a functor `Function`, and `role_of` each operand. A scalar is an absent operand.
template <class Op, bool Compares = false>
struct BinaryOp {
  static constexpr OpTraits traits{.is_pointwise = true, .is_binary_map = !Compares};
  static constexpr Kinds elements = kinds::arithmetic;
  static constexpr bool commutes = false;

  Number scalar = 0;
  double imaginary = 0;

  static constexpr Role role(int k, DType type) { return Op::role_of(k, !is_integral(type)); }

  static constexpr Aligned rule(rules::OperandLayout a, rules::OperandLayout b) {
    const DType type = (a.layout != nullptr ? a : b).layout->dtype;
    const DType result = Compares ? DType::i32 : type;
    if (a.layout == nullptr) return rules::elementwise({b.as(role(1, type))}, result).outcome;
    if (b.layout == nullptr) return rules::elementwise({a.as(role(0, type))}, result).outcome;
    if (type != b.layout->dtype) return rules::refuse_elements(type, b.layout->dtype);
    return rules::broadcast({a.as(role(0, type)), b.as(role(1, type))}, result);
  }

  template <class S>
  static constexpr Aligned rule(rules::OperandLayout x, std::type_identity<S> /*scalar*/, bool is_on_left = false) {
    if (LocalExtent<S> && x.layout->axes > 0) return Status{rule::local_scalar};
    const Status status = check_scalar<S>(x.layout->dtype, AnySize<S> || std::same_as<S, WholeNumber>);
    if (!status.ok()) return status;
    return is_on_left ? rule(rules::OperandLayout{}, x) : rule(x, rules::OperandLayout{});
  }

  template <class S>
  static constexpr Aligned rule(std::type_identity<S> scalar, rules::OperandLayout x) {
    return rule(x, scalar, true);
  }

  // `checked_scalar` adds the scalar itself.
  static Digest digest(const OpCall& call) { return !call.operand(0) && !Op::commutes ? 1 : 0; }

  template <Device D, Element Y, Element T>
  auto forward(const Context<D>& ctx, Out<Y> y, In<T> a, In<T> b) const {
    Wide<T> value{};
    if (!a || !b) value = checked_scalar<T>(scalar, ctx->mesh, ctx->site, imaginary);
    if (Op::role_of(0, true) == Role::addend && (!a || !b)) value = counted_once(value, *y);
    const TensorOrValue<T> left{a, value};
    const TensorOrValue<T> right{b, value};
    if constexpr (requires { Op::integer_function(ctx, right); }) {
      ctx.map(Op::integer_function(ctx, right), y, left, right);
    } else {
      ctx.map(typename Op::Function{}, y, left, right);
    }
    if (Op::role_of(0, true) == Role::factor && ((a && b) || value != 1)) {
      ctx->call->factors = Op::commutes ? bit(0) | bit(1) : bit(0);
    }
    return Op::saved(ctx, a, b);
  }

  template <Device D, Element T>
  static void saved(const Context<D>& /*ctx*/, In<T> /*a*/, In<T> /*b*/) {}

  template <Floating T>
  TensorOrValue<T> operand(In<T> x) const {
    return {x, static_cast<Wide<T>>(scalar)};
  }
};

// Writes function(dy, inputs...) to operand k's gradient, summed along the dimensions that k was broadcast in.
template <Device D, Floating T, class Function, class... Inputs>
void map_to_gradient(const Context<D>& ctx, int k, Out<T> gradient, const Function& function, In<T> dy,
                     const Inputs&... inputs) {
  if (!gradient) return;
  // Empty pieces have as many elements whether or not one was broadcast. Reproducible mode goes by the whole tensors.
  const bool is_summed = ctx->rank().reproducible() != nullptr
                             ? gradient.dims() != dy.dims() || unit_dims(gradient->layout) != 0
                             : gradient.numel() != dy.numel() || dy.numel() == 0;
  if (!is_summed) return ctx.map(function, gradient, dy, inputs...);
  const Array terms = allocate(dy->mesh, as_type(dy->layout, dtype_of<Wide<T>>), dy->box, ctx->site);
  ctx.map(function, ctx->template ref<Wide<T>>(terms), dy, inputs...);
  ctx->grad->accumulate_broadcast(k, terms, dy->layout);
}

// Truncates towards zero, and wraps the one quotient that does not fit.
template <class Assert>
struct DivideIntegers {
  Assert check;

  template <Integer V>
  TYPESHARD_KERNEL V operator()(V numerator, V divisor) const {
    if (divisor == 0) {
      check.raise(0);
      return 0;
    }
    if constexpr (std::is_signed_v<V>) {
      if (divisor == -1) return static_cast<V>(-math::wrapping(numerator));
    }
    return numerator / divisor;
  }
};

[[noreturn]] TYPESHARD_COLD inline void report_division(const DeviceAssert& failed, Index /*divisor*/) {
  fail_on(failed.rank, failed.site, "typeshard: an integer was divided by zero");
}

}  // namespace detail

namespace op {

/// Either operand of these, and of the comparisons, may be a scalar type.
struct add : BinaryOp<add> {
  static constexpr const char* name = "add";
  static constexpr bool commutes = true;
  static constexpr Role role_of(int /*k*/, bool /*is_real*/) { return Role::addend; }
  using Function = Plus;

  template <Device D, Floating T>
  static void backward(const Context<D>& ctx, In<T> dy) {
    for (int k = 0; k < 2; ++k) ctx->grad->accumulate_broadcast(k, array_of(dy), dy->layout);
  }
};

struct subtract : BinaryOp<subtract> {
  static constexpr const char* name = "subtract";
  static constexpr Role role_of(int /*k*/, bool /*is_real*/) { return Role::addend; }

  struct Function : Vectorized {
    template <Numeric V>
    TYPESHARD_KERNEL V operator()(const V& a, const V& b) const {
      return V(math::wrapping(a) - math::wrapping(b));
    }
  };

  template <Device D, Floating T>
  static void backward(const Context<D>& ctx, Out<T> /*da*/, Out<T> db, In<T> dy) {
    ctx->grad->accumulate_broadcast(0, array_of(dy), dy->layout);
    map_to_gradient(ctx, 1, db, Times{}, dy, Input<T>{nullptr, -1});
  }
};

struct multiply : BinaryOp<multiply> {
  static constexpr const char* name = "multiply";
  static constexpr bool commutes = true;
  static constexpr Role role_of(int /*k*/, bool /*is_real*/) { return Role::factor; }
  using Function = Times;

  template <Device D, Element T>
  static auto saved(const Context<D>& ctx, In<T> a, In<T> b) {
    return ctx.save_for_backward(needed_by(bit(1), a), needed_by(bit(0), b));
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, Out<T> da, Out<T> db, In<T> dy, In<T> a, In<T> b) const {
    map_to_gradient(ctx, 0, da, Times{}, dy, operand<T>(b));
    map_to_gradient(ctx, 1, db, Times{}, dy, operand<T>(a));
  }
};

struct divide : BinaryOp<divide> {
  static constexpr const char* name = "divide";
  static constexpr Role role_of(int k, bool is_real) { return k == 0 && is_real ? Role::factor : Role::opaque; }

  using Function = Quotient;

  struct DivisorGradient : Vectorized {
    template <Numeric V>
    TYPESHARD_KERNEL V operator()(const V& dy, const V& a, const V& b) const {
      return -(dy / b * a / b);
    }
  };

  template <Device D, Integral T>
  static auto integer_function(const Context<D>& ctx, const TensorOrValue<T>& b) {
    const DeviceAssert check{report_division, ctx->rank().index(), ctx->site};
    // The host can see a scalar, so it need not wait for a GPU to refuse one.
    if (!b.tensor && b.value == 0 && holds_data<D> && ctx->call->result()->box.count > 0) check.raise(0);
    auto armed = Kernels<D>::arm(ctx->queue(), check);
    return DivideIntegers<decltype(armed)>{armed};
  }

  template <Device D, Element T>
  static auto saved(const Context<D>& ctx, In<T> a, In<T> b) {
    return ctx.save_for_backward(needed_by(bit(1), a), b);
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, Out<T> da, Out<T> db, In<T> dy, In<T> a, In<T> b) const {
    map_to_gradient(ctx, 0, da, Function{}, dy, operand<T>(b));
    map_to_gradient(ctx, 1, db, DivisorGradient{}, dy, operand<T>(a), operand<T>(b));
  }
};

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses)
#define TYPESHARD_COMPARISON(tag, symbol, taken) \
  struct tag : BinaryOp<tag, true> { \
    static constexpr const char* name = #tag; \
    static constexpr Kinds elements = kinds::taken; \
    static constexpr Role role_of(int, bool) { return Role::opaque; } \
    struct Function : Vectorized { \
      template <Numeric V> TYPESHARD_KERNEL auto operator()(const V& a, const V& b) const { return math::flags(a symbol b); } \
    }; \
  };
// NOLINTEND(bugprone-macro-parentheses)
// clang-format on
TYPESHARD_COMPARISON(less, <, ordered)
TYPESHARD_COMPARISON(less_equal, <=, ordered)
TYPESHARD_COMPARISON(greater, >, ordered)
TYPESHARD_COMPARISON(greater_equal, >=, ordered)
TYPESHARD_COMPARISON(equal, ==, numbers)
TYPESHARD_COMPARISON(not_equal, !=, numbers)
#undef TYPESHARD_COMPARISON

/// `x += y` and its like, for `Op` one of the first four.
template <class Op>
struct assign {
  template <AnyTensor X, class B>
  static constexpr InferResult infer() {
    const InferResult result = Infer<Op, X, B>::outcome;
    return result.ok() ? rules::assignable(Traits<X>::declared, result.layout) : result;
  }
};

}  // namespace op

namespace detail {

template <class A, class B>
concept BinaryOperands = TensorOrScalar<A> && TensorOrScalar<B> && (AnyTensor<A> || AnyTensor<B>);

// An argument that may be a tensor or a scalar, as an operand and as the number that stands for an absent one.
template <Element T, class X>
decltype(auto) tensor_in([[maybe_unused]] const X& x) {
  if constexpr (AnyTensor<X>) {
    return x;
  } else {
    return Absent<T>{};
  }
}
template <class X>
Number scalar_in([[maybe_unused]] const X& x) {
  if constexpr (!AnyTensor<X>) return real_part(x);
  return 0;
}

// One of a and b may be a scalar.
template <class Op, class A, class B>
auto call_binary(SourceLocation where, const A& a, const B& b) {
  using Inferred = Infer<Op, A, B>;
  using T = typename Anchor<A, B>::element_type;
  if constexpr (!Inferred::ok) {
    Reason<Inferred>::raise();
    return RefusedTensor<T, typename Inferred::mesh>();
  } else if constexpr (!AnyTensor<A>) {
    return call_op<Inferred>(where, Op{{real_part(a), imaginary_part(a)}}, Absent<T>{}, b);
  } else if constexpr (!AnyTensor<B>) {
    return call_op<Inferred>(where, Op{{real_part(b), imaginary_part(b)}}, a, Absent<T>{});
  } else {
    return call_op<Inferred>(where, Op{}, a, b);
  }
}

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
      "optimizer, or name the new tensor, as in auto z = x + y");
}

template <class Op, class X, class B>
auto call_assign(SourceLocation where, X& x, const B& b) {
  using Inferred = Infer<op::assign<Op>, X, B>;
  if constexpr (Inferred::ok) {
    const CallSite site{Op::name, where};
    refuse_update(array_of(x), site);
    x = X(converted(array_of(call_binary<Op>(where, x, b)), declared_extents<typename X::shape_type>, site));
  } else {
    Reason<Inferred>::raise();
  }
}

}  // namespace detail

/// `+ - * /` and `< <= > >=` take tensors of one element type, or a tensor and a scalar; only a missing dimension or
/// an unsplit static 1 broadcasts. Comparisons give 32-bit 0 or 1. Of a `Partial<Sum>`, they admit what is linear,
/// and count a replicated addend once. The forms with a tensor on the left are friends of the tensor types.
/// `x += y` is `x = x + y`, and likewise `-= *= /=`: copies of the handle keep the old value.
// clang-format off
#define TYPESHARD_SCALAR_ON_LEFT(symbol, tag) \
  template <detail::AnyTensor X> auto operator symbol(detail::LeftScalar<true> s, const X& x) { \
    return detail::call_binary<op::tag>(s.where, s.value, x); } \
  template <detail::AnyTensor X> auto operator symbol(detail::LeftScalar<false> s, const X& x) { \
    return detail::call_binary<op::tag>(s.where, detail::WholeNumber{s.value}, x); }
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
template <detail::AnyTensor A, class B>
  requires detail::TensorOrScalar<B> || detail::AnyComplex<B>
auto equal(const A& a, const B& b, detail::SourceLocation where = {}) {
  return detail::call_binary<op::equal>(where, a, b);
}
template <detail::AnyTensor A, class B>
  requires detail::TensorOrScalar<B> || detail::AnyComplex<B>
auto not_equal(const A& a, const B& b, detail::SourceLocation where = {}) {
  return detail::call_binary<op::not_equal>(where, a, b);
}

}  // namespace typeshard
