// The gradients of products, broadcasts and embeddings. Ranks that split the batch exchange their rows, and split the
// gradient instead.
#pragma once

#include "typeshard/reproducible/running_sums.hpp"

namespace typeshard::detail::reproducible {

// x with `axes` splitting whichever of `dims` they then leave the most even; or replicated on them, if there is none.
inline Layout split_instead(const Layout& x, Mask axes, Mask dims) {
  Layout layout = replicated_on(x, axes);
  for (int a = 0; a < x.axes; ++a) {
    if (!has(axes, a) || x.size[a] == 1) continue;
    const Box piece = largest_box(layout);
    int best = -1;
    Index least = 0;
    for (int d = 0; d < x.dims; ++d) {
      if (!has(dims, d) || piece.count == 0) continue;
      const Index load = piece.count / piece.extent[d] * ceil_div(piece.extent[d], x.size[a]);
      if (best >= 0 && load >= least) continue;
      best = d;
      least = load;
    }
    if (best >= 0) split_innermost(layout, a, best);
  }
  return layout;
}

// Collective: x in its wide type, whole along `rows`, and split along `others` instead.
inline Array with_all_rows(const Array& x, Mask rows, Mask others, const CallSite& site) {
  const Mask axes = axes_splitting(x->layout, rows);
  const Array moved = group_size(x->layout, axes) > 1
                          ? move_to(*x, {x->mesh, split_instead(x->layout, axes, others)}, site)
                          : alias(*x, x->mesh, replicated_on(x->layout, axes), x->box);
  return converted(moved, wide_type(x->layout.dtype), site);
}

// Gives `layout` the splits of x's dimensions from `first` on, as its own from `at` on.
inline void take_splits(Layout& layout, int at, const Layout& x, int first) {
  for (int a = 0; a < x.axes; ++a) {
    if (const Placement& p = x.placement[a]; p.is_shard() && p.dim >= first)
      layout.placement[a] = shard(p.dim - first + at, p.order);
  }
}

// With `nt`, b is [out..., in...], and otherwise [in, out], or [in].
inline void product_backward(RunningSums& sums, BackwardContext& grad, Transpose how, const Array& a, const Array& b) {
  const Array& dy = grad.dy[0];
  const CallSite& site = grad.site();
  const int rows = (grad.layout(0).dims + dy->layout.dims - grad.layout(1).dims) / 2;
  const Mask row_dims = dim_range(0, rows);
  if (grad.needs_gradient(0)) {
    Array dx = allocate(dy->mesh, grad.layout(0), site);
    gemm(dy->rank(),
         {how == Transpose::nt ? Transpose::nn : Transpose::nt, dy->layout.dtype, b->layout.dtype,
          product(dy->box.extent, 0, rows), product(dx->box.extent, rows, dx->box.dims),
          product(dy->box.extent, rows, dy->box.dims), dy->data, b->data, nullptr, dx->data},
         {dy.get(), rows, dy->box.dims}, site);
    grad.accumulate(0, std::move(dx));
  }
  if (!grad.needs_gradient(1)) return;
  // The ranks split the wider of the two, and gather the other.
  const auto width = [&](const Array& x) { return product(largest_box(x->layout).extent, rows, x->layout.dims); };
  const bool splits_dy = width(dy) >= width(a);
  Array left = with_all_rows(dy, row_dims, splits_dy ? ~row_dims : 0, site);
  Array right = with_all_rows(a, row_dims, splits_dy ? 0 : ~row_dims, site);
  if (how != Transpose::nt) left.swap(right);
  Layout layout = with_placements(as_type(grad.layout(1), left->layout.dtype), {});
  take_splits(layout, 0, left->layout, rows);
  const RunningSum::Kind kind{RunningSum::Kind::products, left->layout.dims - rows};
  take_splits(layout, kind.left_dims, right->layout, rows);
  sums.with_sum(grad.destination(1), kind, dy->mesh, layout, site, [&](RunningSum& sum) {
    with_wide_type(layout.dtype, [&]<class V>(V /*type*/) {
      sum.add_products(0, product(left->box.extent, rows, left->box.dims),
                       product(right->box.extent, rows, right->box.dims), product(left->box.extent, 0, rows),
                       left->as<const V>(), right->as<const V>());
    });
  });
}

inline void broadcast_backward(RunningSums& sums, BackwardContext& grad, int k, const Array& terms) {
  const Layout& operand = grad.layout(k);
  const int missing = terms->layout.dims - operand.dims;
  const Mask summed = dim_range(0, missing) | unit_dims(operand) << static_cast<unsigned>(missing);
  // A parameter is summed even over one row, as it is over those of another micro-batch.
  const bool has_same_shape = missing == 0 && whole_box(operand).count == whole_box(terms->layout).count &&
                              (summed & ~unit_dims(terms->layout)) == 0;
  if (summed == 0 || (has_same_shape && RunningSums::parameter_behind(grad.destination(k).node) == nullptr))
    return grad.accumulate(k, terms);
  Array x = with_all_rows(terms, summed, ~summed, grad.site());
  Layout layout = with_placements(as_type(operand, DType::f64), {});
  take_splits(layout, 0, x->layout, missing);
  Copy rows_first;
  Index rows = 1;
  for (const bool is_summed : {true, false}) {
    for (int d = 0; d < x->box.dims; ++d) {
      if (has(summed, d) != is_summed) continue;
      rows_first.nest(x->box.extent[d], {row_major_strides(x->box).at[d], 0});
      rows *= is_summed ? x->box.extent[d] : 1;
    }
  }
  if (rows_first = with_dense_side(rows_first, 1); x->box.count > 0 && !is_one_run(rows_first)) {
    const Array given = std::exchange(x, allocate_flat(x->mesh, x->layout.dtype, x->box.count, grad.site()));
    copy(*given, *x, rows_first);
  }
  sums.with_sum(grad.destination(k), {RunningSum::Kind::rows}, terms->mesh, layout, grad.site(), [&](RunningSum& sum) {
    with_wide_type(x->layout.dtype, [&]<class V>(V /*type*/) { sum.add_rows(rows, x->as<const V>()); });
  });
}

// The ranks that split the ids split the table's rows instead.
inline void embedding_backward(RunningSums& sums, BackwardContext& grad, const Array& given, Index padding) {
  const CallSite& site = grad.site();
  const Array ids = move_to(*given, {given->mesh, with_placements(given->layout, {})}, site);
  const Array dy = with_all_rows(grad.dy[0], dim_range(0, ids->box.dims), 0, site);
  const Layout layout = split_instead(as_type(grad.layout(0), dy->layout.dtype), shard_axes(given->layout), bit(0));
  sums.with_sum(grad.destination(0), {RunningSum::Kind::lookups}, dy->mesh, layout, site, [&](RunningSum& sum) {
    const TensorImpl& table = sum.total();
    const Index length = product(table.box.extent, 1, table.box.dims);
    with_wide_type(layout.dtype, [&]<class V>(V /*type*/) {
      for (Index i = 0; i < ids->box.count; ++i) {
        const Index id = ids->element_size() == 4 ? Index{ids->as<std::uint32_t>()[i]} : ids->as<Index>()[i];
        const Index row = id - table.box.offset[0];
        if (id == padding || row < 0 || row >= table.box.extent[0]) continue;
        V* out = table.as<V>() + row * length;
        add_arrays(table.rank().queue(), length, out, out, dy->as<const V>() + i * length);
      }
    });
  });
}

}  // namespace typeshard::detail::reproducible
