// The one placement rule behind products, elementwise operations, reductions and users' own operations: dimensions
// carry labels, as in an einsum, and each label's splits must agree among the operands.
#pragma once

#include <cstdint>

#include "typeshard/layout/layout.hpp"
#include "typeshard/sharding/errors.hpp"
#include "typeshard/sharding/status.hpp"

namespace typeshard::detail {

inline constexpr int max_operands = 6;
// One for each bit of a Mask.
inline constexpr int max_labels = 32;

// How the result depends on an operand, which decides whether that may be Partial.
enum class Role : std::uint8_t {
  opaque,  // in no way that we may rely on
  factor,  // linearly, while the other operands stay fixed
  addend,  // linearly, together with the other addends
  part,    // its elements are only moved
};

struct Operand {
  const Layout* layout = nullptr;
  Role role = Role::opaque;
  // Dimensions that are a static 1 and stretch to their label's extent unless they are split.
  Mask broadcasts = 0;
  int label[max_dims] = {};
};

// Labels that the result lacks are reduced.
struct Pattern {
  int count = 0;
  Operand operand[max_operands];
  DType dtype = DType::f32;
  int dims = 0;
  int label[2 * max_dims] = {};
  Mask whole = 0;
  Reduction reduction = Reduction::sum;

  // Adds an operand whose labels count up from `first`.
  constexpr Operand& add(const Layout& layout, Role role, int first, Mask broadcasts = 0) {
    Operand& added = operand[count++];
    added = {&layout, role, broadcasts};
    for (int d = 0; d < layout.dims; ++d) added.label[d] = first + d;
    return added;
  }

