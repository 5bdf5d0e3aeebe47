// Chooses between two tensors, element by element.
#pragma once

#include <type_traits>

#include "typeshard/ops/arithmetic.hpp"

namespace typeshard {
namespace op {

/// Either of the last two operands may be a scalar type.
struct where {
  static constexpr const char* name = "where";
  static constexpr OpTraits traits{.result_like = 1, .takes_any_split = true};
  static constexpr Kinds elements = kinds::numbers;

  // Stands for b if that is absent.
  Number scalar = 0;
  double imaginary = 0;
  // Takes a where the condition is 0, so that a scalar can come first.
  bool is_reversed = false;

  struct Select : Vectorized {
    template <Numeric C, Numeric V>
    TYPESHARD_KERNEL V operator()(const C& condition, const V& a, const V& b) const {
      return math::select(condition != 0, a, b);
    }
  };

  struct Gradient : Vectorized {
    bool is_of_a;

    template <Numeric V, Numeric C>
    TYPESHARD_KERNEL V operator()(const V& dy, const C& condition) const {
      return is_of_a ? Select{}(condition, dy, V{}) : Select{}(condition, V{}, dy);
    }
  };

  static constexpr Aligned rule(rules::OperandLayout condition, rules::OperandLayout a, rules::OperandLayout b) {
    const DType type = a.layout->dtype;
    if (!is_integral(condition.layout->dtype)) return rules::refuse_floating(condition.layout->dtype);
    if (b.layout == nullptr) return rules::broadcast({condition.as(Role::opaque), a.as(Role::addend)}, type);
    if (type != b.layout->dtype) return rules::refuse_elements(type, b.layout->dtype);
    return rules::broadcast({condition.as(Role::opaque), a.as(Role::addend), b.as(Role::addend)}, type);
  }

  template <class S>
  static constexpr Aligned rule(rules::OperandLayout condition, rules::OperandLayout a, std::type_identity<S> /*b*/) {
    if (const Status status = check_scalar<S>(a.layout->dtype); !status.ok()) return status;
    return rule(condition, a, rules::OperandLayout{});
  }

  template <class S>
  static constexpr Aligned rule(rules::OperandLayout condition, std::type_identity<S> a, rules::OperandLayout b) {
    return rule(condition, b, a);
  }

  // `checked_scalar` adds the scalar.
  Digest digest(const OpCall& /*call*/) const { return is_reversed ? 1 : 0; }

  template <Device D, Element T, Integral C>
  auto forward(const Context<D>& ctx, Out<T> y, In<C> condition, In<T> a, In<T> b) const {
    const Wide<T> value = b ? Wide<T>{} : counted_once(checked_scalar<T>(scalar, ctx->mesh, ctx->site, imaginary), *y);
    const TensorOrValue<T> first{a, value}, second{b, value};
    ctx.map(Select{}, y, condition, is_reversed ? second : first, is_reversed ? first : second);
    return ctx.save_for_backward(condition);
  }

  template <Device D, Floating T, Integral C>
  void backward(const Context<D>& ctx, Out<C> /*none*/, Out<T> da, Out<T> db, In<T> dy, In<C> condition) const {
    map_to_gradient(ctx, 1, da, Gradient{{}, !is_reversed}, dy, condition);
    map_to_gradient(ctx, 2, db, Gradient{{}, false}, dy, condition);
  }
};

// Between two scalars.
template <class T>
struct where_scalars {
  static constexpr const char* name = "where";
  static constexpr Kinds elements = kinds::numbers;
  using result_type = T;

  Wide<T> a, b;

  static constexpr InferResult rule(const Layout& condition) {
    if (!is_integral(condition.dtype)) return rules::refuse_floating(condition.dtype);
    return rules::elementwise({{condition, 0, Role::opaque}}, dtype_of<T>).outcome;
  }

  template <Device D, Element Y, Integral C>
  void forward(const Context<D>& ctx, Out<Y> y, In<C> condition) const {
    ctx.map(where::Select{}, y, condition, Input<Y>{nullptr, a}, Input<Y>{nullptr, b});
  }
};

}  // namespace op

/// `a` where the bool or integer `condition` is not 0, else `b`. Either may be `Partial<Sum>`, or a scalar; two
/// scalars give their common type.
template <detail::AnyTensor C, detail::AnyTensor A, detail::AnyTensor B>
auto where(const C& condition, const A& a, const B& b, detail::SourceLocation call = {}) {
  return detail::call_op(call, op::where{}, condition, a, b);
}

template <detail::AnyTensor C, detail::AnyTensor A, detail::ScalarOrComplex B>
auto where(const C& condition, const A& a, const B& b, detail::SourceLocation call = {}) {
  return detail::call_op<detail::Infer<op::where, C, A, B>>(call,
                                                            op::where{detail::real_part(b), detail::imaginary_part(b)},
                                                            condition, a, detail::Absent<typename A::element_type>{});
}

template <detail::AnyTensor C, detail::ScalarOrComplex A, detail::AnyTensor B>
auto where(const C& condition, const A& a, const B& b, detail::SourceLocation call = {}) {
  return detail::call_op<detail::Infer<op::where, C, A, B>>(
      call, op::where{detail::real_part(a), detail::imaginary_part(a), true}, condition, b,
      detail::Absent<typename B::element_type>{});
}

template <detail::AnyTensor C, detail::Scalar A, detail::Scalar B>
auto where(const C& condition, A a, B b, detail::SourceLocation call = {}) {
  using T = std::common_type_t<A, B>;
  using V = detail::Wide<T>;
  return detail::call_op(call, op::where_scalars<T>{static_cast<V>(a), static_cast<V>(b)}, condition);
}

}  // namespace typeshard
