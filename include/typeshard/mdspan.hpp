// Turns views of host memory into std::mdspan and back. This header is empty where the standard library has none.
#pragma once

#include <version>

#include "typeshard/sharding.hpp"

#ifdef __cpp_lib_mdspan

#include <concepts>
#include <cstddef>
#include <mdspan>
#include <type_traits>
#include <utility>

#include "typeshard/layout/strides.hpp"

namespace typeshard {
namespace detail {

// So that what is refused at run time is only what the types could not tell.
template <class Span>
auto require_plain_span() {
  using T = typename Span::element_type;
  static_assert(
      Element<std::remove_const_t<T>>,
      "typeshard: the mdspan's elements are not numbers, enums or trivially copyable structs; convert them first");
  static_assert(
      Span::is_always_strided() && std::convertible_to<typename Span::accessor_type, std::default_accessor<T>>,
      "typeshard: the mdspan has a layout or an accessor of its own, and is not plain memory; copy it");
  static_assert(Span::rank() < 2 || !std::same_as<typename Span::layout_type, std::layout_left>,
                "typeshard: a view is row-major, and this mdspan is column-major; pass it to borrow itself, or "
                "reverse its dimensions and use layout_right");
}

template <class Span, std::size_t... D>
Extents row_major_extents(const Span& span, std::index_sequence<D...> /*dims*/, const CallSite& site) {
  const Extents extents{sizeof...(D), {static_cast<Index>(span.extent(D))...}};
  if constexpr (sizeof...(D) > 0 && Span::is_always_strided()) {
    const Index strides[] = {static_cast<Index>(span.stride(D))...};
    if (!is_row_major(extents.at, strides, extents.dims)) {
      fail(site, {not_row_major, ": ", describe_strides(extents.at, strides, extents.dims)});
    }
  }
  return extents;
}

}  // namespace detail

/// The same memory as a row-major `std::mdspan`, whose extents are static where the view's are.
template <class T, template <Index...> class S, Index... E>
constexpr auto to_mdspan(const View<T, S<E...>, Cpu>& view) {
  using Extents = std::extents<Index, (E == dyn ? std::dynamic_extent : static_cast<std::size_t>(E))...>;
  return std::mdspan<T, Extents>(view.data(), view.shape().to_array());
}

/// The same memory as a `View`: of a whole tensor if `S` is `Shape`, and of this rank's piece if it is `LocalShape`.
/// Static extents stay static. Strides that are not those of dense row-major memory throw.
template <template <Index...> class S, class T, class Size, std::size_t... E, class Layout, class Accessor>
  requires detail::AnyShape<S<>>
auto from_mdspan(const std::mdspan<T, std::extents<Size, E...>, Layout, Accessor>& span,
                 detail::SourceLocation where = {}) {
  using Sized = S<(E == std::dynamic_extent ? dyn : static_cast<Index>(E))...>;
  detail::require_plain_span<std::remove_cvref_t<decltype(span)>>();
  const detail::Extents extents =
      detail::row_major_extents(span, std::make_index_sequence<sizeof...(E)>(), {"from_mdspan", where});
  return View<T, Sized>(span.data_handle(), Sized(extents.at, detail::Unchecked{}));
}

/// `borrow` of a `std::mdspan` in any strided layout, as this rank's piece.
template <class... P, detail::AnyMesh M, detail::AnyShape S, class T, class Size, std::size_t... E, class Layout>
  requires(std::mdspan<T, std::extents<Size, E...>, Layout>::is_always_strided())
auto borrow(const M& mesh, const S& shape, const std::mdspan<T, std::extents<Size, E...>, Layout>& piece,
            detail::SourceLocation where = {}) {
  using Piece = LocalShape<(E == std::dynamic_extent ? dyn : static_cast<Index>(E))...>;
  detail::Extents extents;
  std::array<Index, sizeof...(E)> strides{};
  if constexpr (sizeof...(E) > 0) {
    for (std::size_t d = 0; d < sizeof...(E); ++d) {
      extents.at[d] = static_cast<Index>(piece.extent(d));
      strides[d] = static_cast<Index>(piece.stride(d));
    }
  }
  const StridedView<T, Piece> view{piece.data_handle(), Piece(extents.at, detail::Unchecked{}), strides};
  return borrow<P...>(mesh, shape, view, where);
}

}  // namespace typeshard

#endif
