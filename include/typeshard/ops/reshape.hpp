// Gives the same elements another shape, unless one would have to move between ranks. Any Partial passes through.
#pragma once

#include <cstddef>

#include "typeshard/ops/op.hpp"

namespace typeshard {
namespace detail {
namespace rules {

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
  // The other dimensions are taken whole, since a piece that is empty along one of them would show nothing.
  const Layout before = replicated_on(from, ~axes);
  const Layout after = replicated_on(to, ~axes);
  for (Index i = 0; i < group_size(from, axes); ++i) {
    const Coordinate at = group_member(from, axes, {}, i);
    if (!same_positions(flat_positions(before, at), flat_positions(after, at))) {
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

}  // namespace rules

// The base of an operation whose result is its operand's memory in another shape.
struct ViewOp {
  static constexpr OpTraits traits{
      .is_untyped = true, .rematerialize = true, .keeps_order = true, .kind = GradFn::Kind::view};

  static void forward(const UntypedContext& ctx, Out<std::byte> y, In<std::byte> x) { share_memory(*y, *x, ctx->site); }
  static void backward(const UntypedContext& ctx, In<std::byte> dy) { ctx->grad->accumulate_piece(0, array_of(dy)); }
};

// With the placements that the compiler has found.
struct ReshapeOp : ViewOp {
  static constexpr const char* name = "reshape";

  Extents shape;
  Packed placements;
  // Whether the compiler has checked them.
  bool is_typed = false;

  Layout result(const Layout& x) const { return with_placements(with_shape(x, x.dtype, shape), placements); }
  // In reproducible mode, an operand whose type is Partial may be held replicated.
  InferResult rule(const Layout& x) const {
    const Layout y = result(x);
    return rules::reshape_to(x, is_typed ? replicated_on(y, partial_axes(y) & replica_axes(x)) : y);
  }
  Digest digest(const OpCall& call) const { return mix_layout(0, result(call.operand(0)->layout)); }
};

}  // namespace detail

namespace op {

/// Tensor, shape.
template <class... P>
struct reshape {
  template <AnyTensor X, AnyShape S>
  static constexpr InferResult infer() {
    using M = typename Traits<X>::mesh;
    const Layout& x = Traits<X>::declared;
    if (Traits<X>::is_refused) return Status{already_refused};
    if (S::is_local == AnyMesh<M>) return Status{S::is_local ? rule::local_for_global : rule::global_for_local};
    if constexpr (sizeof...(P) > 0 && AnyMesh<M>) {
      const InferResult stated = detail::declare<M, P...>(x.dtype, declared_extents<S>, false);
      return stated.ok() ? rules::reshape_to(x, stated.layout) : stated;
    } else {
      if (sizeof...(P) > 0) return Status{rule::placement_count, {{Label::given, sizeof...(P)}, {Label::expected, 0}}};
      return rules::reshape(x, declared_extents<S>);
    }
  }
};

// `Dim` is a dimension of the result.
template <int Dim>
struct unsqueeze : ViewOp {
  static constexpr const char* name = "unsqueeze";

  static constexpr InferResult rule(const Layout& x) {
    if (x.dims == max_dims) return Status{rule::too_large, {{Label::dimensions, x.dims + 1}}};
    Layout result = x;
    ++result.dims;
    if (!rules::has_dim(result, Dim)) return rules::refuse_dim(result, Dim);
    const int added = rules::dim_in(result, Dim);
    for (int d = added; d < x.dims; ++d) result.extent[d + 1] = x.extent[d];
    result.extent[added] = 1;
    for (Placement& p : result.placement) {
      if (p.is_shard() && p.dim >= added) ++p.dim;
    }
    return result;
  }
  static Digest digest(const OpCall& call) { return digest_of_arguments(dim_of(call, Dim) + (Dim < 0 ? 1 : 0)); }
};

template <int Dim>
struct squeeze : ViewOp {
  static constexpr const char* name = "squeeze";

  static constexpr InferResult rule(const Layout& x) {
    if (!rules::has_dim(x, Dim)) return rules::refuse_dim(x, Dim);
    const int dropped = rules::dim_in(x, Dim);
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
  static Digest digest(const OpCall& call) { return digest_of_arguments(dim_of(call, Dim)); }
};

}  // namespace op

/// The same elements, row-major, in another shape. Refused unless every rank's piece stays what it is. The
/// placements are inferred, or stated as `P...` where they would depend on run-time sizes.
template <class... P, detail::AnyTensor X, detail::AnyShape S>
auto reshape(const X& x, const S& shape, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::reshape<P...>, X, S>;
  return detail::call_op<Inferred>(where, detail::ReshapeOp{{}, extents_of(shape), detail::packed<Inferred>, true}, x);
}

/// With a static 1 as dimension `Dim` of the result, so that it broadcasts there. The other dimensions keep their
/// splits.
template <int Dim, detail::AnyTensor X>
auto unsqueeze(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::unsqueeze<Dim>{}, x);
}

/// Without dimension `Dim`, which is an unsplit 1.
template <int Dim, detail::AnyTensor X>
auto squeeze(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::squeeze<Dim>{}, x);
}

template <class... P, class... Rest>
auto reshape(const detail::base::Handle& /*x*/, detail::NotAShape /*shape*/, const Rest&... /*rest*/) {
  return detail::misused<detail::rule::needs_shape, detail::AnyRank, Rest...>();
}
TYPESHARD_MISUSE(unsqueeze, dimension_argument, x)
TYPESHARD_MISUSE(squeeze, dimension_argument, x)

}  // namespace typeshard
