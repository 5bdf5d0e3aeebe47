// Makes a tensor from a function of its global indices.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

#include "typeshard/tensor/tensor.hpp"

namespace typeshard {
namespace detail {

template <class F, class Dims>
struct Tabulator {
  using element = void;
};

template <class F, std::size_t... D>
  requires requires(F& function) { function(static_cast<Index>(D)...); }
struct Tabulator<F, std::index_sequence<D...>> {
  using element = std::remove_cvref_t<decltype(std::declval<F&>()(static_cast<Index>(D)...))>;

  static void fill_row(const void* function, [[maybe_unused]] const Index* first, Index count, std::byte* row) {
    F& f = **static_cast<F* const*>(function);
    for (Index i = 0; i < count; ++i) {
      const element value = f((first[D] + (D + 1 == sizeof...(D) ? i : 0))...);
      if constexpr (Scalar<element>) {
        reinterpret_cast<element*>(row)[i] = value;
      } else {
        // A struct may have no assignment, and need more alignment than `row` has.
        __builtin_memcpy(row + to_size(i) * sizeof value, __builtin_addressof(value), sizeof value);
      }
    }
  }
};

template <class F, AnyShape S>
using TabulatorFor = Tabulator<std::remove_reference_t<F>, std::make_index_sequence<to_size(S::dims)>>;

// The loop over a piece is shared by all functions; only the one over a row is compiled for each.
struct Tabulation {
  void (*fill_row)(const void* function, const Index* first, Index count, std::byte* row);
  const void* function;
  DType dtype;

  [[gnu::noinline]] Released make(const MeshHandle& mesh, const ShapeValue& shape, Packed placements,
                                  SourceLocation where) const {
    return Released{
        make_filled({device_mesh_of(mesh), dtype, extents_of(shape), placements}, {fill, this}, {"tabulate", where})
            .release()};
  }

  static void fill(const void* source, const Box& box, std::byte* host) {
    const Tabulation& self = *static_cast<const Tabulation*>(source);
    const Index length = box.dims > 0 ? box.extent[box.dims - 1] : 1;
    Box at = box;
    for (Index done = 0; done < box.count; done += length) {
      self.fill_row(self.function, at.offset, length, host + done * size_of(self.dtype));
      for (int d = box.dims - 2; d >= 0 && ++at.offset[d] == box.offset[d] + box.extent[d]; --d)
        at.offset[d] = box.offset[d];
    }
  }
};

}  // namespace detail

namespace op {

/// Mesh, shape, function.
template <class... P>
struct tabulate {
  template <AnyMesh M, AnyShape S, class F>
  static constexpr InferResult infer() {
    using T = typename TabulatorFor<F, S>::element;
    if constexpr (Element<T>) {
      return rules::whole_values(detail::declare<M, P...>(dtype_of<T>, declared_extents<S>, S::is_local));
    } else {
      return Status{rule::tabulate_function, {{Label::dimensions, S::dims}}};
    }
  }
};

}  // namespace op

/// The tensor whose element (i, j, ...) is `function(i, j, ...)`, of the type that that returns. Each rank computes
/// only its own piece, on the host. `P...` is Shard or Replicate. No communication.
template <class... P, detail::AnyMesh M, detail::AnyShape S, class F>
auto tabulate(const M& mesh, const S& shape, F&& function, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::tabulate<P...>, M, S, std::remove_reference_t<F>>;
  if constexpr (Inferred::ok) {
    using Rows = detail::TabulatorFor<F, S>;
    using T = typename Rows::element;
    auto* const pointer = &function;
    const detail::Tabulation tabulation{Rows::fill_row, static_cast<const void*>(&pointer), detail::dtype_of<T>};
    return typename detail::Build<T, M, Inferred>::type(tabulation.make(mesh, shape, detail::packed<Inferred>, where));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<float, M>();
  }
}

}  // namespace typeshard
