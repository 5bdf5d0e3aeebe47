// Elementary functions and roundings of one element at a time. None communicates.
#pragma once

#include "typeshard/ops/unary.hpp"

namespace typeshard {
namespace detail {

template <Numeric V>
TYPESHARD_KERNEL V magnitude(const V& x) {
  return x < 0 ? -x : x;
}

// To the nearest even. Numbers as large as `whole` have no fraction, so adding it rounds.
template <Numeric V>
TYPESHARD_KERNEL V nearest(const V& x) {
  using T = math::Lane<V>;
  constexpr auto whole = static_cast<T>(sizeof(T) == 4 ? 0x1p23 : 0x1p52);
  const V size = magnitude(x);
  const V rounded = size < whole ? (size + whole) - whole : size;
  const V with_sign = x < 0 ? -rounded : rounded;
  return x == 0 ? x : with_sign;
}

// The gradient of a step function.
struct FlatGradient {
  template <Numeric V>
  TYPESHARD_KERNEL static V gradient(const V& /*dy*/, const V& /*x*/) {
    return V{};
  }
};

}  // namespace detail

namespace op {

struct rsqrt : UnaryOp<rsqrt, Saves::result> {
  static constexpr const char* name = "rsqrt";
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return 1 / math::sqrt(x); }
  TYPESHARD_KERNEL static auto gradient(const Numeric auto& dy, const Numeric auto& y) { return dy * (y * y * y) / -2; }
};

struct sin : UnaryOp<sin, Saves::input> {
  static constexpr const char* name = "sin";
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return math::sin(x); }
  TYPESHARD_KERNEL static auto gradient(const Numeric auto& dy, const Numeric auto& x) { return dy * math::cos(x); }
};

struct cos : UnaryOp<cos, Saves::input> {
  static constexpr const char* name = "cos";
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return math::cos(x); }
  TYPESHARD_KERNEL static auto gradient(const Numeric auto& dy, const Numeric auto& x) { return -dy * math::sin(x); }
};

struct erf : UnaryOp<erf, Saves::input> {
  static constexpr const char* name = "erf";
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return math::erf(x); }
  template <Numeric V>
  TYPESHARD_KERNEL static V gradient(const V& dy, const V& x) {
    return dy * math::exp(-(x * x)) * math::Lane<V>(1.1283791670955126);
  }
};

struct log1p : UnaryOp<log1p, Saves::input> {
  static constexpr const char* name = "log1p";
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return math::log1p(x); }
  TYPESHARD_KERNEL static auto gradient(const Numeric auto& dy, const Numeric auto& x) { return dy / (1 + x); }
};

struct floor : UnaryOp<floor, Saves::input>, FlatGradient {
  static constexpr const char* name = "floor";
  template <Numeric V>
  TYPESHARD_KERNEL V operator()(const V& x) const {
    const V rounded = nearest(x);
    return rounded > x ? rounded - 1 : rounded;
  }
};

struct round : UnaryOp<round, Saves::input>, FlatGradient {
  static constexpr const char* name = "round";
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return nearest(x); }
};

struct softplus {
  static constexpr const char* name = "softplus";
  static constexpr OpTraits traits{.is_pointwise = true, .rematerialize = true};

  double beta = 1, threshold = 20;

  template <std::floating_point T>
  struct Function : Vectorized {
    T beta, threshold;

    template <Numeric V>
    TYPESHARD_KERNEL V operator()(const V& x) const {
      const V z = x * beta;
      const V smooth = ((z > 0 ? z : V{}) + math::log1p(math::exp(-magnitude(z)))) / beta;
      return z > threshold ? x : smooth;
    }
    template <Numeric V>
    TYPESHARD_KERNEL V operator()(const V& dy, const V& x) const {
      const V smooth = dy * math::sigmoid(x * beta);
      return x * beta > threshold ? dy : smooth;
    }
  };

  static constexpr InferResult rule(const Layout& x) { return rules::pointwise(x, Role::opaque, true); }

  template <Device D, Floating T>
  auto forward(const Context<D>& ctx, Out<T> y, In<T> x) const {
    ctx.map(function<Wide<T>>(), y, x);
    return ctx.save_for_backward(x);
  }
  template <Device D, Floating T>
  void backward(const Context<D>& ctx, Out<T> dx, In<T> dy, In<T> x) const {
    ctx.map(function<Wide<T>>(), dx, dy, x);
  }

  template <std::floating_point T>
  Function<T> function() const {
    return {{}, static_cast<T>(beta), static_cast<T>(threshold)};
  }
};

struct isfinite {
  static constexpr const char* name = "isfinite";
  static constexpr OpTraits traits{.is_pointwise = true};

  struct Function : Vectorized {
    TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return math::flags(x * 0 == 0); }
  };

  static constexpr InferResult rule(const Layout& x) {
    return rules::elementwise({{x, 0, Role::opaque}}, DType::i32).outcome;
  }

  template <Device D, Integer Y, Element T>
  static void forward(const Context<D>& ctx, Out<Y> y, In<T> x) {
    ctx.map(Function{}, y, x);
  }
};

}  // namespace op

// All but isfinite are for floating point.

/// `1 / sqrt(x)`
template <detail::AnyTensor X>
auto rsqrt(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::rsqrt{}, x);
}

template <detail::AnyTensor X>
auto sin(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::sin{}, x);
}

template <detail::AnyTensor X>
auto cos(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::cos{}, x);
}

template <detail::AnyTensor X>
auto erf(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::erf{}, x);
}

template <detail::AnyTensor X>
auto log1p(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::log1p{}, x);
}

template <detail::AnyTensor X>
auto floor(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::floor{}, x);
}

/// Halves go to the even neighbour.
template <detail::AnyTensor X>
auto round(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::round{}, x);
}

/// `log(1 + exp(beta * x)) / beta`, or x where `beta * x` is over `threshold`.
template <detail::AnyTensor X>
auto softplus(const X& x, double beta = 1, double threshold = 20, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::softplus{beta, threshold}, x);
}

/// 32-bit 0 or 1, like a comparison.
template <detail::AnyTensor X>
auto isfinite(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::isfinite{}, x);
}

}  // namespace typeshard
