// Data that only one rank has, or needs: scatter, gather and broadcast, as in torch.distributed.
#pragma once

#include <concepts>
#include <type_traits>
#include <vector>

#include "typeshard/runtime/root_collectives.hpp"
#include "typeshard/tensor/create.hpp"
#include "typeshard/tensor/redistribute.hpp"

namespace typeshard {
namespace detail {

// A pointer, a std::string_view or a std::span would mean nothing on another rank.
template <class T>
concept PlainValue = std::is_trivially_copyable_v<T> && !std::is_pointer_v<T> &&
                     !requires(T view) { view.remove_prefix(0); } && !requires(T view) { view.size_bytes(); };

// A std::string, a std::vector or their like.
template <class T>
concept ResizableRange = requires(T& range) {
  range.resize(range.size());
  requires PlainValue<std::remove_reference_t<decltype(*range.data())>>;
};

}  // namespace detail

/// `distribute` of data that only rank `src` has: a vector, array or span on the host with exactly the elements of
/// `shape`, row-major. The others pass the same shape, and data that is not read, such as an empty vector. Collective.
template <class... P, detail::AnyMesh M, detail::AnyShape S, detail::HostRange Data>
auto scatter(const M& mesh, const S& shape, const Data& whole, Index src = 0, detail::SourceLocation where = {}) {
  using T = detail::StoredElement<Data>;
  using Inferred = detail::Infer<op::distribute<P...>, M, View<const T, S>>;
  if constexpr (Inferred::ok) {
    return typename detail::Build<T, M, Inferred>::type(
        detail::make_scattered({device_mesh_of(mesh), detail::dtype_of<T>, extents_of(shape), detail::packed<Inferred>},
                               whole.data(), static_cast<Index>(whole.size()), src, {"scatter", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<T, M>();
  }
}

template <class... P, detail::AnyMesh M, detail::AnyShape S>
auto scatter(const M& mesh, const S& shape, const std::vector<bool>& whole, Index src = 0,
             detail::SourceLocation where = {}) {
  return scatter<P...>(mesh, shape, detail::UnpackedBits(whole), src, where);
}

/// `to_vector` on rank `dst` alone; the others get an empty vector. Collective.
template <detail::MeshTensor X>
std::vector<typename X::element_type> gather(const X& x, Index dst = 0, detail::SourceLocation where = {}) {
  const detail::CallSite site{"gather", where};
  const detail::TensorImpl& node = usable_strided(array_of(x), site);
  const Index count = node.mesh.index() == dst ? whole_box(node.layout).count : 0;
  return detail::host_vector<typename X::element_type>(node, count, site, [&](void* host) {
    detail::gather_to_root(array_of(x), host, detail::combine_for<X>(), dst, site);
  });
}

/// Rank `src`'s value, on every rank: one that is trivially copyable, a string, or a vector of trivially copyable
/// elements. Collective.
template <detail::AnyMesh M, class T>
[[nodiscard]] auto broadcast(const M& mesh, T value, Index src = 0, detail::SourceLocation where = {}) {
  const detail::CallSite site{"broadcast", where};
  if constexpr (detail::PlainValue<T>) {
    detail::broadcast_bytes(device_mesh_of(mesh), &value, sizeof value, detail::digest_of_name<T>, src, site);
  } else if constexpr (std::same_as<T, std::vector<bool>>) {
    const auto bytes = broadcast(mesh, std::vector<char>(value.begin(), value.end()), src, where);
    value.assign(bytes.begin(), bytes.end());
  } else if constexpr (detail::ResizableRange<T>) {
    value.resize(broadcast(mesh, value.size(), src, where));
    const auto bytes = static_cast<Index>(value.size() * sizeof *value.data());
    detail::broadcast_bytes(device_mesh_of(mesh), value.data(), bytes, detail::digest_of_name<T>, src, site);
  } else {
    detail::CompileError<detail::rule::broadcast_value.id, M, T>::raise();
  }
  return value;
}

}  // namespace typeshard
