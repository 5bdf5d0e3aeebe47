// Layout: a tensor's element type, shape and placements as a value, for compile time (with dyn sizes) and run time.
#pragma once

#include <cstdint>

#include "typeshard/core/device.hpp"
#include "typeshard/core/element.hpp"
#include "typeshard/core/error.hpp"
#include "typeshard/core/hash.hpp"
#include "typeshard/core/index.hpp"
#include "typeshard/layout/split.hpp"

namespace typeshard::detail {

struct Placement {
  enum class Kind : std::uint8_t { replicate, shard, partial };

  Kind kind = Kind::replicate;
  Reduction reduction = Reduction::sum;
  int dim = 0;
  // How many axes split `dim` before this one, once `renumber` has run.
  int order = 0;

  constexpr bool is_replicate() const { return kind == Kind::replicate; }
  constexpr bool is_shard() const { return kind == Kind::shard; }
  constexpr bool is_partial() const { return kind == Kind::partial; }
  friend constexpr bool operator==(const Placement&, const Placement&) = default;
};

constexpr Placement shard(int dim, int order = 0) { return {Placement::Kind::shard, Reduction::sum, dim, order}; }
constexpr Placement partial(Reduction reduction) { return {Placement::Kind::partial, reduction, 0, 0}; }

// A set of mesh axes, or of tensor dimensions: bit i stands for number i.
using Mask = unsigned;
constexpr Mask bit(int i) { return 1U << static_cast<unsigned>(i); }
constexpr bool has(Mask mask, int i) { return (mask & bit(i)) != 0; }
constexpr int first_of(Mask mask) { return mask == 0 || has(mask, 0) ? 0 : 1 + first_of(mask >> 1U); }

// Entries past `dims` and `axes` stay at their defaults, so that equal layouts compare equal.
struct Layout {
  DType dtype = DType::f32;
  int dims = 0;
  int axes = 0;
  Index extent[max_dims] = {};
  Index size[max_axes] = {};
  Placement placement[max_axes] = {};
  // Owned by the mesh. Null if every axis cuts by the default rule, as at compile time.
  const SplitRules* splits = nullptr;

