// Reads and adds at the positions that an index tensor gives. None communicates: indexing a split dimension leaves a
// Partial sum.
#pragma once

#include "typeshard/ops/indexed.hpp"

namespace typeshard {
namespace detail {

// With `BySlice`, the index has one dimension, and picks whole slices. Otherwise it has the table's dimensions.
template <bool BySlice>
struct IndexedOp {
  int dim;

  // The table's labels are its dimensions, and `dims` stands for the positions in the index.
  constexpr Status check(const Layout& table, const Layout& index) const {
    if (!rules::has_dim(table, dim)) return rules::refuse_dim(table, dim);
    if (is_floating(index.dtype)) return rules::refuse_floating(index.dtype);
    const int wanted = BySlice ? 1 : table.dims;
    return index.dims == wanted ? Status{} : rules::refuse_dims(index, wanted);
  }

  // Adds the index, and perhaps the values, to a pattern that has the table. As in PyTorch, an elementwise index may be
  // shorter than the others, here along the dimensions that nothing splits.
  constexpr Status add_labels(Pattern& pattern, const Layout& index, const Layout* values) const {
    const Layout& table = *pattern.operand[0].layout;
    const int d = rules::dim_in(table, dim);
    pattern.add(index, Role::opaque, 0).label[BySlice ? 0 : d] = max_dims;
    if (values != nullptr) pattern.add(*values, Role::addend, 0).label[d] = max_dims;
    for (int e = 0; e < table.dims && !BySlice; ++e) {
      Mask axes = 0;
      for (int k = e == d ? 1 : 0; k < pattern.count; ++k) axes |= axes_splitting(*pattern.operand[k].layout, bit(e));
      for (int k = e == d ? 1 : 0; k < pattern.count && axes == 0; ++k) {
        const Index room = pattern.operand[k].layout->extent[e];
        if (room != dyn && index.extent[e] > room) {
          return {rule::different_extents,
                  {{Label::dimension, e}, {Label::extent, index.extent[e]}, {Label::other_extent, room}}};
        }
        if (k > 0) pattern.operand[k].label[e] = k * (max_dims + 1) + e;
      }
    }
    return {};
  }

  IndexedLoops loops(const Queue& queue, const Box& table, const Box& values, const Box& index) const {
    const int d = dim < 0 ? dim + table.dims : dim;
    return BySlice ? IndexedLoops::of_slices(queue, table, values, d) : IndexedLoops(queue, table, values, index, d);
  }

  Index limit(const Layout& table) const { return table.extent[rules::dim_in(table, dim)]; }
};

template <bool BySlice>
struct Gather : IndexedOp<BySlice> {
  static constexpr const char* name = BySlice ? "index_select" : "gather";
  static constexpr Kinds elements = kinds::ordered;

  constexpr Aligned rule(const Layout& x, const Layout& index) const {
    if (const Status status = this->check(x, index); !status.ok()) return status;
    if (!is_one_of(index.dtype, kinds::integer)) return rules::has_operation(index.dtype, kinds::integer);
    const Mask split = axes_splitting(x, bit(rules::dim_in(x, this->dim)));
    if (split != 0 && !is_one_of(x.dtype, rules::reducible_by(Reduction::sum))) {
      return refuse_placement(rule::needs_whole_dimension, x, first_of(split));
    }
    Pattern pattern;
    pattern.dtype = x.dtype;
    pattern.add(x, Role::factor, 0);
    if (const Status status = this->add_labels(pattern, index, nullptr); !status.ok()) return status;
    pattern.keep(0, x.dims);
    for (int d = 0; d < x.dims; ++d) {
      if (!BySlice || d == rules::dim_in(x, this->dim)) pattern.label[d] = pattern.operand[1].label[BySlice ? 0 : d];
    }
    return pattern;
  }
  Digest digest(const OpCall& call) const { return digest_of_arguments(dim_of(call, this->dim)); }

  template <Device D, Element T, Integer Id>
  auto forward(const Context<D>& ctx, Out<T> y, In<T> x, In<Id> index) const {
    gather_runs(ctx, this->loops(ctx->queue(), x->box, y->box, index->box),
                checked_ids(ctx, index, this->limit(x->layout)), y, x);
    return ctx.save_for_backward(index);
  }

  template <Device D, Floating T, Integer Id>
  void backward(const Context<D>& ctx, In<T> dy, In<Id> index) const {
    const Layout& x = ctx->grad->layout(0);
    const Array sums = wide_zeros(ctx->mesh, x, own_box(ctx->mesh, x), ctx->site);
    scatter_runs(ctx, this->loops(ctx->queue(), sums->box, dy->box, index->box),
                 checked_ids(ctx, index, this->limit(x)), sums, dy);
    ctx->grad->accumulate_piece(0, sums);
  }
};

template <bool BySlice>
struct ScatterAdd : IndexedOp<BySlice> {
  static constexpr const char* name = BySlice ? "index_add" : "scatter_add";