  // Appends labels [begin, end) to the result.
  constexpr void keep(int begin, int end) {
    for (int l = begin; l < end; ++l) label[dims++] = l;
  }
};

// What the operands agree on.
struct Alignment {
  Index extent[max_labels] = {};
  Mask seen = 0;
  // For each axis that splits something: the label, as `dim`, and an operand that says so.
  Placement split[max_axes];
  int witness[max_axes] = {};
  Mask partial = 0;
  Reduction reduction = Reduction::sum;
};

[[gnu::noinline]] constexpr bool stretches(const Operand& operand, int dim) {
  return has(operand.broadcasts, dim) && axes_splitting(*operand.layout, bit(dim)) == 0;
}

constexpr Status align_extents(const Pattern& pattern, Alignment& agreed) {
  for (int k = 0; k < pattern.count; ++k) {
    const Operand& operand = pattern.operand[k];
    for (int d = 0; d < operand.layout->dims; ++d) {
      if (stretches(operand, d)) continue;
      const int label = operand.label[d];
      const Index extent = operand.layout->extent[d];
      if (!has(agreed.seen, label) || agreed.extent[label] == dyn) agreed.extent[label] = extent;
      agreed.seen |= bit(label);
      if (extent != dyn && extent != agreed.extent[label]) {
        return {rule::different_extents,
                {{Label::dimension, d}, {Label::extent, extent}, {Label::other_extent, agreed.extent[label]}}};
      }
    }
  }
  return {};
}

// Each axis splits one label at one place in its chain, and each place has one axis. An operand's chains are then
// prefixes of the agreed ones, so that it holds at least what it needs.
[[gnu::noinline]] constexpr Status align_splits(const Pattern& pattern, Alignment& agreed) {
  for (int k = 0; k < pattern.count; ++k) {
    const Layout& layout = *pattern.operand[k].layout;
    for (int a = 0; a < layout.axes; ++a) {
      const Placement& own = layout.placement[a];
      if (own.kind != Placement::Kind::shard) continue;
      const int label = pattern.operand[k].label[own.dim];
      if (has(pattern.whole, label)) return refuse_placement(rule::needs_whole_dimension, layout, a);
      for (int b = 0; b < layout.axes; ++b) {
        const Placement& other = agreed.split[b];
        if (other.kind != Placement::Kind::shard || (a == b) == (other.dim == label && other.order == own.order))
          continue;
        const Layout& witness = *pattern.operand[agreed.witness[b]].layout;
        return a == b && other.dim != label ? refuse_placements(rule::placements_conflict, witness, layout, a)
                                            : refuse_two_axes(rule::splits_conflict, witness, b, layout, a);
      }
      agreed.split[a] = shard(label, own.order);
      agreed.witness[a] = k;
    }
  }
  return {};
}

// Whether operand k may be Partial on an axis, whatever the other operands are.
constexpr Status admit_partial(const Pattern& pattern, const Alignment& agreed, int k, int axis) {
  const Layout& layout = *pattern.operand[k].layout;
  const Role role = pattern.operand[k].role;
  const Reduction kind = layout.placement[axis].reduction;
  if (role == Role::opaque || (role != Role::part && kind != pattern.reduction)) {
    return refuse_placement(kind == Reduction::sum ? rule::partial_not_linear : rule::partial_extremum, layout, axis);
  }
  if (agreed.split[axis].is_shard()) {
    return refuse_placements(rule::placements_conflict, layout, *pattern.operand[agreed.witness[axis]].layout, axis);
  }
  return {};
}

// `agreed.partial` arrives with the axes that split a reduced label.
[[gnu::noinline]] constexpr Status align_partials(const Pattern& pattern, Alignment& agreed) {
  const Layout* earlier = nullptr;
  bool after_factor = false;
  for (int k = 0; k < pattern.count; ++k) {
    const Layout& layout = *pattern.operand[k].layout;
    const Role role = pattern.operand[k].role;
    const Mask axes = partial_axes(layout);
    for (int a = 0; axes != 0 && a < layout.axes; ++a) {
      if (!has(axes, a)) continue;
      const bool is_bias = role == Role::addend && after_factor;
      const bool joins_sum = is_bias && has(agreed.partial, a) && layout.placement[a].reduction == Reduction::sum;
      if (joins_sum) continue;
      if (const Status status = admit_partial(pattern, agreed, k, a); !status.ok()) return status;
      if (is_bias) return refuse_placement(rule::partial_bias, layout, a);
      if (earlier != nullptr && (role == Role::factor || reduction_of(*earlier) != reduction_of(layout))) {
        return refuse_two_axes(role == Role::factor ? rule::partial_product : rule::mixed_partials, *earlier,
                               first_of(partial_axes(*earlier)), layout, a);
      }
    }
    if (axes != 0) {
      earlier = &layout;
      agreed.partial |= axes;
      agreed.reduction = reduction_of(layout);
    }
    after_factor = after_factor || role == Role::factor;
  }
  return {};
}

// Factors come before the addends that are added to their product.
[[gnu::noinline]] constexpr InferResult align(const Pattern& pattern, Alignment& agreed) {
  if (pattern.dims > max_dims) return Status{rule::too_large, {{Label::dimensions, pattern.dims}}};
  if (const Status status = align_extents(pattern, agreed); !status.ok()) return status;
  if (const Status status = align_splits(pattern, agreed); !status.ok()) return status;

  const Layout& first = *pattern.operand[0].layout;
  Layout result{pattern.dtype, pattern.dims, first.axes};
  result.splits = first.splits;
  for (int d = 0; d < pattern.dims; ++d) {
    result.extent[d] = has(agreed.seen, pattern.label[d]) ? agreed.extent[pattern.label[d]] : 1;
  }
  if (!is_within_limit(result.extent, result.dims)) return Status{rule::too_large, {{Label::dimensions, result.dims}}};

  agreed.reduction = pattern.reduction;
  for (int a = 0; a < first.axes; ++a) {
    result.size[a] = first.size[a];
    if (agreed.split[a].kind != Placement::Kind::shard) continue;
    int d = 0;
    while (d < pattern.dims && pattern.label[d] != agreed.split[a].dim) ++d;
    if (d < pattern.dims) {
      result.placement[a] = shard(d, agreed.split[a].order);
    } else {
      agreed.partial |= bit(a);
    }
  }
  if (const Status status = align_partials(pattern, agreed); !status.ok()) return status;
  for (int a = 0; agreed.partial != 0 && a < first.axes; ++a) {
    if (has(agreed.partial, a)) result.placement[a] = partial(agreed.reduction);
  }
  return result;
}

// The layout in which the kernel needs operand k: sliced like the others, and, if it is added to a Partial value,
// counted once. Getting there never takes communication.
[[gnu::noinline]] constexpr Layout fitted_layout(const Pattern& pattern, const Alignment& agreed, int k) {
  const Operand& operand = pattern.operand[k];
  Layout layout = *operand.layout;
  for (int a = 0; a < layout.axes; ++a) {
    if (has(agreed.partial, a) && operand.role >= Role::addend) layout.placement[a] = partial(agreed.reduction);
    for (int d = 0; agreed.split[a].is_shard() && d < layout.dims; ++d) {
      if (operand.label[d] == agreed.split[a].dim && !stretches(operand, d)) {
        layout.placement[a] = shard(d, agreed.split[a].order);
      }
    }
  }
  return layout;
}

// A placement rule's answer, with what the kernels need of it. The operands' layouts must outlive it.
struct Aligned {
  Pattern pattern;
  Alignment agreed;
  InferResult outcome{Layout{}};

  [[gnu::noinline]] constexpr Aligned(const Pattern& operation) : pattern(operation) {
    outcome = align(pattern, agreed);
  }
  TYPESHARD_COLD constexpr Aligned(const Status& refusal) : outcome(refusal) {}
  // For an operation that takes its operands as they are.
  [[gnu::noinline]] constexpr Aligned(const InferResult& result) : outcome(result) {}
};

}  // namespace typeshard::detail
