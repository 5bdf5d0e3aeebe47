// Sums, maxima and minima of vectors, and loops whose last vector is short.
#pragma once

#include <concepts>
#include <type_traits>

#include "typeshard/backend/cpu/simd.hpp"
#include "typeshard/core/math.hpp"

namespace typeshard::detail::math {

template <cpu::Vector V>
TYPESHARD_INLINE auto wrapping(const V& v) {
  if constexpr (std::signed_integral<cpu::Lane<V>>) {
    return cpu::same_bits<cpu::Vec<std::make_unsigned_t<cpu::Lane<V>>, cpu::lanes<V>>>(v);
  } else {
    return v;
  }
}

}  // namespace typeshard::detail::math

namespace typeshard::detail::cpu {

// How many elements of the widest of these types fill a vector.
template <int Bytes, Element... T>
inline constexpr int width = ((sizeof(Wide<T>) == 8) || ...) ? Bytes / 8 : Bytes / 4;

// `left` elements remain; if they are too few, the other lanes hold `fill`.
template <int W, Element T>
TYPESHARD_INLINE Vec<Wide<T>, W> load_next(const T* from, Index left, Wide<T> fill = {}) {
  if (__builtin_expect(left >= W, 1)) return load<W>(from);
  return load_some<W>(from, left, fill);
}

template <int W, Element T>
TYPESHARD_INLINE void store_next(T* to, Index left, const Vec<Wide<T>, W>& v) {
  if (__builtin_expect(left >= W, 1)) {
    store<W>(to, v);
  } else {
    store_some<W>(to, left, v);
  }
}

// NaN wins, as in PyTorch.
template <Reduction Op, Vector V>
TYPESHARD_INLINE V fold(const V& a, const V& b) {
  if constexpr (Op == Reduction::sum) {
    return same_bits<V>(math::wrapping(a) + math::wrapping(b));
  } else if constexpr (Op == Reduction::max) {
    return vmax(a, b);
  } else if constexpr (std::integral<Lane<V>>) {
    return a < b ? a : b;
  } else {
    return -vmax<V>(-a, -b);
  }
}

template <Reduction Op, Vector V>
TYPESHARD_INLINE Lane<V> fold_lanes(const V& v) {
  if constexpr (lanes<V> == 2) {
    return fold<Op>(v, V{v[1], v[0]})[0];
  } else {
    return fold_lanes<Op>(fold<Op>(half_of<0>(v), half_of<1>(v)));
  }
}

}  // namespace typeshard::detail::cpu
