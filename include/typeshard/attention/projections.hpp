// Several linear layers on one input, such as Q, K and V. They stay separate parameters, since each may be split in its
// own way, but their pieces lie end to end, so that one product computes them all.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/compute/products.hpp"
#include "typeshard/runtime/data.hpp"

namespace typeshard::detail::compute {

struct Qkv {
  Array at[3];
};

// Zeros. Their memory counts as exposed, so that a write to one stays in place.
TYPESHARD_COLD inline Qkv zeros_end_to_end(const TensorSpec (&plans)[3], const CallSite& site) {
  const DeviceMesh& mesh = plans[0].mesh;
  Layout layouts[3];
  Layout flat{plans[0].dtype, 1};
  for (int i = 0; i < 3; ++i) {
    layouts[i] = checked_layout(plans[i], site);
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

// All three as one flat array; an empty handle if they do not lie end to end.
inline Array as_one(const Array& a, const Array& b, const Array& c) {
  const auto follows = [](const Array& x, const Array& before) {
    return x && before && x->storage && x->storage.get() == before->storage.get() &&
           x->data == before->data + before->bytes();
  };
  if (!follows(b, a) || !follows(c, b)) return {};
  const Layout flat{a->layout.dtype, 1, 0, {a->box.count + b->box.count + c->box.count}};
  return alias(*a, a->mesh, flat, whole_box(flat));
}

// Hands each layer its columns of a product with one row for each of theirs.
[[gnu::noinline]] inline void deal_columns(const TensorImpl& wide, const LinearOperands (&layers)[3]) {
  const Index width = layers[0].n + layers[1].n + layers[2].n;
  Index first = 0;
  for (const LinearOperands& layer : layers) {
    if (layer.m == 1) {
      layer.y->storage = wide.storage;
      layer.y->data = wide.data + first * wide.element_size();
    } else if (layer.y->box.count > 0) {
      Copy loops{.offset = {first, 0}};
      loops.nest(layer.m, {width, layer.n});
      loops.nest(layer.n, {1, 1});
      copy(wide, *layer.y, loops);
    }
    first += layer.n;
  }
}

// x is whole along its last dimension, and on the axes that split the weights. A bias may be an empty handle.
template <Device D, Floating X, Floating W>
[[gnu::noinline]] Qkv project(const Array& x, const Array* const (&weights)[3], const Array* const (&biases)[3],
                              const CallSite& site) {
  const Traced traced = operation_span(site);
  OpScope scope = scope_of(x, site);
  const auto fitted = [&](int i) { return fit_linear(x, *weights[i], *biases[i] ? biases[i] : nullptr, 1, site); };
  LinearOperands f[] = {fitted(0), fitted(1), fitted(2)};
  LinearOperands all{f[0].x,
                     as_one(f[0].w, f[1].w, f[2].w),
                     as_one(f[0].bias, f[1].bias, f[2].bias),
                     {},
                     f[0].m,
                     f[0].n + f[1].n + f[2].n,
                     f[0].k};
  if (all.w && (all.bias || (!f[0].bias && !f[1].bias && !f[2].bias))) {
    const Layout flat{dtype_of<X>, 1, 0, {all.m * all.n}};
    all.y = allocate(x->mesh, flat, whole_box(flat), site);
    run_linear<D, X, W, W>(all, site);
    deal_columns(*all.y, f);
  } else {
    for (LinearOperands& layer : f) run_linear<D, X, W, W>(layer, site);
  }
  Qkv results;
  for (int i = 0; i < 3; ++i) {
    scope.add_argument(argument_bits(i));
    results.at[i] = finished(scope, std::move(f[i].y), site);
  }
  return results;
}

}  // namespace typeshard::detail::compute
