// The rules for meshes, for lists of placements, and for data that is said to be a rank's piece.
#pragma once

#include <initializer_list>

#include "typeshard/layout/box.hpp"
#include "typeshard/sharding/errors.hpp"

namespace typeshard::detail::rules {

constexpr bool same_text(const char* a, const char* b) {
  for (; *a != '\0' && *a == *b; ++a) ++b;
  return *a == *b;
}

// `declared` may hold dyn, and so may `sizes` at compile time.
constexpr Status mesh_sizes(const Layout& declared, const Index* sizes, int count, bool are_known) {
  if (count != declared.axes) return {rule::axis_size_count, {{Label::given, count}, {Label::expected, declared.axes}}};
  Index ranks = 1;
  for (int a = 0; a < count; ++a) {
    if (sizes[a] == dyn && !are_known) continue;
    if (sizes[a] < 1 || sizes[a] > max_ranks / ranks)
      return {rule::axis_size, {{Label::axis, a}, {Label::given, sizes[a]}}};
    if (!may_equal(declared.size[a], sizes[a])) {
      return {rule::axis_size_differs,
              {{Label::axis, a}, {Label::given, sizes[a]}, {Label::expected, declared.size[a]}}};
    }
    ranks *= sizes[a];
  }
  return {};
}

constexpr Status rank_count(Index given, Index expected) {
  return may_equal(given, expected) ? Status{}
                                    : Status{rule::rank_count, {{Label::given, given}, {Label::expected, expected}}};
}

// One entry of a list of placements.
struct Listed {
  static constexpr int by_position = -1;
  static constexpr int not_in_mesh = -2;
  static constexpr int not_a_placement = -3;

  int axis = by_position;
  Placement placement;
};

constexpr Kinds reducible_by(Reduction op) { return op == Reduction::sum ? kinds::arithmetic : kinds::ordered; }

constexpr Status check_placements(const Layout& layout) {
  int pending = -1;
  for (int a = 0; a < layout.axes; ++a) {
    const Placement& p = layout.placement[a];
    if (p.is_shard() && (p.dim < 0 || p.dim >= layout.dims)) {
      return {rule::shard_dimension, {{Label::axis, a}, {Label::dimension, p.dim}, {Label::dimensions, layout.dims}}};
    }
    if (!p.is_partial()) continue;
    if (!is_one_of(layout.dtype, reducible_by(p.reduction))) {
      return {rule::partial_element,
              {{Label::axis, a}, {Label::placement, encode_placement(layout, a)}, element_fact(layout.dtype)}};
    }
    if (pending >= 0 && layout.placement[pending] != p)
      return refuse_two_axes(rule::mixed_partials, layout, pending, layout, a);
    pending = a;
  }
  return {};
}

// Applies a list to a layout. Axes that a list of names leaves out keep their placement.
constexpr InferResult place(const Layout& base, std::initializer_list<Listed> list) {
  Layout layout = as_spelled(base);
  const int count = static_cast<int>(list.size());
  const bool positional = count == 0 || list.begin()->axis == Listed::by_position;
  for (const Listed& entry : list) {
    if (entry.axis == Listed::not_a_placement || positional != (entry.axis == Listed::by_position)) {
      return Status{rule::placement_spelling};
    }
  }
  if (positional && count != base.axes) {
    return Status{rule::placement_count, {{Label::given, count}, {Label::expected, base.axes}}};
  }
  Mask named = 0;
  int position = 0;
  for (const Listed& entry : list) {
    const int axis = positional ? position++ : entry.axis;
    if (axis == Listed::not_in_mesh) return Status{rule::axis_missing};
    if (has(named, axis)) return Status{rule::axis_twice, {{Label::axis, axis}}};
    named |= bit(axis);
    layout.placement[axis] = entry.placement;
  }
  renumber(layout);
  if (!is_within_limit(layout.extent, layout.dims)) return Status{rule::too_large, {{Label::dimensions, layout.dims}}};
  if (const Status status = check_placements(layout); !status.ok()) return status;
  return layout;
}

constexpr InferResult whole_values(const InferResult& placed) {
  const Mask pending = partial_axes(placed.layout);
  if (!placed.ok() || pending == 0) return placed;
  return refuse_placement(rule::creates_partial, placed.layout, first_of(pending));
}

// Whether some rank's piece, `level` splits down a chain, could end up with the extent given.
constexpr bool could_have_extent(const Layout& layout, const Chain& chain, int level, Index extent, Index given) {
  if (level == chain.length) return extent == given;
  const Index parts = layout.size[chain.axis[level]];
  if (parts == dyn) return given <= extent;
  // Pieces come in at most three sizes: full, the one remainder, and empty.
  const Index full = ceil_div(extent, parts);
  for (const Index index : {Index{0}, min(full == 0 ? 0 : extent / full, parts - 1), parts - 1}) {
    if (could_have_extent(layout, chain, level + 1, piece_of({0, extent}, parts, index).extent, given)) return true;
  }
  return false;
}

constexpr Status refuse_piece(const Layout& layout, int dim, Index local, Index given) {
  return {rule::piece_extent,
          {{Label::dimension, dim}, {Label::global, layout.extent[dim]}, {Label::local, local}, {Label::given, given}}};
}

// At compile time, where the rank is not known: refuses extents that are right on no rank.
constexpr Status piece_on_some_rank(const Layout& layout, const Index* given, int dims) {
  if (dims != layout.dims) return {rule::dimension_count, {{Label::dimensions, dims}, {Label::expected, layout.dims}}};
  for (int d = 0; d < dims; ++d) {
    const Chain chain = chain_of(layout, d);
    if (given[d] == dyn || layout.extent[d] == dyn || could_have_extent(layout, chain, 0, layout.extent[d], given[d])) {
      continue;
    }
    Index largest = layout.extent[d];
    for (int i = 0; i < chain.length; ++i) largest = ceil_div(largest, max(layout.size[chain.axis[i]], 1));
    return refuse_piece(layout, d, largest, given[d]);
  }
  return {};
}

constexpr Status piece_on_this_rank(const Layout& layout, const Box& piece, const Index* given) {
  for (int d = 0; d < layout.dims; ++d) {
    if (given[d] != piece.extent[d]) return refuse_piece(layout, d, piece.extent[d], given[d]);
  }
  return {};
}

// Whether two layouts can describe one tensor.
constexpr Status same_tensor(const Layout& a, const Layout& b) {
  if (a.dtype != b.dtype) {
    return {rule::different_elements, {element_fact(a.dtype), element_fact(b.dtype, Label::other_element)}};
  }
  if (a.dims != b.dims) return {rule::dimension_count, {{Label::dimensions, a.dims}, {Label::expected, b.dims}}};
  for (int d = 0; d < a.dims; ++d) {
    if (!may_equal(a.extent[d], b.extent[d])) {
      return {rule::different_extents,
              {{Label::dimension, d}, {Label::extent, a.extent[d]}, {Label::other_extent, b.extent[d]}}};
    }
  }
  return {};
}

// Whether a handle of layout x can take an operation's result.
constexpr Status assignable(const Layout& x, const Layout& result) {
  Status status = same_tensor(x, result);
  if (!status.ok()) status.rule = rule::assignment_type;
  for (int a = 0; status.ok() && a < x.axes; ++a) {
    if (x.placement[a] != result.placement[a]) status = refuse_placements(rule::assignment_type, x, result, a);
  }
  return status;
}

}  // namespace typeshard::detail::rules
