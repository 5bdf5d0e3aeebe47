// Powers, of which the base or the exponent may be a scalar. No communication.
#pragma once

#include "typeshard/ops/arithmetic.hpp"

namespace typeshard {
namespace op {

/// Either operand may be a scalar type.
struct pow : BinaryOp<pow> {
  static constexpr const char* name = "pow";
  static constexpr Kinds elements = kinds::floating;
  static constexpr Role role_of(int /*k*/, bool /*is_real*/) { return Role::opaque; }

  struct Function {
    template <std::floating_point V>
    TYPESHARD_KERNEL V operator()(V base, V exponent) const {
      return math::pow(base, exponent);
    }
  };

  // As in PyTorch, both gradients are 0 where the formula would give 0 times infinity.
  struct Gradient {
    bool is_of_base;

    template <std::floating_point V>
    TYPESHARD_KERNEL V operator()(V dy, V base, V exponent) const {
      if (is_of_base) return exponent == 0 ? 0 : dy * exponent * math::pow(base, exponent - 1);
      return base == 0 && exponent >= 0 ? 0 : dy * math::pow(base, exponent) * math::log(base);
    }
  };

  // The square or the cube, or its gradient.
  struct Small : Vectorized {
    bool is_cube;

    template <Numeric V>
    TYPESHARD_KERNEL V operator()(const V& x) const {
      return is_cube ? x * x * x : x * x;
    }
    template <Numeric V>
    TYPESHARD_KERNEL V operator()(const V& dy, const V& x) const {
      return is_cube ? dy * 3 * x * x : dy * 2 * x;
    }
  };

  template <Device D, Floating T>
  static auto saved(const Context<D>& ctx, In<T> base, In<T> exponent) {
    return ctx.save_for_backward(base, exponent);
  }

  template <Device D, Floating T>
  auto forward(const Context<D>& ctx, Out<T> y, In<T> base, In<T> exponent) const {
    if (exponent || (scalar != 2 && scalar != 3)) return BinaryOp::forward(ctx, y, base, exponent);
    ctx.map(Small{{}, checked_scalar<T>(scalar, ctx->mesh, ctx->site) == 3}, y, base);
    return saved(ctx, base, exponent);
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, Out<T> d_base, Out<T> d_exponent, In<T> dy, In<T> base, In<T> exponent) const {
    if (!exponent && (scalar == 2 || scalar == 3)) return ctx.map(Small{{}, scalar == 3}, d_base, dy, base);
    map_to_gradient(ctx, 0, d_base, Gradient{true}, dy, operand<T>(base), operand<T>(exponent));
    map_to_gradient(ctx, 1, d_exponent, Gradient{false}, dy, operand<T>(base), operand<T>(exponent));
  }
};

}  // namespace op

/// For floating point. The operands broadcast as they do for `+`, and one may be a scalar.
template <class A, class B>
  requires detail::BinaryOperands<A, B>
auto pow(const A& base, const B& exponent, detail::SourceLocation where = {}) {
  return detail::call_binary<op::pow>(where, base, exponent);
}

}  // namespace typeshard
