// Which elements of a tensor each rank holds, and the loops that copy between such boxes.
#pragma once

#include "typeshard/core/index.hpp"
#include "typeshard/core/loops.hpp"
#include "typeshard/layout/layout.hpp"

namespace typeshard::detail {

// A rank's index along each mesh axis.
struct Coordinate {
  Index at[max_axes] = {};
};

// Ranks are numbered row-major.
[[gnu::noinline]] constexpr Coordinate coordinate_of(const Index* sizes, int axes, Index rank) {
  Coordinate coordinate;
  for (int a = axes - 1; a >= 0; --a) {
    coordinate.at[a] = rank % sizes[a];
    rank /= sizes[a];
  }
  return coordinate;
}

// The ranks whose coordinates differ only along `axes` form a group, within which they are numbered row-major.
constexpr Index group_size(const Layout& layout, Mask axes) {
  Index total = 1;
  for (int a = 0; a < layout.axes; ++a) total *= has(axes, a) ? layout.size[a] : 1;
  return total;
}

constexpr Index index_in_group(const Layout& layout, Mask axes, const Coordinate& coordinate) {
  Index index = 0;
  for (int a = 0; a < layout.axes; ++a) {
    if (has(axes, a)) index = index * layout.size[a] + coordinate.at[a];
  }
  return index;
}

[[gnu::noinline]] constexpr Coordinate group_member(const Layout& layout, Mask axes, Coordinate any_member,
                                                    Index index) {
  for (int a = layout.axes - 1; a >= 0; --a) {
    if (!has(axes, a)) continue;
    any_member.at[a] = index % layout.size[a];
    index /= layout.size[a];
  }
  return any_member;
}

struct Range {
  Index offset = 0;
  Index extent = 0;
};

// Pieces have ceil(extent / parts) elements; the last ones may be short or empty.
constexpr Range piece_of(Range whole, Index parts, Index index) {
  const Index chunk = ceil_div(whole.extent, parts);
  const Index begin = min(index * chunk, whole.extent);
  return {whole.offset + begin, min(chunk, whole.extent - begin)};
}

// The piece of `whole` at coordinate `index` of `axis`, by that axis's rule. Pieces ascend, and any may be empty.
constexpr Range piece_along(const Layout& layout, int axis, Range whole, Index index) {
  const SplitRule* split = split_of(layout, axis);
  if (split == nullptr) return piece_of(whole, layout.size[axis], index);
  const Index begin = split->start(whole.extent, layout.size[axis], index);
  return {whole.offset + begin, split->start(whole.extent, layout.size[axis], index + 1) - begin};
}

// A rank's range along `dim`. Even an empty one has its true offset, between its neighbours'.
constexpr Range range_of(const Layout& layout, int dim, const Coordinate& coordinate) {
  const Chain chain = chain_of(layout, dim);
  Range range{0, layout.extent[dim]};
  for (int i = 0; i < chain.length; ++i)
    range = piece_along(layout, chain.axis[i], range, coordinate.at[chain.axis[i]]);
  return range;
}

// A block of a tensor, in global indices. `count` is stored so that a box of zero dimensions can be empty.
struct Box {
  int dims = 0;
  Index count = 0;
  Index offset[max_dims] = {};
  Index extent[max_dims] = {};
};

constexpr Box whole_box(const Layout& layout) {
  Box box{layout.dims, 1};
  for (int d = 0; d < layout.dims; ++d) {
    box.extent[d] = layout.extent[d];
    box.count *= layout.extent[d];
  }
  return box;
}

// The layout of a piece taken as a tensor of its own, with no mesh axes.
constexpr Layout local_layout(DType dtype, const Box& piece) {
  Layout layout{dtype, piece.dims};
  for (int d = 0; d < piece.dims; ++d) layout.extent[d] = piece.extent[d];
  return layout;
}

// The piece of the rank at `coordinate`. As in PyTorch, an empty range has the dimension's extent as its offset.
[[gnu::noinline]] constexpr Box box_of(const Layout& layout, const Coordinate& coordinate) {
  Box box{layout.dims, 1};
  for (int d = 0; d < layout.dims; ++d) {
    const Range range = range_of(layout, d, coordinate);
    box.offset[d] = range.extent == 0 ? layout.extent[d] : range.offset;
    box.extent[d] = range.extent;
    box.count *= range.extent;
  }
  return box;
}

// The piece that is longest in every dimension. By default that is the first rank's.
[[gnu::noinline]] constexpr Box largest_box(const Layout& layout) {
  Coordinate best;
  for (int d = 0; d < layout.dims && layout.splits != nullptr; ++d) {
    const Mask axes = axes_splitting(layout, bit(d));
    for (Index i = 0, longest = 0; i < group_size(layout, axes); ++i) {
      const Coordinate at = group_member(layout, axes, best, i);
      const Index extent = range_of(layout, d, at).extent;
      if (extent > longest) best = at;
      longest = max(longest, extent);
    }
  }
  return box_of(layout, best);
}

[[gnu::noinline]] constexpr Box intersect(const Box& a, const Box& b) {
  Box box{a.dims, a.count > 0 && b.count > 0 ? 1 : 0};
  for (int d = 0; d < a.dims; ++d) {
    box.offset[d] = max(a.offset[d], b.offset[d]);
    box.extent[d] = max(min(a.offset[d] + a.extent[d], b.offset[d] + b.extent[d]) - box.offset[d], 0);
    box.count *= box.extent[d];
  }
  return box;
}

constexpr bool contains(const Box& outer, const Box& inner) { return intersect(outer, inner).count == inner.count; }
constexpr bool coincide(const Box& a, const Box& b) { return a.count == b.count && contains(a, b); }

constexpr Digest mix_box(Digest digest, const Box& box) {
  for (int d = 0; d < box.dims; ++d) digest = mix_index(mix_index(digest, box.offset[d]), box.extent[d]);
  return digest;
}

struct Strides {
  Index at[max_dims] = {};
};

constexpr Strides row_major_strides(const Box& box) {
  Strides strides;
  Index stride = 1;
  for (int d = box.dims - 1; d >= 0; --d) {
    strides.at[d] = stride;
    stride *= box.extent[d];
  }
  return strides;
}

// Copies the intersection of two boxes, from a buffer that holds `from` into one that holds `to`. A buffer without
// strides is dense.
[[gnu::noinline]] constexpr Copy copy_between(const Box& from, const Box& to, const Strides* source = nullptr,
                                              const Strides* target = nullptr) {
  const Box shared = intersect(from, to);
  if (shared.count == 0) return dense_copy(0);
  const Strides from_strides = source != nullptr ? *source : row_major_strides(from);
  const Strides to_strides = target != nullptr ? *target : row_major_strides(to);
  Copy copy;
  for (int d = 0; d < shared.dims; ++d) {
    copy.nest(shared.extent[d], {from_strides.at[d], to_strides.at[d]});
    copy.offset[0] += (shared.offset[d] - from.offset[d]) * from_strides.at[d];
    copy.offset[1] += (shared.offset[d] - to.offset[d]) * to_strides.at[d];
  }
  return copy;
}

// The extent that every rank's piece has along `dim`, or dyn if it is unknown or differs between ranks.
constexpr Index common_local_extent(const Layout& layout, int dim) {
  Index extent = layout.extent[dim];
  for (int a = 0; a < layout.axes && extent > 0; ++a) {
    if (!layout.placement[a].is_shard() || layout.placement[a].dim != dim) continue;
    extent = layout.size[a] != dyn && extent % layout.size[a] == 0 ? extent / layout.size[a] : dyn;
  }
  return extent;
}

}  // namespace typeshard::detail
