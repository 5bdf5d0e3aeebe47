// Plans the move between two layouts of one tensor by intersecting the boxes that ranks hold and need.
#pragma once

#include <cstdint>

#include "typeshard/layout/box.hpp"
#include "typeshard/layout/layout.hpp"

namespace typeshard {

/// The kinds of communication. `exchange` is point-to-point; `none` is a step that stays on each rank.
enum class Collective : std::uint8_t { none, all_gather, all_to_all, exchange, reduce_scatter, all_reduce };

namespace detail {

constexpr const char* name_of(Collective kind) {
  constexpr const char* names[] = {"local copy", "all_gather",     "all_to_all",
                                   "exchange",   "reduce_scatter", "all_reduce"};
  return names[static_cast<int>(kind)];
}

constexpr bool reduces(Collective kind) { return kind >= Collective::reduce_scatter; }

// Within each group over `axes`, a rank fills the box that it needs from the boxes that the members hold: by
// copying the parts, or, where the step reduces, by combining all of them.
struct Step {
  Collective kind = Collective::none;
  Mask axes = 0;
  Layout from;
  Layout to;
};

struct Route {
  int count = 0;
  Step step[2];
};

// The axes that become Partial. Whatever a rank does not contribute along them is the reduction's identity.
constexpr Mask padded_axes(const Layout& from, const Layout& to) { return partial_axes(to) & ~partial_axes(from); }

// A replicated value that becomes Partial is counted once, by the first rank along those axes.
constexpr bool contributes(const Layout& from, const Layout& to, const Coordinate& at) {
  return index_in_group(to, padded_axes(from, to) & ~shard_axes(from), at) == 0;
}

TYPESHARD_COLD constexpr Box needed_box(const Step& step, const Coordinate& at) {
  Box box = box_of(step.to, at);
  if (!contributes(step.from, step.to, at)) box.count = 0;
  return box;
}

// A step that reduces nothing.
TYPESHARD_COLD constexpr Step move_step(const Layout& from, const Layout& to) {
  Mask moving = 0;
  bool resplits = false;
  for (int d = 0; d < from.dims; ++d) {
    const Chain before = chain_of(from, d);
    const Chain after = chain_of(to, d);
    const int kept = common_prefix(before, after);
    for (int i = kept; i < before.length; ++i) moving |= bit(before.axis[i]);
    resplits = resplits || (kept < before.length && kept < after.length);
  }
  const Mask axes = moving & ~partial_axes(to);
  if (axes == 0) return {Collective::none, 0, from, to};
  Collective kind = Collective::exchange;
  if (!resplits && padded_axes(from, to) == 0) {
    if ((axes & shard_axes(to)) == 0) kind = Collective::all_gather;
    if ((axes & shard_axes(to)) == axes) kind = Collective::all_to_all;
  }
  return {kind, axes, from, to};
}

// Reduces `axes` into `sliced`, where those that split nothing yet take the longest side of the piece.
TYPESHARD_COLD constexpr Step scatter_step(const Layout& from, Layout sliced, Mask axes) {
  if (from.dims == 0) return {Collective::all_reduce, axes, from, replicated_on(from, axes)};
  for (int a = 0; a < from.axes; ++a) {
    if (!has(axes, a) || sliced.placement[a].is_shard()) continue;
    const Box piece = largest_box(sliced);
    int longest = 0;
    for (int d = 1; d < from.dims; ++d) longest = piece.extent[d] > piece.extent[longest] ? d : longest;
    split_innermost(sliced, a, longest);
  }
  return {Collective::reduce_scatter, axes, from, sliced};
}

// Slices first, as far as `to` does, so that only what is kept gets summed.
TYPESHARD_COLD constexpr Step reduce_step(const Layout& from, const Layout& to, Mask axes) {
  Layout sliced = replicated_on(from, axes);
  for (int d = 0; d < to.dims; ++d) {
    const Chain chain = chain_of(to, d);
    for (int i = 0; i < chain.length; ++i) {
      if (sliced.placement[chain.axis[i]].is_replicate()) split_innermost(sliced, chain.axis[i], d);
    }
  }
  if (sliced == to && (axes & shard_axes(to)) == 0) return {Collective::all_reduce, axes, from, to};
  return scatter_step(from, sliced, axes);
}

// Along an axis of one rank, every placement is the same.
TYPESHARD_COLD constexpr Layout without_trivial_axes(const Layout& layout) {
  Mask trivial = 0;
  for (int a = 0; a < layout.axes; ++a) trivial |= layout.size[a] == 1 ? bit(a) : 0;
  return replicated_on(layout, trivial);
}

// Every size must be known.
TYPESHARD_COLD constexpr Route route_between(const Layout& source, const Layout& target) {
  Layout from = without_trivial_axes(source);
  const Layout to = without_trivial_axes(target);
  const Mask reduced = partial_axes(from) & (reduction_of(from) == reduction_of(to) ? ~partial_axes(to) : ~Mask{0});
  Route route;
  if (reduced != 0) {
    route.step[route.count++] = reduce_step(from, to, reduced);
    from = route.step[0].to;
  }
  if (from != to) route.step[route.count++] = move_step(from, to);
  return route;
}

// What a member receives to get `count` elements reduced. An all-reduce counts as its two halves: each member reduces
// a flat share of the box, then gathers the others'.
constexpr Index elements_reduced(Collective kind, Index count, Index members, Index self) {
  if (kind == Collective::reduce_scatter) return (members - 1) * count;
  return (members - 2) * piece_of({0, count}, members, self).extent + count;
}

TYPESHARD_COLD constexpr Index elements_received(const Step& step, const Coordinate& at) {
  const Box needed = needed_box(step, at);
  const Index members = group_size(step.from, step.axes);
  const Index self = index_in_group(step.from, step.axes, at);
  if (reduces(step.kind)) return elements_reduced(step.kind, needed.count, members, self);
  if ((padded_axes(step.from, step.to) & shard_axes(step.from)) == 0) {
    return needed.count - intersect(needed, box_of(step.from, at)).count;
  }
  Index total = 0;
  for (Index i = 0; i < members; ++i) {
    if (i != self) total += intersect(needed, box_of(step.from, group_member(step.from, step.axes, at, i))).count;
  }
  return total;
}

// Whether a rank's piece comes through a step untouched, so that the result can share its memory.
TYPESHARD_COLD constexpr bool keeps_piece(const Step& step, const Coordinate& at) {
  return step.kind == Collective::none && contributes(step.from, step.to, at) &&
         coincide(box_of(step.from, at), box_of(step.to, at));
}

}  // namespace detail
}  // namespace typeshard
