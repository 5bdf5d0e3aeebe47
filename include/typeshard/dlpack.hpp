// Shares pieces with PyTorch, NumPy, JAX and others, without a copy. This header needs DLPack's.
#pragma once

#include "typeshard/sharding.hpp"

#include "typeshard/io/dlpack.hpp"

namespace typeshard {

/// The tensor of global shape `shape` whose local piece on this rank is the memory of `piece`. It takes ownership of
/// `piece`, even if it throws, and calls the deleter once nothing needs the memory. With a `LocalShape` and no
/// placements, the result is a `LocalTensor`. No communication.
template <Element T, class... P, detail::AnyMesh M, detail::AnyShape S, detail::dlpack::ManagedTensor Managed>
auto from_dlpack(const M& mesh, const S& shape, Managed* piece, const DlpackOptions& options = {},
                 detail::SourceLocation where = {}) {
  using D = typename M::device_type;
  using Inferred = detail::Infer<op::declare<P...>, M, S>;
  [[maybe_unused]] const detail::CallSite site{"from_dlpack", where};
  detail::dlpack::Owned<Managed> owned(piece);
  if constexpr (S::is_local && sizeof...(P) == 0) {
    const detail::TensorSpec spec{detail::alone_in(mesh, site), detail::dtype_of<T>, extents_of(shape), {}};
    return LocalTensor<T, S, D>(detail::dlpack::import_piece<D>(spec, std::move(owned), options, site));
  } else if constexpr (Inferred::ok) {
    const detail::TensorSpec spec{device_mesh_of(mesh), detail::dtype_of<T>, extents_of(shape),
                                  detail::packed<Inferred>};
    return typename detail::Build<T, M, Inferred>::type(
        detail::dlpack::import_piece<D>(spec, std::move(owned), options, site));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<T, M>();
  }
}

/// This rank's local piece of `x`, as a `DLManagedTensorVersioned`, or as a legacy `DLManagedTensor`. It is the
/// memory of `x.mutable_local()`, or of `x.local()` if it is read-only, and lasts until the consumer calls the deleter:
/// once, on any thread, during the launch or after it. No communication.
template <detail::dlpack::ManagedTensor Managed = detail::dlpack::Newest, detail::AnyTensor X>
[[nodiscard]] Managed* to_dlpack(const X& x, const DlpackOptions& options = {}, detail::SourceLocation where = {}) {
  return detail::dlpack::export_piece<typename X::device_type, Managed>(array_of(x), options, {"to_dlpack", where});
}

}  // namespace typeshard
