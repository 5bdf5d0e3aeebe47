// Functions of one element at a time. They keep x's type, and all but `negate` refuse Partial.
#pragma once

#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/ops/op.hpp"

namespace typeshard {
namespace detail {

// What the gradient is worked out from.
enum class Saves : std::uint8_t { nothing, input, result };

// Op is the function itself, and has `gradient(dy, saved)`.
template <class Op, Saves Kept>
struct UnaryOp : Vectorized {
  static constexpr OpTraits traits{.is_pointwise = true, .rematerialize = Kept == Saves::input};
  static constexpr bool takes_integers = false;

  struct Gradient : Vectorized {
    template <Numeric V>
    TYPESHARD_KERNEL V operator()(const V& dy, const V& saved) const {
      return Op::gradient(dy, saved);
    }
  };

  static constexpr InferResult rule(const Layout& x) {
    return rules::pointwise(x, Kept == Saves::nothing ? Role::factor : Role::opaque, !Op::takes_integers);
  }

  template <Device D, Element T>
  static auto forward(const Context<D>& ctx, Out<T> y, In<T> x) {
    if constexpr (Half<T> && !std::same_as<D, Cpu> && requires { typename Op::template ForHalves<T>; }) {
      ctx.map(typename Op::template ForHalves<T>{}, y, x);
    } else {
      ctx.map(Op{}, y, x);
    }
    if constexpr (Kept == Saves::input) return ctx.save_for_backward(x);
    if constexpr (Kept == Saves::result) return ctx.save_for_backward(y);
  }

  template <Device D, Floating T>
  static void backward(const Context<D>& ctx, Out<T> dx, In<T> dy, In<T> saved) {
    ctx.map(Gradient{}, dx, dy, saved);
  }

  // A function that saves nothing is linear, and its own gradient.
  template <Device D, Floating T>
  static void backward(const Context<D>& ctx, Out<T> dx, In<T> dy) {
    ctx.map(Op{}, dx, dy);
  }
};

// The activations' derivatives have reached their limits by here, and an infinity would turn them into NaN.
template <Numeric V>
TYPESHARD_KERNEL V bounded(const V& x) {
  const V below = x > 1000 ? V{} + 1000 : x;
  return below < -1000 ? V{} - 1000 : below;
}

}  // namespace detail

namespace op {

struct negate : UnaryOp<negate, Saves::nothing> {
  static constexpr const char* name = "negate";
  static constexpr Kinds elements = kinds::arithmetic;
  static constexpr bool takes_integers = true;
  template <Numeric V>
  TYPESHARD_KERNEL V operator()(const V& x) const {
    return V(-math::wrapping(x));
  }
};

struct relu : UnaryOp<relu, Saves::result> {
  static constexpr const char* name = "relu";
  static constexpr bool takes_integers = true;
  template <Numeric V>
  TYPESHARD_KERNEL V operator()(const V& x) const {
    if constexpr (std::is_unsigned_v<V>) {
      return x;
    } else {
      return x < 0 ? V{} : x;
    }
  }
  template <Numeric V>
  TYPESHARD_KERNEL static V gradient(const V& dy, const V& y) {
    return y <= 0 ? V{} : dy;
  }
};

struct abs : UnaryOp<abs, Saves::input> {
  static constexpr const char* name = "abs";
  static constexpr bool takes_integers = true;
  template <Numeric V>
  TYPESHARD_KERNEL V operator()(const V& x) const {
    // Subtracting from 0 turns -0 into 0.
    return x > 0 ? x : V(0 - math::wrapping(x));
  }
  template <Numeric V>
  TYPESHARD_KERNEL static V gradient(const V& dy, const V& x) {
    return (x > 0 ? dy : V{}) - (x < 0 ? dy : V{});
  }
};

struct silu : UnaryOp<silu, Saves::input> {
  static constexpr const char* name = "silu";
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return math::silu(x); }
  template <Numeric V>
  TYPESHARD_KERNEL static V gradient(const V& dy, const V& x) {
    const V b = bounded(x);
    const V s = math::sigmoid(b);
    return dy * (s + b * s * (1 - s));
  }
};

struct gelu : UnaryOp<gelu, Saves::input> {
  static constexpr const char* name = "gelu";
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return math::gelu(x); }
  template <Numeric V>
  TYPESHARD_KERNEL static V gradient(const V& dy, const V& x) {
    using T = math::Lane<V>;
    const V b = bounded(x);
    // gelu(x) / x is the normal distribution's integral, which has long been flat this close to 0.
    const V away = b * b < T(1e-36) ? V{} + T(1e-18) : b;
    return dy * (math::gelu(away) / away + b * math::exp(b * b * T(-0.5)) * T(0.3989422804014327));
  }

