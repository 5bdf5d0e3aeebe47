// The placement rules of the operations that only rearrange elements, none of which may move one between ranks.
#pragma once

#include "typeshard/layout/box.hpp"
#include "typeshard/sharding/alignment.hpp"
#include "typeshard/sharding/operations.hpp"

namespace typeshard::detail::rules {

constexpr InferResult transpose(const Layout& x, int first, int second) {
  if (!has_dim(x, first)) return refuse_dim(x, first);
  if (!has_dim(x, second)) return refuse_dim(x, second);
  const int i = dim_in(x, first);
  const int j = dim_in(x, second);
  Layout result = x;
  result.extent[i] = x.extent[j];
  result.extent[j] = x.extent[i];
  for (Placement& p : result.placement) {
    if (p.is_shard() && (p.dim == i || p.dim == j)) p.dim = i + j - p.dim;
  }
  return result;
}

// `dim` is a dimension of the result.
constexpr InferResult unsqueeze(const Layout& x, int dim) {
  if (x.dims == max_dims) return Status{rule::too_large, {{Label::dimensions, x.dims + 1}}};
  Layout result = x;
  ++result.dims;
  if (!has_dim(result, dim)) return refuse_dim(result, dim);
  const int added = dim_in(result, dim);
  for (int d = added; d < x.dims; ++d) result.extent[d + 1] = x.extent[d];
  result.extent[added] = 1;
  for (Placement& p : result.placement) {
    if (p.is_shard() && p.dim >= added) ++p.dim;
  }
  return result;
}

constexpr InferResult squeeze(const Layout& x, int dim) {
  if (!has_dim(x, dim)) return refuse_dim(x, dim);
  const int dropped = dim_in(x, dim);
  if (!may_equal(x.extent[dropped], 1)) {
    return Status{rule::squeeze_extent, {{Label::dimension, dropped}, {Label::extent, x.extent[dropped]}}};
  }
  if (const Mask axes = axes_splitting(x, bit(dropped)); axes != 0) {
    return refuse_placement(rule::needs_whole_dimension, x, first_of(axes));
  }
  Layout result = x;
  for (int d = dropped + 1; d < x.dims; ++d) result.extent[d - 1] = x.extent[d];
  result.extent[--result.dims] = 0;
  for (Placement& p : result.placement) {
    if (p.is_shard() && p.dim > dropped) --p.dim;
  }
  return result;
}

// At compile time, a start that is not known is passed as 0 and such a length as dyn.
constexpr InferResult slice(const Layout& x, int dim, Index start, Index length, bool length_is_known) {
  if (!has_dim(x, dim)) return refuse_dim(x, dim);
  const int d = dim_in(x, dim);
  if (const Mask axes = axes_splitting(x, bit(d)); axes != 0) {
    return refuse_placement(rule::needs_whole_dimension, x, first_of(axes));
  }
  const Index least = length_is_known ? length : 0;
  if (start < 0 || least < 0 || (x.extent[d] != dyn && least > x.extent[d] - start)) {
    return Status{rule::range_outside,
                  {{Label::dimension, d}, {Label::extent, x.extent[d]}, {Label::start, start}, {Label::given, length}}};
  }
  Layout result = x;
  result.extent[d] = length;
  return result;
}

// Null parts are left out.
constexpr Aligned concat(const Layout* const (&parts)[max_operands], int dim) {
  const Layout& first = *parts[0];
  if (!has_dim(first, dim)) return refuse_dim(first, dim);
  const int d = dim_in(first, dim);
  Pattern pattern;
  pattern.dtype = first.dtype;
  Index total = 0;
  for (const Layout* part : parts) {
    if (part == nullptr) continue;
    if (part->dims != first.dims) return refuse_dims(*part, first.dims);
    if (part->dtype != first.dtype) return refuse_elements(first.dtype, part->dtype);
    const int own_label = first.dims + pattern.count;
    pattern.add(*part, Role::part, 0).label[d] = own_label;
    pattern.whole |= bit(own_label);
    total = total == dyn || part->extent[d] == dyn ? dyn : total + part->extent[d];
  }
  pattern.keep(0, first.dims);
  Aligned aligned(pattern);
  Layout& result = aligned.outcome.layout;
  result.extent[d] = total;
  if (!is_within_limit(result.extent, result.dims)) return Status{rule::too_large, {{Label::extent, total}}};
  return aligned;
}

// A piece as positions in the flattened tensor. Equal sets have equal loops, since `nest` merges all that it can.
constexpr Loops<1> flat_positions(const Layout& layout, const Coordinate& at) {
  const Box box = box_of(layout, at);
  const Strides strides = row_major_strides(whole_box(layout));
  Loops<1> loops;
  for (int d = 0; d < box.dims; ++d) {
    loops.nest(box.extent[d], {strides.at[d]});
    loops.offset[0] += box.offset[d] * strides.at[d];
  }
  return loops;
}

constexpr bool same_positions(const Loops<1>& a, const Loops<1>& b) {
  if (a.size() == 0 || b.size() == 0) return a.size() == b.size();
  bool same = a.dims == b.dims && a.offset[0] == b.offset[0];
  for (int d = 0; same && d < a.dims; ++d) same = a.count[d] == b.count[d] && a.stride[d][0] == b.stride[d][0];
  return same;
}

// Whether as many elements come before, or from, dimension d of one shape as dimension e of the other.
constexpr bool start_together(const Layout& from, int d, const Layout& to, int e) {
  const Index before = product(from.extent, 0, d);
  const Index after = product(from.extent, d, from.dims);
  return (before != dyn && before == product(to.extent, 0, e)) ||
         (after != dyn && after == product(to.extent, e, to.dims));
}

// The axes that certainly cut both shapes alike: those of a split dimension that comes through unchanged.
constexpr Mask untouched_axes(const Layout& from, const Layout& to) {
  Mask axes = 0;
  for (int a = 0; a < from.axes; ++a) {
    const Placement& before = from.placement[a];
    const Placement& after = to.placement[a];
    if (!before.is_shard() || !after.is_shard() || from.extent[before.dim] != to.extent[after.dim]) continue;
    const Chain old_chain = chain_of(from, before.dim);
    const Chain new_chain = chain_of(to, after.dim);
    const bool same_chain =
        old_chain.length == new_chain.length && common_prefix(old_chain, new_chain) == old_chain.length;
    if (same_chain && start_together(from, before.dim, to, after.dim)) axes |= bit(a);
  }
  return axes;
}

// Compares the ranks' pieces before and after. Where a size is not known yet, it refuses only what it can prove.
constexpr InferResult reshape_to(const Layout& from, const Layout& to) {
  const Index count = product(from.extent, 0, from.dims);
  const Index new_count = product(to.extent, 0, to.dims);
  if (!may_equal(count, new_count))
    return Status{rule::reshape_size, {{Label::given, new_count}, {Label::expected, count}}};
  for (int a = 0; a < from.axes; ++a) {
    const Placement& before = from.placement[a];
    const Placement& after = to.placement[a];
    if (before.kind != after.kind || before.reduction != after.reduction) {
      return refuse_placements(rule::reshape_moves_data, from, to, a);
    }
  }
  const Mask axes = shard_axes(from) & ~untouched_axes(from, to);
  if (axes == 0 || !is_static(from) || !is_static(to)) return to;
  for (Index i = 0; i < group_size(from, axes); ++i) {
    const Coordinate at = group_member(from, axes, {}, i);
    if (!same_positions(flat_positions(from, at), flat_positions(to, at))) {
      return refuse_placements(rule::reshape_moves_data, from, to, first_of(axes));
    }
  }
  return to;
}

// The dimension of `to` that split dimension d of `from` leads, or -1. Extents of 1 make several start together;
// a 1 then pairs with a 1, and anything else with what is not.
constexpr int successor(const Layout& from, int d, const Layout& to, Mask taken) {
  int found = -1;
  for (int e = 0; e < to.dims; ++e) {
    if (has(taken, e) || !start_together(from, d, to, e)) continue;
    if ((from.extent[d] == 1) == (to.extent[e] == 1)) return e;
    if (found < 0) found = e;
  }
  return found;
}

// Infers the placements.
constexpr InferResult reshape(const Layout& from, const Extents& shape) {
  Layout to = with_shape(from, from.dtype, shape);
  const Index count = product(from.extent, 0, from.dims);
  const Index new_count = product(to.extent, 0, to.dims);
  Mask taken = 0;
  for (int d = 0; d < from.dims && may_equal(count, new_count); ++d) {
    const Mask axes = axes_splitting(from, bit(d));
    if (axes == 0) continue;
    const int e = successor(from, d, to, taken);
    if (e < 0) {
      const bool known = count != dyn && new_count != dyn;
      return refuse_placement(known ? rule::reshape_moves_data : rule::reshape_is_dynamic, from, first_of(axes));
    }
    taken |= bit(e);
    for (int a = 0; a < from.axes; ++a) {
      if (has(axes, a)) to.placement[a].dim = e;
    }
  }
  return reshape_to(from, to);
}

}  // namespace typeshard::detail::rules