  constexpr Aligned rule(const Layout& x, const Layout& index, const Layout& source) const {
    if (const Status status = this->check(x, index); !status.ok()) return status;
    if (source.dims != x.dims) return rules::refuse_dims(source, x.dims);
    if (source.dtype != x.dtype) return rules::refuse_elements(x.dtype, source.dtype);
    Pattern pattern;
    pattern.dtype = x.dtype;
    pattern.add(x, Role::addend, 0);
    if (const Status status = this->add_labels(pattern, index, &source); !status.ok()) return status;
    pattern.keep(0, x.dims);
    return pattern;
  }
  Digest digest(const OpCall& call) const { return digest_of_arguments(dim_of(call, this->dim)); }

  template <Device D, Element T, Integer Id>
  auto forward(const Context<D>& ctx, Out<T> y, In<T> x, In<Id> index, In<T> source) const {
    const Array sums = Half<T> ? array_of(ctx.template empty_like<Wide<T>>(y)) : array_of(y);
    cast_into<D, Wide<T>, T>(*sums, *x);
    scatter_runs(ctx, this->loops(ctx->queue(), x->box, source->box, index->box),
                 checked_ids(ctx, index, this->limit(x->layout)), sums, source);
    if constexpr (Half<T>) cast_into<D, T, Wide<T>>(*array_of(y), *sums);
    return ctx.save_for_backward(needed_by(bit(2), index));
  }

  template <Device D, Floating T, Integer Id>
  void backward(const Context<D>& ctx, Out<T> /*dx*/, Out<Id> /*none*/, Out<T> d_source, In<T> dy, In<Id> index) const {
    ctx->grad->accumulate_broadcast(0, array_of(dy), dy->layout);
    if (!d_source) return;
    if (!BySlice && index.numel() != d_source.numel()) ctx.zero(d_source);
    gather_runs(ctx, this->loops(ctx->queue(), dy->box, d_source->box, index->box),
                checked_ids(ctx, index, this->limit(dy->layout)), d_source, dy);
  }
};

}  // namespace detail

namespace op {

template <int Dim>
struct index_select : Along<Gather<true>, Dim> {};
template <int Dim>
struct gather : Along<Gather<false>, Dim> {};
template <int Dim>
struct index_add : Along<ScatterAdd<true>, Dim> {};
template <int Dim>
struct scatter_add : Along<ScatterAdd<false>, Dim> {};

}  // namespace op

// Indices are global, and one that is out of range throws.

/// The slices of x along `Dim` that a one-dimensional `index` lists. The result is split there as `index` is; if x is,
/// the result is `Partial<Sum>`.
template <int Dim, detail::AnyTensor X, detail::AnyTensor I>
auto index_select(const X& x, const I& index, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::index_select<Dim>, X, I>>(where, op::index_select<Dim>::make(), x, index);
}

/// For `Dim` 1, `y[i][j] = x[i][index[i][j]]`. The result has the shape of `index`, and the placements of
/// `index_select`.
template <int Dim, detail::AnyTensor X, detail::AnyTensor I>
auto gather(const X& x, const I& index, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::gather<Dim>, X, I>>(where, op::gather<Dim>::make(), x, index);
}

/// x, with slice j of `source` added to slice `index[j]`, in order. If `index` or `source` is split along `Dim`, the
/// result is `Partial<Sum>`.
template <int Dim, detail::AnyTensor X, detail::AnyTensor I, detail::AnyTensor S>
auto index_add(const X& x, const I& index, const S& source, detail::SourceLocation where = {}) {
  using Op = op::index_add<Dim>;
  return detail::call_op<detail::Infer<Op, X, I, S>>(where, Op::make(), x, index, source);
}

/// For `Dim` 1, x with each `source[i][j]` added to `x[i][index[i][j]]`, and the placements of `index_add`.
template <int Dim, detail::AnyTensor X, detail::AnyTensor I, detail::AnyTensor S>
auto scatter_add(const X& x, const I& index, const S& source, detail::SourceLocation where = {}) {
  using Op = op::scatter_add<Dim>;
  return detail::call_op<detail::Infer<Op, X, I, S>>(where, Op::make(), x, index, source);
}

TYPESHARD_MISUSE(index_select, dimension_argument, x)
TYPESHARD_MISUSE(index_add, dimension_argument, x)
TYPESHARD_MISUSE(scatter_add, dimension_argument, x)

}  // namespace typeshard