  // On a GPU, erfc takes more instructions than the memory traffic of 16-bit values can hide.
  template <Half T>
  struct ForHalves {
    TYPESHARD_KERNEL float operator()(float x) const {
      // The normal distribution's tail is t e^(-x^2 / 2) times this least-squares fit, to 4e-6 of its value.
      const float t = math::fast_divide(4.0F, 4 + math::fabs(x));
      const float high = ((-0.0754298273F * t + 0.279996576F) * t - 0.172574346F) * t + 0.20706077F;
      const float fit = ((high * t + 0.0560180433F) * t + 0.105561453F) * t + 0.099368606F;
      const float tail = t * fit * math::exp_for<T>(x * x * -0.5F);
      return math::times_gate(x, x < 0 ? tail : 1 - tail);
    }
  };
};

struct gelu_tanh : UnaryOp<gelu_tanh, Saves::input> {
  static constexpr const char* name = "gelu_tanh";
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return math::gelu_tanh(x); }
  template <Numeric V>
  TYPESHARD_KERNEL static V gradient(const V& dy, const V& x) {
    constexpr auto first = math::Lane<V>(1.5957691216057308);
    constexpr auto third = math::Lane<V>(1.5957691216057308 * 0.044715);
    const V b = bounded(x);
    const V s = math::sigmoid(b * (b * b * third + first));
    return dy * (s + b * s * (1 - s) * (b * b * (3 * third) + first));
  }
};

struct exp : UnaryOp<exp, Saves::result> {
  static constexpr const char* name = "exp";
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return math::exp(x); }
  TYPESHARD_KERNEL static auto gradient(const Numeric auto& dy, const Numeric auto& y) { return dy * y; }
};

struct log : UnaryOp<log, Saves::input> {
  static constexpr const char* name = "log";
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return math::log(x); }
  TYPESHARD_KERNEL static auto gradient(const Numeric auto& dy, const Numeric auto& x) { return dy / x; }
};

struct sqrt : UnaryOp<sqrt, Saves::result> {
  static constexpr const char* name = "sqrt";
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return math::sqrt(x); }
  TYPESHARD_KERNEL static auto gradient(const Numeric auto& dy, const Numeric auto& y) { return dy / (y + y); }
};

struct tanh : UnaryOp<tanh, Saves::result> {
  static constexpr const char* name = "tanh";
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return math::tanh(x); }
  TYPESHARD_KERNEL static auto gradient(const Numeric auto& dy, const Numeric auto& y) { return dy * (1 - y * y); }
};

struct sigmoid : UnaryOp<sigmoid, Saves::result> {
  static constexpr const char* name = "sigmoid";
  TYPESHARD_KERNEL auto operator()(const Numeric auto& x) const { return math::sigmoid(x); }
  TYPESHARD_KERNEL static auto gradient(const Numeric auto& dy, const Numeric auto& y) { return dy * (y * (1 - y)); }
};

}  // namespace op

// All but relu and abs are for floating point.

/// NaN stays NaN.
template <detail::AnyTensor X>
auto relu(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::relu{}, x);
}

/// The lowest signed integer wraps to itself.
template <detail::AnyTensor X>
auto abs(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::abs{}, x);
}

/// `x * sigmoid(x)`
template <detail::AnyTensor X>
auto silu(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::silu{}, x);
}

/// The exact form, with erf.
template <detail::AnyTensor X>
auto gelu(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::gelu{}, x);
}

/// The approximation with tanh, as in GPT-2.
template <detail::AnyTensor X>
auto gelu_tanh(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::gelu_tanh{}, x);
}

template <detail::AnyTensor X>
auto exp(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::exp{}, x);
}

template <detail::AnyTensor X>
auto log(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::log{}, x);
}

template <detail::AnyTensor X>
auto sqrt(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::sqrt{}, x);
}

template <detail::AnyTensor X>
auto tanh(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::tanh{}, x);
}

template <detail::AnyTensor X>
auto sigmoid(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::sigmoid{}, x);
}

}  // namespace typeshard
