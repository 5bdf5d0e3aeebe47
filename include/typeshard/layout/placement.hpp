// Shard, Replicate and Partial: the placements of a tensor along one mesh axis.
#pragma once

#include <concepts>

#include "typeshard/layout/axis.hpp"
#include "typeshard/layout/layout.hpp"

namespace typeshard {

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
  using type = Shard<decode_placement(Code).dim, decode_placement(Code).order>;
};
template <>
struct Decoded<0> {
  using type = Replicate;
};
template <>
struct Decoded<1> {
  using type = Partial<Sum>;
};
template <>
struct Decoded<2> {
  using type = Partial<Max>;
};
template <>
struct Decoded<3> {
  using type = Partial<Min>;
};

}  // namespace detail
}  // namespace typeshard
