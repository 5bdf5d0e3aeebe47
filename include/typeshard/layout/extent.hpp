// Global and Local: sizes whose type says whether they measure a whole tensor or one rank's piece.
#pragma once

#include <compare>
#include <concepts>
#include <iosfwd>
#include <type_traits>

#include "typeshard/core/error.hpp"
#include "typeshard/core/index.hpp"

namespace typeshard {
namespace detail {

// Throws if `value` is negative, or differs from a static `declared` extent.
constexpr Index checked_extent(Index declared, Index value, const CallSite& site) {
  if (value < 0) fail(site, {"a size cannot be negative: given ", value});
  if (declared != dyn && declared != value) {
    fail(site, {"a size differs from the static extent in its type; pass that size, or declare the extent dyn: static ",
                declared, ", given ", value});
  }
  return value;
}

template <Index N>
class Extent {
 public:
  static_assert(N >= 0 || N == dyn, "typeshard: a size cannot be negative; write dyn for one known only at run time");
  static constexpr Index static_value = N;

  constexpr Extent()
    requires(N != dyn)
  = default;
  template <std::integral Int>
  constexpr explicit Extent(Int value, SourceLocation where = {})
      : value_(checked_extent(N, static_cast<Index>(value), {"an extent", where})) {}

  constexpr Index value() const { return N == dyn ? value_ : N; }
  template <class To>
    requires std::is_arithmetic_v<To>
  constexpr explicit operator To() const {
    return static_cast<To>(value());
  }

 private:
  Index value_ = N;
};

}  // namespace detail

/// An extent of a whole tensor. Converts only explicitly; arithmetic gives a plain `Index`.
template <Index N>
struct Global : detail::Extent<N> {
  using detail::Extent<N>::Extent;
};

/// An extent of one rank's piece. Converts only explicitly; arithmetic gives a plain `Index`.
template <Index N>
struct Local : detail::Extent<N> {
  using detail::Extent<N>::Extent;
};

namespace detail {

template <class E>
concept GlobalExtent = std::same_as<E, Global<E::static_value>>;
template <class E>
concept LocalExtent = std::same_as<E, Local<E::static_value>>;
template <class E>
concept AnyExtent = GlobalExtent<E> || LocalExtent<E>;
template <class E>
concept AnySize = std::integral<E> || AnyExtent<E>;
template <class A, class B>
concept ExtentOperands = (AnyExtent<A> && AnySize<B>) || (std::integral<A> && AnyExtent<B>);

template <AnySize E>
inline constexpr Index static_size = dyn;
template <AnyExtent E>
inline constexpr Index static_size<E> = E::static_value;

}  // namespace detail

// NOLINTBEGIN(bugprone-macro-parentheses)
#define TYPESHARD_EXTENT_OPERATOR(symbol)                      \
  template <class A, class B>                                  \
    requires detail::ExtentOperands<A, B>                      \
  constexpr auto operator symbol(const A& a, const B& b) {     \
    return static_cast<Index>(a) symbol static_cast<Index>(b); \
  }
TYPESHARD_EXTENT_OPERATOR(+)
TYPESHARD_EXTENT_OPERATOR(-)
TYPESHARD_EXTENT_OPERATOR(*)
TYPESHARD_EXTENT_OPERATOR(/)
TYPESHARD_EXTENT_OPERATOR(%)
TYPESHARD_EXTENT_OPERATOR(<=>)
#undef TYPESHARD_EXTENT_OPERATOR
// NOLINTEND(bugprone-macro-parentheses)

template <class A, class B>
  requires detail::ExtentOperands<A, B>
constexpr bool operator==(const A& a, const B& b) {
  return static_cast<Index>(a) == static_cast<Index>(b);
}

template <class Traits, detail::AnyExtent E>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& out, const E& extent) {
  return out << extent.value();
}

}  // namespace typeshard
