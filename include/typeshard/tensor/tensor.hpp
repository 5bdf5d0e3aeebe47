// The typed handle of a tensor that lies on a mesh.
#pragma once

#include <string>

#include "typeshard/layout/view.hpp"
#include "typeshard/runtime/data.hpp"
#include "typeshard/runtime/print.hpp"
#include "typeshard/tensor/handle.hpp"
#include "typeshard/tensor/mesh.hpp"

namespace typeshard {

namespace op {

/// Mesh, shape. Declaring a tensor type; `zeros` and `local_shape` too.
template <class... P>
struct declare {
  template <AnyMesh M, AnyShape S>
  static constexpr InferResult infer() {
    return detail::declare<M, P...>(DType::f32, declared_extents<S>, S::is_local);
  }
};

}  // namespace op

namespace detail {

// For a call that shows its user this rank's piece of x, or its term.
template <class X>
const Array& array_for_piece(const X& x, [[maybe_unused]] const CallSite& site) {
  if constexpr (partial_axes(Traits<X>::declared) != 0) {
    require_no_terms(described(array_of(x), site).rank(), Traits<X>::declared, site);
  }
  return array_of(x);
}

}  // namespace detail

/// A tensor of global shape `S` that lies on mesh `M` by one placement for each axis. Copies share their storage.
/// A static extent converts to `dyn` implicitly, and back explicitly; placements never convert.
template <Element T, detail::AnyShape S, detail::MeshOrAlone M, class... P>
class Tensor : public detail::base::Handle, public detail::base::Differentiable<Tensor<T, S, M, P...>> {
  using Declared = detail::Traits<Tensor>;
  using Checked = decltype(detail::Explain<op::declare<P...>, M, Declared>::type::raise());

 public:
  using element_type = T;
  using shape_type = S;
  using mesh_type = M;
  using device_type = typename M::device_type;
  /// `dyn` where the extent is not static, or differs between ranks.
  using local_shape_type = typename detail::BuildLocalShape<Declared>::type;

  /// An empty handle. Using it throws.
  Tensor() = default;
  explicit Tensor(detail::Array&& array) : Handle(array.release()) {}
  explicit Tensor(detail::Released array) : Handle(array.node) {}

  template <detail::ConvertsTo<Tensor> X>
  explicit(detail::converts_explicitly<X, Tensor>) Tensor(const X& other, detail::SourceLocation where = {})
      : Handle(detail::converted(array_of(other), detail::declared_extents<S>, {"a conversion of tensors", where})
                   .release()) {}

  // Deleted, not an assertion, so that std::is_convertible stays true to its word. Compilers quote the last line.
  // clang-format off
  template <detail::DiffersInPlacementFrom<Tensor> X>
  Tensor(const X&) = delete;  // typeshard: placements never convert; use redistribute<Placements...>(x)
  // clang-format on

  M mesh(detail::SourceLocation where = {}) const { return M(described(array_of(*this), {"mesh()", where}).mesh); }

  S shape(detail::SourceLocation where = {}) const {
    return S(described(array_of(*this), {"shape()", where}).layout.extent, detail::Unchecked{});
  }

  /// The whole tensor's extent, as a `Global`.
  template <int Dim>
  auto extent(detail::SourceLocation where = {}) const {
    using Inferred = detail::Infer<op::extent<Dim>, Tensor>;
    if constexpr (Inferred::ok) {
      return shape(where).template extent<Dim>();
    } else {
      detail::Reason<Inferred>::raise();
      return Global<dyn>{0};
    }
  }

  /// The global index at which this rank's piece starts; the global extent if the piece is empty along `Dim`.
  template <int Dim>
  auto offset(detail::SourceLocation where = {}) const {
    using Inferred = detail::Infer<op::extent<Dim>, Tensor>;
    detail::Reason<Inferred>::raise();
    return Index{described(array_of(*this), {"offset()", where}).box.offset[Inferred::ok ? Dim : 0]};
  }

  /// This rank's piece, or its term of a Partial value. The view keeps the memory alive. If a write to the tensor
  /// moves it, because a result shares the memory, using the view throws.
  View<const T, local_shape_type, device_type> local(detail::SourceLocation where = {}) const {
    detail::TensorImpl& node = usable(detail::array_for_piece(*this, {"local()", where}), {"local()", where});
    return {node.as<const T>(), local_shape_type(node.box.extent, detail::Unchecked{}), viewed_memory(node)};
  }

  /// The piece, for writing, once no started transfer reads it. Copies of the handle see the change; results of
  /// operations do not. Replicas are compared from then on, each time that the tensor is used.
  View<T, local_shape_type, device_type> mutable_local(detail::SourceLocation where = {}) const {
    detail::TensorImpl& node =
        exposed(detail::array_for_piece(*this, {"mutable_local()", where}), {"mutable_local()", where});
    return {node.as<T>(), local_shape_type(node.box.extent, detail::Unchecked{}), viewed_memory(node)};
  }
};

namespace detail {

// The canonical spelling of a tensor type. One that is refused stays as it is, and says why when it is used.
template <class X, bool IsRefused = Traits<X>::is_refused>
struct Canonical : Build<typename Traits<X>::element, typename Traits<X>::mesh, Traits<X>> {};
template <class X>
struct Canonical<X, true> {
  using type = X;
};

template <class T, class S, class M, class... P>
struct Named : Canonical<Tensor<T, S, M, P...>> {};
template <class T, class S, class D, class... Axes>
struct Named<T, S, Mesh<D, Axes...>> : Canonical<Tensor<T, S, Mesh<D, Axes...>, On<Axes, Replicate>...>> {};

// What a refused operation returns.
template <Element T, MeshOrAlone M>
using RefusedTensor = Tensor<T, Shape<>, M, Refused>;

}  // namespace detail

/// The tensor type with the placements given as `On<Axis, Placement>`, and replicated along the other axes.
template <Element T, detail::AnyShape S, detail::AnyMesh M, class... P>
using TensorOn = typename detail::Named<T, S, M, P...>::type;

/// A tensor with the same value and storage of its own. No communication.
template <detail::AnyTensor X>
X clone(const X& x, detail::SourceLocation where = {}) {
  return X(detail::make_clone(array_of(x), {"clone", where}));
}

/// The layout; whether this rank holds the whole, a piece or a term; and the values that it holds, without the middle
/// ones if they are many. No communication.
template <detail::AnyTensor X>
std::string to_string(const X& x, detail::SourceLocation where = {}) {
  return detail::print(described(array_of(x), {"to_string", where}));
}

template <class Chars, detail::AnyTensor X>
std::basic_ostream<char, Chars>& operator<<(std::basic_ostream<char, Chars>& out, const X& x) {
  return out << to_string(x);
}

}  // namespace typeshard
