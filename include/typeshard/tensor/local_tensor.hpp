// The typed handle of data that belongs to one rank.
#pragma once

#include <concepts>

#include "typeshard/tensor/tensor.hpp"

namespace typeshard {
namespace detail {

// Host memory can be copied to any device.
template <AnyView V, AnyMesh M>
inline constexpr bool is_readable_on =
    std::same_as<typename V::device_type, Cpu> || std::same_as<typename V::device_type, typename M::device_type>;

template <AnyView V>
Foreign foreign(const V& view, const Extents& shape) {
  return {view.data(), shape, std::same_as<typename V::device_type, Cpu>};
}

inline const DeviceMesh& alone_in(const MeshHandle& mesh, const CallSite& site) {
  Rank& rank = device_mesh_of(mesh).rank();
  rank.require_current(site);
  return rank.alone();
}

}  // namespace detail

namespace op {

/// Mesh, shape or view.
struct local_tensor {
  template <AnyMesh M, AnyShape S>
  static constexpr InferResult infer() {
    return S::is_local ? Status{} : Status{rule::global_for_local};
  }
  template <AnyMesh M, AnyView V>
  static constexpr InferResult infer() {
    return is_readable_on<V, M> ? infer<M, typename V::shape_type>() : Status{rule::different_devices};
  }
};

}  // namespace op

/// Owned data of this rank alone, of any size, such as an expert's tokens. Operations take local tensors as they
/// take tensors, but never the two together. Copies share their storage.
template <Element T, detail::AnyShape S, detail::Device D = Cpu>
class LocalTensor : public detail::base::Handle, public detail::base::Differentiable<LocalTensor<T, S, D>> {
  using Checked = decltype(detail::Explain<op::local_tensor, void, detail::Traits<LocalTensor>>::type::raise());

 public:
  using element_type = T;
  using shape_type = S;
  using local_shape_type = S;
  using device_type = D;

  /// An empty handle. Using it throws.
  LocalTensor() = default;
  explicit LocalTensor(detail::Array&& array) : Handle(array.release()) {}
  explicit LocalTensor(detail::Released array) : Handle(array.node) {}

  /// Zeros, in the memory of this rank of `mesh`.
  template <detail::AnyAxis... Axes>
  LocalTensor(const Mesh<D, Axes...>& mesh, const S& shape, detail::SourceLocation where = {})
      : LocalTensor(detail::make_zeros(
            {detail::alone_in(mesh, {"LocalTensor", where}), detail::dtype_of<T>, extents_of(shape), {}},
            {"LocalTensor", where})) {}

  /// A copy of a view.
  template <detail::AnyAxis... Axes, detail::AnyView V>
    requires std::same_as<typename V::value_type, T>
  LocalTensor(const Mesh<D, Axes...>& mesh, const V& view, detail::SourceLocation where = {}) {
    using Inferred = detail::Infer<op::local_tensor, Mesh<D, Axes...>, V>;
    if constexpr (Inferred::ok && S::is_local) {
      const detail::CallSite site{"LocalTensor", where};
      const S shape(view.shape());
      const detail::TensorSpec spec{detail::alone_in(mesh, site), detail::dtype_of<T>, extents_of(shape), {}};
      *this = LocalTensor(detail::make_from_piece(spec, detail::foreign(view, extents_of(shape)), site));
    } else if constexpr (S::is_local) {
      detail::Reason<Inferred>::raise();
    }
  }

  template <detail::ConvertsTo<LocalTensor> X>
  explicit(detail::converts_explicitly<X, LocalTensor>) LocalTensor(const X& other, detail::SourceLocation where = {})
      : LocalTensor(
            detail::converted(array_of(other), detail::declared_extents<S>, {"a conversion of tensors", where})) {}

  S shape(detail::SourceLocation where = {}) const {
    return S(described(array_of(*this), {"shape()", where}).layout.extent, detail::Unchecked{});
  }

  /// A `Local`.
  template <int Dim>
  auto extent(detail::SourceLocation where = {}) const {
    return shape(where).template extent<Dim>();
  }

  /// As for `Tensor`.
  View<const T, S, D> local(detail::SourceLocation where = {}) const {
    detail::TensorImpl& node = usable(array_of(*this), {"local()", where});
    return {node.as<const T>(), shape(where), viewed_memory(node)};
  }
  View<T, S, D> mutable_local(detail::SourceLocation where = {}) const {
    detail::TensorImpl& node = exposed(array_of(*this), {"mutable_local()", where});
    return {node.as<T>(), shape(where), viewed_memory(node)};
  }
};

template <detail::AnyMesh M, detail::AnyView V>
LocalTensor(M, V) -> LocalTensor<typename V::value_type, typename V::shape_type, typename M::device_type>;

/// This rank's piece of `x`, or its term, as a separate value. No communication.
template <detail::MeshTensor X>
auto to_local(const X& x, detail::SourceLocation where = {}) {
  if constexpr (detail::Traits<X>::is_refused) {
    return x;
  } else {
    using Result = LocalTensor<typename X::element_type, typename X::local_shape_type, typename X::device_type>;
    return Result(detail::piece_as_local(detail::array_for_piece(x, {"to_local", where}), {"to_local", where}));
  }
}

}  // namespace typeshard
