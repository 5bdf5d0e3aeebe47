// Tensors over memory that is not dense and row-major, such as the interior of a padded array.
#pragma once

#include <array>
#include <cstddef>
#include <type_traits>

#include "typeshard/layout/strides.hpp"
#include "typeshard/tensor/create.hpp"

namespace typeshard {

/// `StridedView{pointer, shape, {strides...}}`: memory in which neighbours along each dimension lie that many elements
/// apart, as PyTorch's `stride()` counts them. `borrow` takes it.
template <class T, detail::AnyShape S, detail::Device D = Cpu>
struct StridedView {
  T* data;
  S shape;
  std::array<Index, detail::to_size(S::dims)> strides;
};

template <class T, class S>
StridedView(T*, S, std::array<Index, detail::to_size(S::dims)>) -> StridedView<T, S>;

/// A `StridedView` of a column-major array, whose first index varies fastest. `leading` is the distance between its
/// columns, BLAS's leading dimension, if they are not adjacent.
template <class T, detail::AnyShape S>
StridedView<T, S> column_major(T* data, const S& shape, Index leading = dyn) {
  StridedView<T, S> view{data, shape, {}};
  Index stride = 1;
  for (std::size_t d = 0; d < view.strides.size(); ++d) {
    view.strides[d] = stride;
    stride = d == 0 && leading != dyn ? leading : stride * extents_of(shape).at[d];
  }
  return view;
}

namespace detail {

// Gives x, which has just been borrowed, these strides. Each must reach past all the smaller ones, so that no two
// indices name one element.
TYPESHARD_COLD inline void set_strides(TensorImpl& x, const Index* given, const CallSite& site) {
  const Box& box = x.box;
  if (is_row_major(box.extent, given, box.dims)) return;
  for (int d = 0; d < box.dims; ++d) {
    if (box.extent[d] == 1) continue;
    double reach = 0;
    for (int e = 0; e < box.dims; ++e) {
      if (e != d && given[e] <= given[d])
        reach += static_cast<double>(given[e]) * static_cast<double>(box.extent[e] - 1);
    }
    if (given[d] > 0 && static_cast<double>(given[d]) > reach && given[d] <= max_elements / box.extent[d]) continue;
    fail_on(x.rank().index(), site,
            "typeshard: borrowed memory has positive strides that give each element a place of its own; copy the data",
            describe_strides(box.extent, given, box.dims));
  }
  struct Kept final : Erased {
    Strides strides;
    Ref<Erased> owner;
  };
  auto* kept = new Kept;
  for (int d = 0; d < box.dims; ++d) kept->strides.at[d] = box.extent[d] == 1 ? 1 : given[d];
  kept->owner = std::exchange(x.storage->external_owner, Ref<Erased>(kept));
  x.strides = &kept->strides;
}

}  // namespace detail

/// `borrow` of strided memory. The tensor can be the source or the target of any redistribution, and can be gathered,
/// printed or cloned. Other operations take dense memory, and refuse it.
template <class... P, detail::AnyMesh M, detail::AnyShape S, class T, class Piece, class D>
auto borrow(const M& mesh, const S& shape, const StridedView<T, Piece, D>& piece, detail::SourceLocation where = {}) {
  auto x = borrow<P...>(mesh, shape, View<T, Piece, D>(piece.data, piece.shape), where);
  if constexpr (!detail::Traits<decltype(x)>::is_refused) {
    detail::set_strides(*array_of(x), piece.strides.data(), {"borrow", where});
  }
  return x;
}

}  // namespace typeshard
