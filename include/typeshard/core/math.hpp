// The arithmetic that formulas are written in. Here are its scalar forms; backend/cpu/math.hpp adds those for vectors.
#pragma once

#include <concepts>
#include <type_traits>

#include "typeshard/core/kernel.hpp"

namespace typeshard::detail {

// A scalar, or on the CPU a GNU vector.
template <class V>
concept Numeric = (!std::is_class_v<V> && !std::is_pointer_v<V>) || AnyComplex<V>;

// The base of a functor that takes vectors too. The CPU calls any other one lane at a time.
struct Vectorized {};

template <class Lambda>
struct VectorizedLambda : Lambda, Vectorized {};

template <class Lambda>
TYPESHARD_KERNEL VectorizedLambda<Lambda> vectorized(const Lambda& lambda) {
  return {lambda, {}};
}

namespace math {

// The type of a vector's elements, or a scalar's own.
template <class V>
struct LaneOf {
  using type = V;
};
template <class V>
  requires(!std::is_arithmetic_v<V>)
struct LaneOf<V> {
  using type = std::remove_cvref_t<decltype(V{}[0])>;
};
template <Numeric V>
using Lane = typename LaneOf<V>::type;

// Unsigned arithmetic wraps where signed would be undefined.
template <Element V>
TYPESHARD_KERNEL auto wrapping(V x) {
  if constexpr (Integer<V>) {
    return static_cast<std::make_unsigned_t<V>>(x);
  } else {
    return x;
  }
}

// The result of a comparison, as 0 or 1.
TYPESHARD_KERNEL std::int32_t flags(bool is_true) { return is_true ? 1 : 0; }

template <Element V>
TYPESHARD_KERNEL V select(bool is_true, V a, V b) {
  return is_true ? a : b;
}

// <cmath> is not worth its build time, and nvcc has included it already.
// clang-format off
#ifdef __CUDACC__
#define TYPESHARD_LIBM(name) using std::name;
#else
#define TYPESHARD_LIBM(name) \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#endif
// clang-format on
TYPESHARD_LIBM(exp)
TYPESHARD_LIBM(log)
TYPESHARD_LIBM(sqrt)
TYPESHARD_LIBM(sin)
TYPESHARD_LIBM(cos)
TYPESHARD_LIBM(tanh)
TYPESHARD_LIBM(log1p)
TYPESHARD_LIBM(erf)
TYPESHARD_LIBM(erfc)
TYPESHARD_LIBM(fabs)
#undef TYPESHARD_LIBM
#ifdef __CUDACC__
using std::fma, std::pow;
#else
inline float pow(float x, float y) { return __builtin_powf(x, y); }
inline double pow(double x, double y) { return __builtin_pow(x, y); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
#endif

// For values that were stored as T. A GPU's short form is off by about |x| units in a float's last place, far below
// what 16 bits hold, and the long one would make their kernels wait for arithmetic instead of memory.
template <Floating T>
TYPESHARD_KERNEL Wide<T> exp_for(Wide<T> x) {
#ifdef __CUDA_ARCH__
  if constexpr (Half<T>) return __expf(x);
#endif
  return exp(x);
}

// For a divisor of at least 1 and a small numerator, where a GPU's short form is within two units in the last place.
template <std::floating_point V>
TYPESHARD_KERNEL V fast_divide(V numerator, V divisor) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<V, float>) return __fdividef(numerator, divisor);
#endif
  return numerator / divisor;
}

// The type in which a row's few scalars are worked out. Double costs nothing on a CPU, and much on most GPUs.
template <std::floating_point V>
#ifdef __CUDA_ARCH__
using Precise = V;
#else
using Precise = double;
#endif

// The NaN of -infinity * 0 becomes the limit.
template <std::floating_point V>
TYPESHARD_KERNEL V times_gate(V x, V gate) {
  return gate == 0 ? -V{0} : x * gate;
}

template <std::floating_point V>
TYPESHARD_HOST_DEVICE V sigmoid(V x) {
  const V small = exp(-fabs(x));
  return fast_divide(x < 0 ? small : V{1}, 1 + small);
}

template <std::floating_point V>
TYPESHARD_HOST_DEVICE V silu(V x) {
  return times_gate(x, sigmoid(x));
}

template <std::floating_point V>
TYPESHARD_HOST_DEVICE V gelu(V x) {
  return times_gate(x, erfc(x * static_cast<V>(-0.7071067811865476)) / 2);
}

template <std::floating_point V>
TYPESHARD_HOST_DEVICE V gelu_tanh(V x) {
  return times_gate(x, sigmoid(static_cast<V>(1.5957691216057308) * x * (1 + static_cast<V>(0.044715) * x * x)));
}

}  // namespace math

// The value that a reduction ignores.
template <Reduction Op, Element T>
inline constexpr Wide<RealPart<T>> identity =
    Op == Reduction::sum ? 0 : (Op == Reduction::max ? lowest<RealPart<T>> : highest<RealPart<T>>);

// One step of a reduction. NaN wins, as in PyTorch.
template <Reduction Op>
struct Fold {
  template <Element V>
  TYPESHARD_KERNEL V operator()(V a, V b) const {
    if constexpr (Op == Reduction::sum) {
      return static_cast<V>(math::wrapping(a) + math::wrapping(b));
    } else {
      if constexpr (Floating<V>) {
        if (__builtin_isnan(a)) return a;
      }
      return (Op == Reduction::max ? a > b : a < b) ? a : b;
    }
  }
};

using Add = Fold<Reduction::sum>;

struct ScalarIdentity {
  template <Numeric V>
  TYPESHARD_KERNEL V operator()(const V& x) const {
    return x;
  }
};

struct Identity : ScalarIdentity, Vectorized {};

}  // namespace typeshard::detail
