// Makes tensors from memory: the whole of one, or each rank's piece.
#pragma once

#include <concepts>
#include <type_traits>
#include <utility>
#include <vector>

#include "typeshard/tensor/local_tensor.hpp"

namespace typeshard {
namespace detail {

template <class Data>
using StoredElement = std::remove_cvref_t<decltype(*std::declval<const Data&>().data())>;

// Contiguous elements in the host's memory.
template <class Data>
concept HostRange = !AnyView<Data> && requires(const Data& data) {
  { data.data() } -> std::convertible_to<const StoredElement<Data>*>;
  data.size();
} && Element<StoredElement<Data>>;

struct UnpackedBits : FixedArray<bool> {
  template <class Allocate>
  explicit UnpackedBits(const std::vector<bool, Allocate>& bits) : FixedArray(bits.size()) {
    for (std::size_t i = 0; i < bits.size(); ++i) (*this)[i] = bits[i];
  }
};

[[noreturn]] TYPESHARD_COLD inline void fail_as_other_size(const MeshHandle& mesh, Index given, Index expected,
                                                           SourceLocation where) {
  fail_on(device_mesh_of(mesh).rank().index(), {"distribute", where},
          "typeshard: the data has another number of elements than the shape; pass the whole tensor, row-major",
          join({"given ", given, ", expected ", expected}));
}

template <class Piece>
using PieceElement = std::remove_const_t<typename Piece::element_type>;

template <AnyMesh M, AnyShape S, class Piece, class... P>
constexpr InferResult infer_piece(bool device_fits) {
  using Given = typename Piece::shape_type;
  const InferResult outcome = declare<M, P...>(dtype_of<PieceElement<Piece>>, declared_extents<S>, S::is_local);
  if (!outcome.ok()) return outcome;
  if (Traits<Piece>::is_refused) return Status{already_refused};
  if (!Given::is_local) return Status{rule::global_for_local};
  if (!device_fits) return Status{rule::different_devices};
  const Status status = rules::piece_on_some_rank(outcome.layout, declared_extents<Given>.at, Given::dims);
  return status.ok() ? outcome : status;
}

[[gnu::noinline]] inline Box planned_piece(const TensorSpec& spec, const CallSite& site) {
  return own_box(spec.mesh, checked_layout(spec, site));
}

}  // namespace detail

namespace op {

/// Mesh, view.
template <class... P>
struct distribute {
  template <AnyMesh M, AnyView V>
  static constexpr InferResult infer() {
    using S = typename V::shape_type;
    if (!is_readable_on<V, M>) return Status{rule::different_devices};
    return rules::whole_values(
        detail::declare<M, P...>(dtype_of<typename V::value_type>, declared_extents<S>, S::is_local));
  }
};

/// Mesh, shape, view.
template <class... P>
struct borrow {
  template <AnyMesh M, AnyShape S, class Piece>
  static constexpr InferResult infer() {
    return infer_piece<M, S, Piece, P...>(std::same_as<typename Piece::device_type, typename M::device_type>);
  }
};

/// Mesh, shape, view or local tensor.
template <class... P>
struct from_local {
  template <AnyMesh M, AnyShape S, class Piece>
  static constexpr InferResult infer() {
    if constexpr (AnyView<Piece>) {
      return infer_piece<M, S, Piece, P...>(is_readable_on<Piece, M>);
    } else {
      return op::borrow<P...>::template infer<M, S, Piece>();
    }
  }
};

/// Mesh, extent.
template <class A>
struct local_extent {
  template <AnyMesh M, AnySize E>
  static constexpr InferResult infer() {
    return detail::declare<M, On<A, Shard<0>>>(DType::f32, {1, {static_size<E>}}, LocalExtent<E>);
  }
};

}  // namespace op

/// A tensor of zeros, in any placements. No communication.
template <Element T, class... P, detail::AnyMesh M, detail::AnyShape S>
auto zeros(const M& mesh, const S& shape, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::declare<P...>, M, S>;
  if constexpr (Inferred::ok) {
    return typename detail::Build<T, M, Inferred>::type(detail::make_zeros(
        {device_mesh_of(mesh), detail::dtype_of<T>, extents_of(shape), detail::packed<Inferred>}, {"zeros", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<T, M>();
  }
}

/// Each rank copies its piece out of `whole`, which every rank has. `P...` is Shard or Replicate. No communication.
template <class... P, detail::AnyMesh M, detail::AnyView V>
auto distribute(const M& mesh, const V& whole, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::distribute<P...>, M, V>;
  using T = typename V::value_type;
  if constexpr (Inferred::ok) {
    const detail::Extents shape = extents_of(whole.shape());
    return typename detail::Build<T, M, Inferred>::type(
        detail::make_from_whole({device_mesh_of(mesh), detail::dtype_of<T>, shape, detail::packed<Inferred>},
                                detail::foreign(whole, shape), {"distribute", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<T, M>();
  }
}

/// The same from a vector, array or span that has exactly the elements of `shape`, row-major.
template <class... P, detail::AnyMesh M, detail::AnyShape S, detail::HostRange Data>
auto distribute(const M& mesh, const S& shape, const Data& whole, detail::SourceLocation where = {}) {
  using Whole = View<const detail::StoredElement<Data>, S>;
  using Inferred = detail::Infer<op::distribute<P...>, M, Whole>;
  if constexpr (Inferred::ok) {
    const auto size = static_cast<Index>(whole.size());
    if (size != shape.size()) detail::fail_as_other_size(mesh, size, shape.size(), where);
    return distribute<P...>(mesh, Whole(whole.data(), shape), where);
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<typename Whole::value_type, M>();
  }
}

template <class... P, detail::AnyMesh M, detail::AnyShape S, class Allocate>
auto distribute(const M& mesh, const S& shape, const std::vector<bool, Allocate>& whole,
                detail::SourceLocation where = {}) {
  return distribute<P...>(mesh, shape, detail::UnpackedBits(whole), where);
}

/// The tensor of global shape `shape` of which `piece`, a view or a LocalTensor, is a copy of this rank's piece, or
/// of its term. No communication.
template <class... P, detail::AnyMesh M, detail::AnyShape S, class Piece>
  requires detail::AnyView<Piece> || detail::AnyTensor<Piece>
auto from_local(const M& mesh, const S& shape, const Piece& piece, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::from_local<P...>, M, S, Piece>;
  using T = detail::PieceElement<Piece>;
  if constexpr (Inferred::ok) {
    using Result = typename detail::Build<T, M, Inferred>::type;
    const detail::TensorSpec spec{device_mesh_of(mesh), detail::dtype_of<T>, extents_of(shape),
                                  detail::packed<Inferred>};
    if constexpr (detail::AnyView<Piece>) {
      return Result(
          detail::make_from_piece(spec, detail::foreign(piece, extents_of(piece.shape())), {"from_local", where}));
    } else {
      return Result(detail::make_from_local(spec, array_of(piece), {"from_local", where}));
    }
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<T, M>();
  }
}

/// Like `from_local`, without the copy: the memory must outlive the tensor, and be on the mesh's device. A tensor
/// that borrows const memory cannot be written. One that borrows `x.local()` lives and goes stale as that view does.
template <class... P, detail::AnyMesh M, detail::AnyShape S, detail::AnyView V>
auto borrow(const M& mesh, const S& shape, const V& piece, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::borrow<P...>, M, S, V>;
  using T = typename V::value_type;
  if constexpr (Inferred::ok) {
    constexpr auto access =
        std::is_const_v<typename V::element_type> ? detail::Access::read_only : detail::Access::exposed;
    return typename detail::Build<T, M, Inferred>::type(detail::make_borrowed(
        {device_mesh_of(mesh), detail::dtype_of<T>, extents_of(shape), detail::packed<Inferred>},
        detail::foreign(piece, extents_of(piece.shape())), access, memory_of(piece), {"borrow", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<T, M>();
  }
}

/// The `LocalShape` of this rank's piece of such a tensor, for sizing a buffer.
template <class... P, detail::AnyMesh M, detail::AnyShape S>
auto local_shape(const M& mesh, const S& shape, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::declare<P...>, M, S>;
  detail::Reason<Inferred>::raise();
  const detail::TensorSpec spec{device_mesh_of(mesh), detail::DType::f32, extents_of(shape), detail::packed<Inferred>};
  return typename detail::BuildLocalShape<Inferred>::type(detail::planned_piece(spec, {"local_shape", where}).extent,
                                                          detail::Unchecked{});
}

/// This rank's share, as a `Local`, of a global size that is split along axis `A`.
template <detail::AnyAxis A, detail::AnyMesh M, detail::AnySize E>
auto local_extent(const M& mesh, E global, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::local_extent<A>, M, E>;
  if constexpr (Inferred::ok) {
    const Index size = detail::checked_extent(dyn, static_cast<Index>(global), {"local_extent", where});
    return local_shape<On<A, Shard<0>>>(mesh, Shape<detail::static_size<E>>{size}, where).template extent<0>();
  } else {
    detail::Reason<Inferred>::raise();
    return Local<dyn>{0};
  }
}

}  // namespace typeshard
