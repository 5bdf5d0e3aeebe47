// How FSDP shards one parameter, and packs its shards into a unit's flat buffer, which has one row for each rank.
#pragma once

#include "typeshard/autograd/sums.hpp"
#include "typeshard/runtime/broadcast.hpp"

namespace typeshard::detail::fsdp {

// The elements that a shard takes in each row of the buffer, padding included.
inline Index shard_width(const Span& span, Index ranks) {
  return span.outer * ceil_div(span.length, ranks) * span.inner;
}

struct ParamSharding {
  const DeviceMesh* mesh;
  int axis;
  Index ranks;
  // The layout of the shards.
  Layout layout;
  // The unsharded local piece as [outer, length, inner], where `length` is the dimension that FSDP splits.
  Span span;

  Index width() const { return shard_width(span, ranks); }
  bool is_even() const { return span.length % ranks == 0; }

  // The layout of the shards of a gradient, which may be Partial on other axes.
  Layout applied_to(Layout gradient) const {
    gradient.placement[axis] = layout.placement[axis];
    return gradient;
  }

  void pack(const TensorImpl& piece, const TensorImpl& buffer, Index offset) const { move(piece, buffer, offset, 0); }
  void unpack(const TensorImpl& buffer, Index offset, const TensorImpl& piece) const { move(piece, buffer, offset, 1); }

 private:
  // One copy for the full-size shards and one for the short one. `at` is 0 to read the piece, and 1 to write it.
  void move(const TensorImpl& piece, const TensorImpl& buffer, Index offset, int at) const {
    if (width() == 0) return;
    const Index row = buffer.layout.extent[1];
    const Index full = ceil_div(span.length, ranks);
    const auto run = [&](Index first, Index shards, Index length) {
      if (length == 0) return;
      Copy loops;
      const auto nest = [&](Index count, Index in_piece, Index in_buffer) {
        loops.nest(count, {at == 0 ? in_piece : in_buffer, at == 0 ? in_buffer : in_piece});
      };
      nest(shards, full * span.inner, row);
      nest(span.outer, span.length * span.inner, length * span.inner);
      nest(length * span.inner, 1, 1);
      loops.offset[at] = first * full * span.inner;
      loops.offset[1 - at] = first * row + offset;
      copy(at == 0 ? piece : buffer, at == 0 ? buffer : piece, loops);
    };
    run(0, span.length / full, full);
    run(span.length / full, 1, span.length % full);
  }
};

// Splits the first of the dimensions that give the smallest shards, since the buffer pads all shards to one size.
inline ParamSharding choose_sharding(const TensorImpl& x, int axis) {
  const Index ranks = x.layout.size[axis];
  const Box largest = box_of(x.layout, {});
  const auto width = [&](int d) { return shard_width(span_of(largest, d, d + 1), ranks); };
  int best = 0;
  for (int d = 1; d < largest.dims; ++d) best = width(d) < width(best) ? d : best;
  Layout layout = x.layout;
  split_innermost(layout, axis, best);
  return {&x.mesh, axis, ranks, layout, span_of(x.box, best, best + 1)};
}

// Whether two parameters have the same element type and are sharded over the same ranks, possibly on different views.
inline bool can_share_buffer(const ParamSharding& a, const ParamSharding& b) {
  if (a.layout.dtype != b.layout.dtype || a.ranks != b.ranks) return false;
  if (a.mesh == b.mesh) return true;
  const Grid line{{DType::f32, 0, 1, {}, {a.ranks}}, {{"fsdp"}}};
  return &a.mesh->rank().derive(*a.mesh, line, &a.axis) == &a.mesh->rank().derive(*b.mesh, line, &b.axis);
}

inline Layout buffer_layout(const ParamSharding& sharding, Index width, Placement rows) {
  Layout layout = with_shape(sharding.mesh->grid().layout, sharding.layout.dtype, {2, {sharding.ranks, width}});
  layout.placement[sharding.axis] = rows;
  return layout;
}

}  // namespace typeshard::detail::fsdp