  [[gnu::noinline]] friend constexpr bool operator==(const Layout& a, const Layout& b) {
    if (a.dtype != b.dtype || a.dims != b.dims || a.axes != b.axes || a.splits != b.splits) return false;
    for (int d = 0; d < a.dims; ++d) {
      if (a.extent[d] != b.extent[d]) return false;
    }
    for (int axis = 0; axis < a.axes; ++axis) {
      if (a.size[axis] != b.size[axis] || a.placement[axis] != b.placement[axis]) return false;
    }
    return true;
  }
};

// Null for the default rule.
constexpr SplitRule* split_of(const Layout& layout, int axis) {
  return layout.splits != nullptr ? layout.splits->at(axis) : nullptr;
}

// For the library's own messages, which have one row, or equal pieces, for each rank.
constexpr Layout evenly_split(Layout layout) {
  layout.splits = nullptr;
  return layout;
}

struct Extents {
  int dims = 0;
  Index at[max_dims] = {};
  // Set if the shape's type has already caused a compile error, so that no second error follows.
  bool is_refused = false;
};

[[gnu::noinline]] constexpr Layout with_shape(Layout layout, DType dtype, const Extents& shape) {
  layout.dtype = dtype;
  layout.dims = shape.dims;
  for (int d = 0; d < max_dims; ++d) layout.extent[d] = shape.at[d];
  return layout;
}

constexpr Extents extents_of(const Layout& layout) {
  Extents shape{layout.dims};
  for (int d = 0; d < layout.dims; ++d) shape.at[d] = layout.extent[d];
  return shape;
}

// The axes that split one dimension, outermost first.
struct Chain {
  int length = 0;
  int axis[max_axes] = {};
};

[[gnu::noinline]] constexpr Chain chain_of(const Layout& layout, int dim) {
  Chain chain;
  for (int a = 0; a < layout.axes; ++a) {
    const Placement& p = layout.placement[a];
    if (p.kind != Placement::Kind::shard || p.dim != dim) continue;
    chain.axis[p.order] = a;
    ++chain.length;
  }
  return chain;
}

constexpr int common_prefix(const Chain& a, const Chain& b) {
  int n = 0;
  while (n < a.length && n < b.length && a.axis[n] == b.axis[n]) ++n;
  return n;
}

// Normalises the `order` fields to 0, 1, 2... within each dimension; mesh order breaks ties.
[[gnu::noinline]] constexpr void renumber(Layout& layout) {
  int orders[max_axes] = {};
  for (int a = 0; a < layout.axes; ++a) {
    const Placement& p = layout.placement[a];
    for (int b = 0; p.kind == Placement::Kind::shard && b < layout.axes; ++b) {
      const Placement& q = layout.placement[b];
      if (q.kind == p.kind && q.dim == p.dim && (q.order < p.order || (q.order == p.order && b < a))) ++orders[a];
    }
  }
  for (int a = 0; a < layout.axes; ++a) layout.placement[a].order = orders[a];
}

// The canonical Depth of `Shard<Dim, Depth>`: the smallest that gives the axis its position in the shard order.
constexpr int depth_of(const Layout& layout, int axis) {
  const Placement& p = layout.placement[axis];
  if (p.order == 0) return 0;
  const Chain chain = chain_of(layout, p.dim);
  int depth = 0;
  for (int i = 1; i <= p.order; ++i) depth += chain.axis[i] < chain.axis[i - 1] ? 1 : 0;
  return depth;
}

// Converts each `order` back to a Depth, so that one placement can be replaced by a user's `Shard<Dim, Depth>`.
constexpr Layout as_spelled(const Layout& layout) {
  Layout spelled = layout;
  for (int a = 0; a < layout.axes; ++a) spelled.placement[a].order = depth_of(layout, a);
  return spelled;
}

// Makes `axis`, which must not be Shard yet, the innermost axis that splits `dim`.
constexpr void split_innermost(Layout& layout, int axis, int dim) {
  layout.placement[axis] = shard(dim, chain_of(layout, dim).length);
}

[[gnu::noinline]] constexpr Layout replicated_on(Layout layout, Mask axes) {
  for (int a = 0; a < layout.axes; ++a) {
    if (has(axes, a)) layout.placement[a] = {};
  }
  renumber(layout);
  return layout;
}

[[gnu::noinline]] constexpr Mask axes_of(const Layout& layout, Placement::Kind kind) {
  Mask axes = 0;
  for (int a = 0; a < layout.axes; ++a) axes |= layout.placement[a].kind == kind ? bit(a) : 0;
  return axes;
}

constexpr Mask partial_axes(const Layout& layout) { return axes_of(layout, Placement::Kind::partial); }
constexpr Mask shard_axes(const Layout& layout) { return axes_of(layout, Placement::Kind::shard); }

constexpr Mask axes_splitting(const Layout& layout, Mask dims) {
  Mask axes = 0;
  for (int a = 0; a < layout.axes; ++a) {
    axes |= layout.placement[a].is_shard() && has(dims, layout.placement[a].dim) ? bit(a) : 0;
  }
  return axes;
}

// Dimensions [begin, end).
constexpr Mask dim_range(int begin, int end) { return bit(end) - bit(begin); }

// All the Partial axes of a layout have the same reduction.
constexpr Reduction reduction_of(const Layout& layout) {
  const Mask axes = partial_axes(layout);
  return axes == 0 ? Reduction::sum : layout.placement[first_of(axes)].reduction;
}

// The dimensions that may broadcast. Pass the layout of the tensor's type, since a dyn extent never broadcasts.
constexpr Mask unit_dims(const Layout& layout) {
  Mask dims = 0;
  for (int d = 0; d < layout.dims; ++d) dims |= layout.extent[d] == 1 ? bit(d) : 0;
  return dims;
}

// The product of extents [begin, end), or dyn if one is.
constexpr Index product(const Index* extents, int begin, int end) {
  Index total = 1;
  for (int d = begin; d < end; ++d) {
    if (extents[d] == dyn) return dyn;
    total *= extents[d];
  }
  return total;
}

// Whether no product of the known extents can exceed max_elements.
constexpr bool is_within_limit(const Index* extents, int dims) {
  double total = 1;
  for (int d = 0; d < dims; ++d) total *= extents[d] > 0 ? static_cast<double>(extents[d]) : 1;
  return total <= static_cast<double>(max_elements);
}

// True unless both sizes are known and differ.
constexpr bool may_equal(Index a, Index b) { return a == b || a == dyn || b == dyn; }

constexpr bool is_static(const Layout& layout) {
  return product(layout.extent, 0, layout.dims) != dyn && product(layout.size, 0, layout.axes) != dyn;
}

// One placement as an integer, for use as a template argument. A Shard is encoded with its canonical Depth.
TYPESHARD_COLD constexpr Index encode_placement(const Layout& layout, int axis) {
  const Placement& p = layout.placement[axis];
  if (p.kind == Placement::Kind::shard) return 4 + p.dim + max_dims * depth_of(layout, axis);
  return p.kind == Placement::Kind::partial ? 1 + static_cast<int>(p.reduction) : 0;
}

constexpr Placement decode_placement(Index code) {
  if (code >= 4) return shard(static_cast<int>((code - 4) % max_dims), static_cast<int>((code - 4) / max_dims));
  return code == 0 ? Placement{} : partial(static_cast<Reduction>(code - 1));
}

// All of a layout's placements in one integer, which typed code passes to code that is not a template.
enum class Packed : std::uint64_t {};

constexpr Packed pack_placements(const Layout& layout) {
  Index word = 0;
  for (int a = layout.axes - 1; a >= 0; --a) {
    const Placement& p = layout.placement[a];
    word = word * 1024 + (static_cast<int>(p.kind) * 256 + static_cast<int>(p.reduction) * 64 + p.dim * 8 + p.order);
  }
  return static_cast<Packed>(word);
}

[[gnu::noinline]] constexpr Layout with_placements(Layout layout, Packed placements) {
  auto word = static_cast<std::uint64_t>(placements);
  for (int a = 0; a < layout.axes; ++a, word /= 1024) {
    layout.placement[a] = {static_cast<Placement::Kind>(word / 256 % 4), static_cast<Reduction>(word / 64 % 4),
                           static_cast<int>(word / 8 % 8), static_cast<int>(word % 8)};
  }
  return layout;
}

constexpr Digest mix_splits(Digest digest, const Layout& layout) {
  return layout.splits != nullptr ? mix(digest, layout.splits->digest()) : digest;
}

[[gnu::noinline]] constexpr Digest mix_layout(Digest digest, const Layout& layout) {
  digest = mix(digest, static_cast<Digest>(pack_placements(layout)) * 8 + to_size(layout.dims) +
                           static_cast<Digest>(layout.dtype) * 0x9e3779b97f4a7c15U);
  for (int d = 0; d < layout.dims; ++d) digest = mix_index(digest, layout.extent[d]);
  return mix_splits(digest, layout);
}

}  // namespace typeshard::detail
