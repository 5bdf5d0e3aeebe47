// Scalars that are arguments of operations.
#pragma once

#include <string>

#include "typeshard/runtime/entry.hpp"
#include "typeshard/sharding/rules.hpp"

namespace typeshard::detail {

// Holds every double and every 64-bit integer exactly, on the platforms that we support.
using Number = long double;

template <class S>
Number real_part(const S& scalar) {
  if constexpr (AnyComplex<S>) {
    return scalar.real();
  } else {
    return static_cast<Number>(scalar);
  }
}

template <class S>
double imaginary_part([[maybe_unused]] const S& scalar) {
  if constexpr (AnyComplex<S>) {
    return scalar.imag();
  } else {
    return 0;
  }
}

// Whether a tensor of this type takes a scalar of type S.
template <class S>
constexpr Status check_scalar(DType type, bool is_whole = std::integral<S>) {
  if (AnyComplex<S> && !is_complex(type)) return {rule::complex_scalar, {element_fact(type)}};
  return is_integral(type) && !is_whole ? Status{rule::real_scalar, {element_fact(type)}} : Status{};
}

template <Element T>
Wide<T> checked_scalar(Number value, const DeviceMesh& mesh, const CallSite& site, double /*imaginary*/ = 0) {
  if (Integral<T> && (value < static_cast<Number>(lowest<T>) || value > static_cast<Number>(highest<T>))) {
    const std::string digits = std::to_string(value);
    fail_on(mesh.rank().index(), site, "typeshard: the scalar does not fit the tensor's element type; cast the tensor",
            join({"element ", name_of(dtype_of<T>), ", given ", digits.substr(0, digits.find('.'))}));
  }
  const auto nearest = static_cast<double>(value);
  check_arguments(mesh, {argument_bits(nearest), argument_bits(Integral<T> ? static_cast<double>(value - nearest) : 0)},
                  site);
  return static_cast<Wide<T>>(value);
}

template <Element T>
  requires AnyComplex<T>
T checked_scalar(Number value, const DeviceMesh& mesh, const CallSite& site, double imaginary = 0) {
  return {checked_scalar<RealPart<T>>(value, mesh, site), checked_scalar<RealPart<T>>(imaginary, mesh, site)};
}

// Fills the first `count` numbers of x's memory.
template <Element T>
void fill_with(const TensorImpl& x, Index count, Number value, const CallSite& site) {
  const auto element = static_cast<T>(checked_scalar<T>(value, x.mesh, site));
  std::uint64_t bits = 0;
  __builtin_memcpy(&bits, &element, sizeof element);
  x.rank().queue().fill(x.data, count, sizeof element, bits);
}

// A scalar as a replicated array of no dimensions, on the mesh of `like`.
template <Element T>
Array scalar_array(const Array& like, Number value, const CallSite& site) {
  const DeviceMesh& mesh = usable(like, site).mesh;
  Array scalar = allocate(mesh, rules::scalar_like(like->layout), site);
  fill_with<T>(*scalar, 1, value, site);
  return scalar;
}

// Added to a Partial result y, a scalar is counted once.
template <class V>
V counted_once(V scalar, const TensorImpl& y) {
  return index_in_group(y.layout, partial_axes(y.layout), y.mesh.coordinate()) == 0 ? scalar : V{};
}

}  // namespace typeshard::detail
