// What the kernel of a user's operation gets for each of its tensors.
#pragma once

#include "typeshard/layout/view.hpp"
#include "typeshard/runtime/array.hpp"

namespace typeshard {

/// A view of this rank's piece of an operand or of the result, which also knows where it lies in the whole.
template <class T, detail::AnyShape S, detail::Device D>
class Piece : public View<T, S, D> {
 public:
  explicit Piece(const detail::TensorImpl& node)
      : View<T, S, D>(node.as<T>(), S(node.box.extent, detail::Unchecked{})), node_(&node) {}

  /// The global index of the piece's first element along dimension `Dim`; a negative `Dim` counts from the last.
  template <int Dim>
    requires(Dim >= -S::dims && Dim < S::dims)
  Index offset() const {
    return node_->box.offset[Dim < 0 ? Dim + S::dims : Dim];
  }

  /// The whole tensor's extent.
  template <int Dim>
    requires(Dim >= -S::dims && Dim < S::dims)
  Global<dyn> global_extent() const {
    return Global<dyn>{node_->layout.extent[Dim < 0 ? Dim + S::dims : Dim]};
  }

 private:
  friend const detail::TensorImpl& node_of(const Piece& piece) { return *piece.node_; }

  const detail::TensorImpl* node_;
};

}  // namespace typeshard
