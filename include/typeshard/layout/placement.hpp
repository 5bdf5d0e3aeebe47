// Named mesh axes, and a tensor's placements along one: Shard, Replicate and Partial.
#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>

#include "typeshard/core/index.hpp"
#include "typeshard/layout/layout.hpp"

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

/// The reductions that can be pending in a `Partial`.
struct Sum {};
struct Max {};
struct Min {};

namespace detail {

template <class Op>
concept AnyReduction = std::same_as<Op, Sum> || std::same_as<Op, Max> || std::same_as<Op, Min>;

template <AnyReduction Op>
inline constexpr Reduction reduction_value = std::same_as<Op, Sum>   ? Reduction::sum
                                             : std::same_as<Op, Max> ? Reduction::max
                                                                     : Reduction::min;

}  // namespace detail

/// Each rank holds a block of dimension `Dim`. Axes that split one dimension do so by ascending `Depth`, then in
/// mesh order.
template <int Dim, int Depth = 0>
struct Shard {};

/// Each rank holds the same values.
struct Replicate {};

/// Each rank holds a term, and the tensor is their reduction by `Op`.
template <detail::AnyReduction Op = Sum>
struct Partial {};

namespace detail {

// A placement type's `value`, and the `axis` that it names with `On`, or void.
template <class P>
struct Spelling {};

template <>
struct Spelling<Replicate> {
  using axis = void;
  static constexpr Placement value{};
};

template <int Dim, int Depth>
struct Spelling<Shard<Dim, Depth>> {
  using axis = void;
  static constexpr Placement value = shard(Dim, Depth);
};

template <class Op>
struct Spelling<Partial<Op>> {
  using axis = void;
  static constexpr Placement value = partial(reduction_value<Op>);
};

template <class P>
concept AnyPlacement = requires { typename Spelling<P>::axis; };

template <class P>
concept BarePlacement = std::same_as<typename Spelling<P>::axis, void>;

}  // namespace detail

/// Placement `P` on axis `A`, for lists that name their axes instead of following mesh order.
template <detail::AnyAxis A, detail::BarePlacement P>
struct On {};

namespace detail {

template <class A, class P>
struct Spelling<On<A, P>> {
  using axis = A;
  static constexpr Placement value = Spelling<P>::value;
};

// The inverse of encode_placement.
template <Index Code>
struct Decoded {
  static constexpr Placement p = decode_placement(Code);
  using Op = std::conditional_t<p.reduction == Reduction::sum, Sum,
                                std::conditional_t<p.reduction == Reduction::max, Max, Min>>;
  using Unsharded = std::conditional_t<p.is_partial(), Partial<Op>, Replicate>;
  using type = std::conditional_t<p.is_shard(), Shard<p.dim, p.order>, Unsharded>;
};

}  // namespace detail
}  // namespace typeshard
