// How FSDP cuts a parameter, and where its shards lie in a unit's message, which has one row for each rank.
#pragma once

#include <cstdint>

#include "typeshard/autograd/operands.hpp"

namespace typeshard::detail::fsdp {

struct Cut {
  const DeviceMesh* mesh;
  int axis;
  Index ranks;
  // Of the shards.
  Layout layout;
  // The piece that is cut, about the dimension that is.
  Span span;

  // The room that a shard takes in each row.
  Index width() const { return span.outer * ceil_div(span.length, ranks) * span.inner; }
  bool is_even() const { return span.length % ranks == 0; }

  // The layout of the shards of a gradient, which may be Partial on other axes.
  Layout applied_to(Layout gradient) const {
    gradient.placement[axis] = layout.placement[axis];
    return gradient;
  }

  void pack(const TensorImpl& piece, const TensorImpl& message, Index offset) const { move(piece, message, offset, 0); }
  void unpack(const TensorImpl& message, Index offset, const TensorImpl& piece) const {
    move(piece, message, offset, 1);
  }

 private:
  // One copy for the full shards and one for the short one. `at` is the piece's side of a copy.
  void move(const TensorImpl& piece, const TensorImpl& message, Index offset, int at) const {
    if (width() == 0) return;
    const Index row = message.layout.extent[1];
    const Index full = ceil_div(span.length, ranks);
    const auto run = [&](Index first, Index shards, Index length) {
      if (length == 0) return;
      Copy loops;
      const auto nest = [&](Index count, Index in_piece, Index in_message) {
        loops.nest(count, {at == 0 ? in_piece : in_message, at == 0 ? in_message : in_piece});
      };
      nest(shards, full * span.inner, row);
      nest(span.outer, span.length * span.inner, length * span.inner);
      nest(length * span.inner, 1, 1);
      loops.offset[at] = first * full * span.inner;
      loops.offset[1 - at] = first * row + offset;
      copy(at == 0 ? piece : message, at == 0 ? message : piece, loops);
    };
    run(0, span.length / full, full);
    run(span.length / full, 1, span.length % full);
  }
};

// Along the first of the dimensions that give the smallest shards, since the message pads them to one size.
inline Cut cut_along(const TensorImpl& x, int axis) {
  const Index ranks = x.layout.size[axis];
  const Box largest = box_of(x.layout, {});
  int best = 0;
  Index least = INT64_MAX;
  for (int d = 0; d < largest.dims; ++d) {
    const Span span = autograd::span_of(largest, d, d + 1);
    const Index width = span.outer * ceil_div(span.length, ranks) * span.inner;
    if (width < least) best = d;
    least = min(least, width);
  }
  Layout layout = x.layout;
  split_innermost(layout, axis, best);
  return {&x.mesh, axis, ranks, layout, autograd::span_of(x.box, best, best + 1)};
}

// Whether two parameters have one element type and are cut among the same ranks, whatever views they lie on.
inline bool travel_together(const Cut& a, const Cut& b) {
  if (a.layout.dtype != b.layout.dtype || a.ranks != b.ranks) return false;
  if (a.mesh == b.mesh) return true;
  const Grid line{{DType::f32, 0, 1, {}, {a.ranks}}, {{"fsdp"}}};
  return &a.mesh->rank().derive(*a.mesh, line, &a.axis) == &a.mesh->rank().derive(*b.mesh, line, &b.axis);
}

inline Layout message_layout(const Cut& cut, Index width, Placement rows) {
  Layout layout = with_shape(cut.mesh->grid().layout, cut.layout.dtype, {2, {cut.ranks, width}});
  layout.placement[cut.axis] = rows;
  return layout;
}

}  // namespace typeshard::detail::fsdp
