// What the kernels of `linear` and `matmul` share, as `LocalProduct`s.
#pragma once

#include "typeshard/autograd/grad_kernels.hpp"
#include "typeshard/runtime/local_product.hpp"
#include "typeshard/sharding/product_labels.hpp"

namespace typeshard::detail {

// `LocalProduct::add`, for a forward product.
template <Device D, Element T>
Array add_terms(Array a, const Array& b, const CallSite& /*site*/) {
  Kernels<D>::map(a->rank().queue(), Plus{}, DenseLoop{a->box.count}, a->as<T>(), Input<T>{a->as<T>()},
                  Input<T>{b->as<T>()});
  return a;
}

// The type in which a gradient's GEMM takes its operands.
inline DType gradient_type(const LocalProduct& p) {
  return p.gradients->gemm_type(p.piece[2]->rank().queue(), p.piece[0]->layout.dtype, p.piece[1]->layout.dtype);
}

// Those of a gradient's GEMM, in its type. `out` is the product's output, if that has the type.
struct GradientOperands {
  TYPESHARD_COLD GradientOperands(const LocalProduct& p, DType type)
      : dy(p.gradients->convert(p.piece[2], type, p.site)),
        other(p.gradients->convert(p.piece[1 - p.output], type, p.site)),
        out(p.piece[p.output]) {
    if (out->layout.dtype != type) {
      out = allocate_flat(out->mesh, type, out->box.count, p.site);
    } else if (out->storage) {
      adds = p.adds;
    } else {
      materialize(*out, p.site);
    }
  }

  Array dy, other, out;
  bool adds = false;
};

// Makes `gradient` the product's output, unless it is.
TYPESHARD_COLD inline void store_gradient(const LocalProduct& p, const Array& gradient) {
  const Array& output = p.piece[p.output];
  if (gradient.get() == output.get()) return;
  const Array values = p.gradients->convert(gradient, output->layout.dtype, p.site);
  if (output->storage) {
    copy(*values, *output, dense_copy(output->box.count));
  } else {
    share_memory(*output, *values, p.site);
  }
}

}  // namespace typeshard::detail
