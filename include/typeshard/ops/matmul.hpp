// Matrix products, in batches. Contracting a split dimension gives a Partial sum.
#pragma once

#include "typeshard/ops/op.hpp"
#include "typeshard/ops/product.hpp"

namespace typeshard {
namespace detail {

// The products that make up c = matmul(a, b). Against a single matrix, the batches are just more rows.
struct Batches {
  Batches(const Box& a, const Box& b, const Box& c)
      : batch_dims{b.dims > 2 && a.dims > 2 ? a.dims - 2 : 0, b.dims > 2 ? b.dims - 2 : 0},
        dims(batch_dims[0] > batch_dims[1] ? batch_dims[0] : batch_dims[1]),
        m(product(a.extent, batch_dims[0], a.dims - 1)),
        n(b.dims > 1 ? b.extent[b.dims - 1] : 1),
        k(a.extent[a.dims - 1]) {
    const Box* const operands[] = {&a, &b};
    loops = broadcast_loops<2>(c, dims, operands, batch_dims);
  }

  int batch_dims[2] = {};
  int dims;
  Index m, n, k;
  Loops<2> loops;
};

// A device that has batched products takes the innermost loop in one call.
template <Device D, Element X, Element W>
void matmul_forward(Rank& rank, const Batches& s, Product<X, W> first, const SummedDims& k, const CallSite& site) {
  constexpr bool can_batch =
      requires(Queue& queue, Product<X, W> p) { Kernels<D>::template batched_gemm<Transpose::nn>(queue, p, 0, 0, 0); };
  const int outer = s.loops.dims - (can_batch && s.loops.dims > 0 && s.k > 0 && !first.accumulate ? 1 : 0);
  const Index count = outer < s.loops.dims ? s.loops.count[outer] : 1;
  Cursor<2> at(s.loops, outer);
  do {
    Product<X, W> p = first;
    p.a += at[0];
    p.b += at[1];
    if (outer == s.loops.dims) {
      gemm<D, Transpose::nn>(rank, p, site, k);
    } else if constexpr (can_batch) {
      Kernels<D>::template batched_gemm<Transpose::nn>(rank.queue(), p, count, s.loops.stride[outer][0],
                                                       s.loops.stride[outer][1]);
    }
    first.c += s.m * s.n * count;
  } while (at.next());
}

template <Device D, Element X, Element W>
void matmul_kernel(const LocalProduct& p) {
  const TensorImpl &a = *p.piece[0], &b = *p.piece[1], &c = *p.piece[2];
  if (c.box.count == 0) return;
  const Batches s(a.box, b.box, c.box);
  Product<X, W> first{s.m, s.n, s.k, a.as<const X>(), b.as<const W>(), nullptr, c.as<X>()};
  first.accumulate = p.adds;
  matmul_forward<D>(c.rank(), s, first, {&a, a.box.dims - 1, a.box.dims}, p.site);
}

// An operand that broadcasts has a gradient from each batch. Those are summed in fp32 or wider.
TYPESHARD_COLD inline void matmul_gradient(const LocalProduct& p) {
  const int k = p.output;
  const Batches s(p.piece[0]->box, p.piece[1]->box, p.piece[2]->box);
  const Index count = s.loops.size();
  const bool is_summed = count * s.k * (k == 0 ? s.m : s.n) != p.piece[k]->box.count;
  const GradientOperands in(p, is_summed ? wide_type(p.piece[2]->layout.dtype) : gradient_type(p));
  if (is_summed && !in.adds) fill_identity(*in.out, Reduction::sum);
  const bool adds = is_summed || in.adds;
  Cursor<2> at(s.loops, s.loops.dims);
  for (Index i = 0; i < count; ++i, at.next()) {
    const Index dy = i * s.m * s.n;
    if (k == 0)
      p.gradients->gemm({Transpose::nt, s.m, s.k, s.n, *in.dy, *in.other, *in.out, adds, dy, at[1], at[0]}, p.site);
    if (k == 1)
      p.gradients->gemm({Transpose::tn, s.k, s.n, s.m, *in.other, *in.dy, *in.out, adds, at[0], dy, at[1]}, p.site);
  }
  store_gradient(p, in.out);
}

}  // namespace detail

namespace op {

struct matmul {
  static constexpr const char* name = "matmul";

  static constexpr Aligned rule(rules::OperandLayout left, rules::OperandLayout right) {
    const Layout& a = left;
    const Layout& b = right;
    if (a.dims == 0) return rules::refuse_dims(a, 2);
    if (b.dims == 0) return rules::refuse_dims(b, 2);
    if (!rules::mixes(a.dtype, b.dtype)) return rules::refuse_elements(a.dtype, b.dtype);
    const int a_batch = static_cast<int>(detail::max(a.dims - 2, 0));
    const int b_batch = static_cast<int>(detail::max(b.dims - 2, 0));
    const int m = static_cast<int>(detail::max(a_batch, b_batch));
    const int k = m + 1;
    Pattern pattern;
    pattern.dtype = a.dtype;
    pattern.add(a, Role::factor, k + 1 - a.dims, left.units & dim_range(0, a_batch));
    Operand& second = pattern.add(b, Role::factor, m - b_batch, right.units & dim_range(0, b_batch));
    second.label[b_batch] = k;
    second.label[b_batch + 1] = k + 1;
    pattern.keep(0, a.dims > 1 ? k : m);
    if (b.dims > 1) pattern.keep(k + 1, k + 2);
    return pattern;
  }

  static constexpr ProductLabels labels(const Layout& a, const Layout& b, const Layout* /*bias*/) {
    return ProductLabels(rule({&a, unit_dims(a)}, {&b, unit_dims(b)}).pattern);
  }

  // Against one matrix, reproducible mode sums over any split. Batches stay split unless an operand broadcasts.
  static Mask independent_dims(const OpCall& call) {
    const Layout &a = call.given(0)->layout, &b = call.given(1)->layout;
    if (b.dims <= 2) return always;
    bool is_alike = a.dims == b.dims;
    for (int d = 0; d + 2 < b.dims; ++d) is_alike = is_alike && a.extent[d] == b.extent[d];
    return is_alike ? dim_range(0, b.dims - 2) : 0;
  }

  template <Device D, Element X, Element W>
  static auto forward(const Context<D>& ctx, Out<X> y, In<X> a, In<W> b) {
    matmul_kernel<D, X, W>({{array_of(a), array_of(b), array_of(y)}, nullptr, ctx->site});
    return ctx.save_for_backward(needed_by(bit(1), array_of(a)), needed_by(bit(0), array_of(b)));
  }
  template <Device D, Floating X>
  static void backward(const Context<D>& ctx, In<X> /*dy*/, const Array& a, const Array& b) {
    if (Reproducible* mode = ctx->rank().reproducible(); mode != nullptr && ctx->grad->layout(1).dims <= 2) {
      return mode->product_backward(*ctx->grad, Transpose::nn, a, b);
    }
    ctx->grad->accumulate_products(matmul_gradient, a, b);
  }
};

}  // namespace op

/// a [batch..., m, k] by b [batch..., k, n] gives [batch..., m, n], with the placements of `linear`. Batches
/// broadcast; an operand of one dimension is a vector of length k.
template <detail::AnyTensor A, detail::AnyTensor B>
auto matmul(const A& a, const B& b, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::matmul{}, a, b);
}

}  // namespace typeshard
