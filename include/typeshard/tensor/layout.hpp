// A tensor's layout as a value that users can print and draw, with or without a launch.
#pragma once

#include <iosfwd>
#include <string>

#include "typeshard/tensor/tensor.hpp"

namespace typeshard {

/// A tensor's element type, shape, axis sizes and placements. Get one from `layout_of`. It outlives its launch.
class TensorLayout {
 public:
  constexpr explicit TensorLayout(const detail::Grid& value) : value_(value) {}

 private:
  friend constexpr const detail::Grid& value_of(const TensorLayout& layout) { return layout.value_; }

  detail::Grid value_;
  detail::Ref<detail::Erased> splits_ = keep_alive(value_.layout.splits);
};

/// The layout of `x`. No communication.
template <detail::AnyTensor X>
TensorLayout layout_of(const X& x, detail::SourceLocation where = {}) {
  const detail::TensorImpl& node = described(array_of(x), {"layout_of", where});
  return TensorLayout({node.layout, node.mesh.names()});
}

/// The layout of a tensor type, in which sizes may be `dyn`.
template <class X>
  requires detail::AnyTensor<std::remove_cvref_t<X>>
constexpr TensorLayout layout_of() {
  // Completing the type is what reports a mistake in it.
  using Completed [[maybe_unused]] = char[sizeof(X)];
  using Declared = detail::Traits<std::remove_cvref_t<X>>;
  return TensorLayout({Declared::declared, detail::MeshTraits<typename Declared::mesh>::grid.names});
}

/// The same, on a mesh whose axes have these sizes, and for this shape.
template <class X, Index... E>
  requires detail::MeshTensor<std::remove_cvref_t<X>>
TensorLayout layout_of(const detail::Sizes& sizes, const Shape<E...>& shape, detail::SourceLocation where = {}) {
  const detail::CallSite site{"layout_of", where};
  const detail::Layout declared = value_of(layout_of<X>()).layout;
  detail::Grid sized = sizes.applied_to(value_of(layout_of<X>()), -1, site);
  sized.layout = with_shape(sized.layout, declared.dtype, extents_of(shape));
  const detail::Status status = detail::rules::same_tensor(sized.layout, declared);
  if (!status.ok()) refuse(-1, site, status, sized.names);
  return TensorLayout(sized);
}

/// `float[7, 8] (dp: Shard<0>, tp: Replicate)`
inline std::string to_string(const TensorLayout& layout) {
  return describe(value_of(layout).layout, value_of(layout).names);
}

template <class Chars>
std::basic_ostream<char, Chars>& operator<<(std::basic_ostream<char, Chars>& out, const TensorLayout& layout) {
  return out << to_string(layout);
}

}  // namespace typeshard
