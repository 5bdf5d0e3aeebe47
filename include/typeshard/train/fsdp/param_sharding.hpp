// How FSDP shards one parameter, and packs its shards into a unit's flat buffer, which has one row for each rank.
#pragma once

#include "typeshard/autograd/sums.hpp"
#include "typeshard/runtime/broadcast.hpp"

namespace typeshard::detail::fsdp {

// The elements that a shard takes in each row of the buffer, padding included.
inline Index shard_width(const Layout& layout, int axis, const Span& span) {
  Index longest = 0;
  for (Index rank = 0; rank < (split_of(layout, axis) != nullptr ? layout.size[axis] : 1); ++rank) {
    longest = max(longest, piece_along(layout, axis, {0, span.length}, rank).extent);
  }
  return span.outer * longest * span.inner;
}

struct ParamSharding {
  const DeviceMesh* mesh;
  int axis;
  Index ranks;
  // The layout of the shards.
  Layout layout;
  // The unsharded local piece as [outer, length, inner], where `length` is the dimension that FSDP splits.
  Span span;
  Index width = shard_width(layout, axis, span);

  bool is_even() const { return width * ranks == span.outer * span.length * span.inner; }

  // The layout of the shards of a gradient, which may be Partial on other axes.
  Layout applied_to(Layout gradient) const {
    gradient.placement[axis] = layout.placement[axis];
    return gradient;
  }

  void pack(const TensorImpl& piece, const TensorImpl& buffer, Index offset) const { move(piece, buffer, offset, 0); }
  void unpack(const TensorImpl& buffer, Index offset, const TensorImpl& piece) const { move(piece, buffer, offset, 1); }

 private:
  // One copy for each run of equal shards. `at` is 0 to read the piece, and 1 to write it.
  void move(const TensorImpl& piece, const TensorImpl& buffer, Index offset, int at) const {
    if (width == 0) return;
    const Index row = buffer.layout.extent[1];
    const auto run = [&](Index first, Index shards) {
      const Range own = piece_along(layout, axis, {0, span.length}, first);
      const Index length = own.extent;
      if (length == 0) return;
      Copy loops;
      const auto nest = [&](Index count, Index in_piece, Index in_buffer) {
        loops.nest(count, {at == 0 ? in_piece : in_buffer, at == 0 ? in_buffer : in_piece});
      };
      nest(shards, length * span.inner, row);
      nest(span.outer, span.length * span.inner, length * span.inner);
      nest(length * span.inner, 1, 1);
      loops.offset[at] = own.offset * span.inner;
      loops.offset[1 - at] = first * row + offset;
      copy(at == 0 ? piece : buffer, at == 0 ? buffer : piece, loops);
    };
    if (split_of(layout, axis) != nullptr) {
      for (Index rank = 0; rank < ranks; ++rank) run(rank, 1);
    } else {
      const Index full_shards = span.length / ceil_div(span.length, ranks);
      run(0, full_shards);
      run(full_shards, 1);
    }
  }
};

// Splits the first of the dimensions that give the smallest shards, since the buffer pads all shards to one size.
// An axis with a rule of its own splits the longest, whose pieces follow the rule most closely.
inline ParamSharding choose_sharding(const TensorImpl& x, int axis) {
  const Index ranks = x.layout.size[axis];
  const Box largest = largest_box(x.layout);
  const auto cost = [&](int d) {
    if (split_of(x.layout, axis) != nullptr) return -largest.extent[d];
    return shard_width(x.layout, axis, span_of(largest, d, d + 1));
  };
  int best = 0;
  for (int d = 1; d < largest.dims; ++d) best = cost(d) < cost(best) ? d : best;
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
  return evenly_split(layout);
}

}  // namespace typeshard::detail::fsdp
