// Named mesh axes.
#pragma once

#include <concepts>
#include <cstddef>

#include "typeshard/core/index.hpp"

namespace typeshard {
namespace detail {

// The capacity is fixed because nvcc cannot deduce a string type that is templated on its length.
struct AxisName {
  static constexpr std::size_t capacity = 32;
  char text[capacity] = {};

  template <std::size_t N>
  constexpr AxisName(const char (&name)[N]) {
    static_assert(N <= capacity, "typeshard: an axis name has at most 31 characters; shorten it");
    for (std::size_t i = 0; i < N && i + 1 < capacity; ++i) text[i] = name[i];
  }
};

struct AxisTag {};

template <class A>
concept AnyAxis = std::derived_from<A, AxisTag>;

}  // namespace detail

/// The base of an axis's tag: `struct tp : Axis<"tp", 4> {};`. Without a size, the axis takes one at launch.
template <detail::AxisName Name, Index Size = dyn>
struct Axis : detail::AxisTag {
  static constexpr const char* name = Name.text;
  static constexpr Index size = Size;
};

}  // namespace typeshard
