// Complex numbers as kernels see them: std::complex cannot be used on a GPU, and its header is slow to compile.
#pragma once

#include <concepts>
#include <type_traits>

#include "typeshard/core/index.hpp"

namespace typeshard::detail {

template <std::floating_point V>
struct Complex {
  V re, im;

  Complex() = default;
  TYPESHARD_HOST_DEVICE constexpr Complex(V real_part, V imaginary_part) : re(real_part), im(imaginary_part) {}
  template <class From>
    requires std::is_arithmetic_v<From>
  TYPESHARD_HOST_DEVICE constexpr Complex(From x) : re(static_cast<V>(x)), im(0) {}

  TYPESHARD_HOST_DEVICE constexpr V real() const { return re; }
  TYPESHARD_HOST_DEVICE constexpr V imag() const { return im; }

  TYPESHARD_HOST_DEVICE friend bool operator==(Complex a, Complex b) { return a.re == b.re && a.im == b.im; }
  TYPESHARD_HOST_DEVICE friend Complex operator-(Complex a) { return {-a.re, -a.im}; }
  TYPESHARD_HOST_DEVICE friend Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  TYPESHARD_HOST_DEVICE friend Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
  TYPESHARD_HOST_DEVICE friend Complex operator*(Complex a, Complex b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
  // Smith's algorithm, which does not overflow by squaring the divisor.
  TYPESHARD_HOST_DEVICE friend Complex operator/(Complex a, Complex b) {
    if (b.im == 0) return {a.re / b.re, a.im / b.re};
    if ((b.re < 0 ? -b.re : b.re) < (b.im < 0 ? -b.im : b.im)) {
      a = {a.im, -a.re};
      b = {b.im, -b.re};
    }
    const V ratio = b.im / b.re;
    const V scale = b.re + b.im * ratio;
    return {(a.re + a.im * ratio) / scale, (a.im - a.re * ratio) / scale};
  }
};

// The type of a complex number's two parts; any other type is its own. Also matches std::complex and its like in
// libcu++ and Thrust, without their headers.
template <class T>
struct PartOf {
  using type = T;
};
template <template <class> class C, class V>
  requires((std::same_as<V, float> || std::same_as<V, double>) && sizeof(C<V>) == 2 * sizeof(V) &&
           requires(V part) { C<V>(part, part).real() + C<V>(part, part).imag(); })
struct PartOf<C<V>> {
  using type = V;
};
template <class T>
using RealPart = typename PartOf<T>::type;

template <class T>
concept AnyComplex = !std::same_as<RealPart<T>, T>;

// The type in which kernels get elements of T.
template <class T>
struct InKernels {
  using type = T;
};
template <AnyComplex T>
struct InKernels<T> {
  using type = Complex<RealPart<T>>;
};

}  // namespace typeshard::detail
