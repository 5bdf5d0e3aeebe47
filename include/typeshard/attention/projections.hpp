// Several linear layers on one input, such as Q, K and V. They stay separate parameters, since each may be split in its
// own way, but their pieces are contiguous, so that one GEMM computes them all.
#pragma once

#include "typeshard/nn/linear.hpp"
#include "typeshard/runtime/data.hpp"

namespace typeshard::detail {

struct Qkv {
  Array at[3];
};

// Zeros. Their memory counts as exposed, so that a write to one stays in place.
TYPESHARD_COLD inline Qkv contiguous_zeros(const TensorSpec (&specs)[3], const CallSite& site) {
  const DeviceMesh& mesh = specs[0].mesh;
  Layout layouts[3];
  Layout flat{specs[0].dtype, 1};
  for (int i = 0; i < 3; ++i) {
    layouts[i] = checked_layout(specs[i], site);
    flat.extent[0] += own_box(mesh, layouts[i]).count;
  }
  const Array all = allocate(mesh, flat, whole_box(flat), site);
  fill_identity(*all, Reduction::sum);
  all->storage->access = Access::exposed;
  Qkv parts;
  Index first = 0;
  for (int i = 0; i < 3; first += parts.at[i++]->box.count) {
    parts.at[i] = alias(*all, mesh, layouts[i], own_box(mesh, layouts[i]), first);
  }
  return parts;
}

// All three as one flat array; an empty handle if they are not contiguous.
inline Array flat_view(const Array& a, const Array& b, const Array& c) {
  const auto follows = [](const Array& x, const Array& before) {
    return x && before && x->storage && x->storage.get() == before->storage.get() &&
           x->data == before->data + before->bytes();
  };
  if (!follows(b, a) || !follows(c, b)) return {};
  const Layout flat{a->layout.dtype, 1, 0, {a->box.count + b->box.count + c->box.count}};
  return alias(*a, a->mesh, flat, whole_box(flat));
}

// One of the layers, which takes its columns of the `fused` product, if there is one.
struct ProjectionOp : affine<> {
  const TensorImpl* fused;
  Index first_column;

  template <Device D, Floating X, Floating W>
  auto forward(const Context<D>& ctx, Out<X> y, In<X> x, In<W> w, In<W> bias) const {
    if (fused == nullptr) return affine<>::forward(ctx, y, x, w, bias);
    const LinearSizes n(x->box, w->box, 1);
    if (n.rows == 1) {
      y->storage = fused->storage;
      y->data = fused->data + first_column * fused->element_size();
    } else if (y.numel() > 0) {
      Copy loops = strided_rows(n.rows, n.out, fused->box.count / n.rows, n.out);
      loops.offset[0] = first_column;
      copy(*fused, *array_of(y), loops);
    }
    return save(ctx, array_of(x), array_of(w));
  }
};

// x is whole along its last dimension, and on the axes that split the weights. A bias may be an empty handle.
template <Device D, Floating X, Floating W>
[[gnu::noinline]] Qkv project_qkv(const Array& x, const Array* const (&weights)[3], const Array* const (&biases)[3],
                                  LayerOverlap& overlap, const CallSite& site) {
  const Array weight = flat_view(*weights[0], *weights[1], *weights[2]);
  const Array bias = flat_view(*biases[0], *biases[1], *biases[2]);
  const Index in = x->box.extent[2];
  Array fused;
  if (weight && in == (*weights[0])->box.extent[3] && (bias || (!*biases[0] && !*biases[1] && !*biases[2]))) {
    const Traced traced = operation_span(site);
    const Layout matrix{weight->layout.dtype, 2, 0, {weight->box.count / in, in}};
    Layout result = local_layout(dtype_of<X>, x->box);
    result.extent[2] = matrix.extent[0];
    Box box = whole_box(result);
    for (int d = 0; d < 2; ++d) box.offset[d] = x->box.offset[d];
    fused = allocate(x->mesh, result, box, site);
    overlap.multiply(
        {{x, alias(*weight, x->mesh, matrix, whole_box(matrix)), fused, bias}, linear_kernel<D, X, W, W>, site},
        affine<>::labels,
        group_size(x->layout, shard_axes((*weights[0])->layout) & ~shard_axes((*weights[1])->layout)) > 1);
  }
  Qkv results;
  ProjectionOp op{{{}, &overlap}, fused.get(), 0};
  for (int i = 0; i < 3; ++i) {
    results.at[i] = run_on_arrays<D, X, X, W, W>(op, site, x, *weights[i], *biases[i]);
    op.first_column += (*weights[i])->box.count / in;
  }
  return results;
}

}  // namespace typeshard::detail
