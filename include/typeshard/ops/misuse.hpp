// Overloads that catch likely misspellings of operations, only to say how those are spelled.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/core/random.hpp"
#include "typeshard/ops/reductions.hpp"
#include "typeshard/tensor/misuse.hpp"

namespace typeshard {
namespace detail {

template <class... Arguments>
concept WithoutKey = !(std::convertible_to<Arguments, Key> || ...);

}  // namespace detail

template <class T = void, class... P, detail::AnyMesh M>
  requires(!Element<T>)
auto normal(const M& /*mesh*/, const detail::AnyShape auto& /*shape*/, const auto&... /*rest*/) {
  return detail::misused<detail::rule::element_first, M, T>();
}

template <class... P, detail::AnyMesh M>
auto normal(const M& /*mesh*/, detail::NotAShape /*shape*/, const auto&... /*rest*/) {
  return detail::misused<detail::rule::needs_shape, M>();
}

template <Element T, class... P, detail::AnyMesh M, class... Rest>
  requires detail::WithoutKey<Rest...>
auto normal(const M& /*mesh*/, const detail::AnyShape auto& /*shape*/, const Rest&... /*rest*/) {
  return detail::misused<detail::rule::needs_key, M, Rest...>();
}

template <class T = void, class... P, detail::AnyMesh M>
  requires(!Element<T>)
auto full(const M& /*mesh*/, const detail::AnyShape auto& /*shape*/, const auto& /*value*/) {
  return detail::misused<detail::rule::element_first, M, T>();
}

template <class T = void, class... P, detail::AnyMesh M>
  requires(!Element<T>)
auto ones(const M& /*mesh*/, const detail::AnyShape auto& /*shape*/) {
  return detail::misused<detail::rule::element_first, M, T>();
}

template <class... Rest>
  requires detail::WithoutKey<Rest...>
auto dropout(const detail::base::Handle& /*x*/, const Rest&... /*rest*/) {
  return detail::misused<detail::rule::needs_key, detail::AnyRank, Rest...>();
}

template <class To = void>
  requires(!Element<To>)
auto cast(const detail::base::Handle& /*x*/) {
  return detail::misused<detail::rule::element_first, detail::AnyRank, To>();
}

template <class... P, class... Rest>
auto reshape(const detail::base::Handle& /*x*/, detail::NotAShape /*shape*/, const Rest&... /*rest*/) {
  return detail::misused<detail::rule::needs_shape, detail::AnyRank, Rest...>();
}

// Without further arguments, the real `sum`, `mean`, `max` and `min` are the better match.
// clang-format off
#define TYPESHARD_MISUSE(name, broken, ...) \
  template <class... Rest> \
  auto name(const detail::base::Handle&, const Rest&...) { \
    [[maybe_unused]] auto x = detail::misused<detail::rule::broken, detail::AnyRank, Rest...>(); return __VA_ARGS__; }
// clang-format on
TYPESHARD_MISUSE(sum, dimension_argument, x)
TYPESHARD_MISUSE(mean, dimension_argument, x)
TYPESHARD_MISUSE(max, extremum_of_two, x)
TYPESHARD_MISUSE(min, extremum_of_two, x)
TYPESHARD_MISUSE(softmax, dimension_argument, x)
TYPESHARD_MISUSE(argmax, dimension_argument, x)
TYPESHARD_MISUSE(top_k, dimension_argument, TopK<decltype(x), decltype(x)>())
TYPESHARD_MISUSE(transpose, dimension_argument, x)
TYPESHARD_MISUSE(unsqueeze, dimension_argument, x)
TYPESHARD_MISUSE(squeeze, dimension_argument, x)
TYPESHARD_MISUSE(slice, dimension_argument, x)
TYPESHARD_MISUSE(split, dimension_argument, std::pair(x, x))
TYPESHARD_MISUSE(concat, dimension_argument, x)
#undef TYPESHARD_MISUSE

}  // namespace typeshard
