// Kernels that make each element of the result from the matching elements of their operands.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "typeshard/backend/cuda/fold.hpp"
#include "typeshard/backend/cuda/map.hpp"
#include "typeshard/backend/cuda/queue.hpp"
#include "typeshard/core/kernel_arguments.hpp"

namespace typeshard::detail::gpu {

// For a divisor of at least 1 and a small numerator, where the short form is within two units in the last place.
template <std::floating_point V>
__device__ __forceinline__ V divide_tame(V numerator, V divisor) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<V, float>) return __fdividef(numerator, divisor);
#endif
  return numerator / divisor;
}

template <std::floating_point V>
__device__ __forceinline__ V sigmoid_of(V x) {
  const V small = std::exp(-std::fabs(x));
  return divide_tame(x < 0 ? small : V{1}, 1 + small);
}

// The NaN of -infinity * 0 becomes the limit.
template <std::floating_point V>
__device__ __forceinline__ V times_gate(V x, V gate) {
  return gate == 0 ? -V{0} : x * gate;
}

template <Unary Op>
struct UnaryFunction {
  template <Element V>
  __device__ __forceinline__ V operator()(V x) const {
    if constexpr (Op == Unary::negate) {
      return static_cast<V>(-wrapping(x));
    } else if constexpr (Op == Unary::relu) {
      return Fold<Reduction::max>{}(V{}, x);
    } else if constexpr (Op == Unary::abs) {
      return x > 0 ? x : static_cast<V>(0 - wrapping(x));
    } else if constexpr (Op == Unary::silu) {
      return times_gate(x, sigmoid_of(x));
    } else if constexpr (Op == Unary::gelu) {
      return times_gate(x, std::erfc(x * static_cast<V>(-0.7071067811865476)) / 2);
    } else if constexpr (Op == Unary::gelu_tanh) {
      const V cubic = static_cast<V>(1.5957691216057308) * x * (1 + static_cast<V>(0.044715) * x * x);
      return times_gate(x, sigmoid_of(cubic));
    } else if constexpr (Op == Unary::exp) {
      return std::exp(x);
    } else if constexpr (Op == Unary::log) {
      return std::log(x);
    } else if constexpr (Op == Unary::sqrt) {
      return std::sqrt(x);
    } else if constexpr (Op == Unary::tanh) {
      return std::tanh(x);
    } else {
      static_assert(Op == Unary::sigmoid);
      return sigmoid_of(x);
    }
  }
};

// erfc takes more instructions than the memory traffic of 16-bit values can hide.
template <Half T>
struct ShortGelu {
  __device__ __forceinline__ float operator()(float x) const {
    // The normal distribution's tail is t e^(-x^2 / 2) times this least-squares fit, to 4e-6 of its value.
    const float t = divide_tame(4.0F, 4 + std::fabs(x));
    const float high = ((-0.0754298273F * t + 0.279996576F) * t - 0.172574346F) * t + 0.20706077F;
    const float fit = ((high * t + 0.0560180433F) * t + 0.105561453F) * t + 0.099368606F;
    const float tail = t * fit * exp_for<T>(x * x * -0.5F);
    return times_gate(x, x < 0 ? tail : 1 - tail);
  }
};

template <Binary Op>
struct BinaryFunction {
  template <Element V>
  __device__ __forceinline__ auto operator()(V a, V b) const {
    if constexpr (Op == Binary::add) return static_cast<V>(wrapping(a) + wrapping(b));
    if constexpr (Op == Binary::subtract) return static_cast<V>(wrapping(a) - wrapping(b));
    if constexpr (Op == Binary::multiply) return static_cast<V>(wrapping(a) * wrapping(b));
    if constexpr (Op == Binary::divide) return a / b;
    if constexpr (Op == Binary::less) return std::int32_t{a < b};
    if constexpr (Op == Binary::less_equal) return std::int32_t{a <= b};
    if constexpr (Op == Binary::greater) return std::int32_t{a > b};
    if constexpr (Op == Binary::greater_equal) return std::int32_t{a >= b};
    if constexpr (Op == Binary::equal) return std::int32_t{a == b};
    if constexpr (Op == Binary::not_equal) return std::int32_t{a != b};
  }
};

// Truncates towards zero, and wraps the one quotient that does not fit.
struct DivideIntegers {
  Alarm alarm;

  template <Integer V>
  __device__ V operator()(V numerator, V divisor) const {
    if (divisor == 0) {
      alarm.raise(0);
      return 0;
    }
    if constexpr (std::is_signed_v<V>) {
      if (divisor == -1) return static_cast<V>(-wrapping(numerator));
    }
    return numerator / divisor;
  }
};

struct Select {
  template <Integer C, Element V>
  __device__ __forceinline__ V operator()(C condition, V a, V b) const {
    return condition != 0 ? a : b;
  }
};

struct GatedSilu {
  template <std::floating_point V>
  __device__ __forceinline__ V operator()(V gate, V up) const {
    return times_gate(gate, sigmoid_of(gate)) * up;
  }
};

struct ElementwiseKernels {
  template <Unary Op, Element T>
  static void unary(Queue& queue, Index count, T* out, const T* x) {
    if constexpr (Op == Unary::gelu && Half<T>) {
      map(queue, ShortGelu<T>{}, one_run(count), out, Input<T>{x});
    } else {
      map(queue, UnaryFunction<Op>{}, one_run(count), out, Input<T>{x});
    }
  }

  template <Binary Op, Element Out, Element T>
  static void binary(Queue& queue, const Loops<2>& loops, Out* out, Input<T> a, Input<T> b,
                     [[maybe_unused]] const Guard& guard) {
    if constexpr (Op == Binary::divide && Integer<T>) {
      // The host can see a scalar, so it need not wait to refuse one.
      if (b.data == nullptr && b.value == 0 && loops.size() > 0) guard.raise(guard, 0);
      map(queue, DivideIntegers{device_of(queue).arm(guard)}, loops, out, a, b);
    } else {
      map(queue, BinaryFunction<Op>{}, loops, out, a, b);
    }
  }

  template <Integer C, Element T>
  static void select(Queue& queue, const Loops<3>& loops, T* out, Input<C> condition, Input<T> a, Input<T> b) {
    map(queue, Select{}, loops, out, condition, a, b);
  }

  template <Element To, Element From>
  static void cast(Queue& queue, Index count, To* out, const From* x) {
    map(queue, Unchanged{}, one_run(count), out, Input<From>{x});
  }

  // x is [rows, 2, length].
  template <Floating T>
  static void swiglu(Queue& queue, Index rows, Index length, T* out, const T* x) {
    if (rows == 0 || length == 0) return;
    const Loops<2> loops = rows_of(rows, length, 2 * length, 2 * length);
    map(queue, GatedSilu{}, loops, out, Input<T>{x}, Input<T>{x + length});
  }
};

}  // namespace typeshard::detail::gpu
