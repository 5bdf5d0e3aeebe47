// Matrix products, in batches. Contracting a split dimension gives a Partial sum.
#pragma once

#include "typeshard/ops/op.hpp"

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

// An operand that broadcasts has a gradient for each batch. Those are summed in fp32 or wider.
[[gnu::noinline]] inline void matmul_backward(BackwardContext& grad, const Array& dy, const Array& a, const Array& b) {
  const CallSite& site = grad.site();
  const autograd::GradKernels& kernels = grad.sums().kernels(dy->layout.dtype);
  const Box boxes[] = {own_box(dy->mesh, grad.layout(0)), own_box(dy->mesh, grad.layout(1))};
  const Batches s(boxes[0], boxes[1], dy->box);
  const Index count = s.loops.size();
  for (int k = 0; k < 2; ++k) {
    if (!grad.needs_gradient(k)) continue;
    const Index each = s.k * (k == 0 ? s.m : s.n);
    const DType type = count * each != boxes[k].count
                           ? wide_type(dy->layout.dtype)
                           : kernels.gemm_type(dy->rank().queue(), grad.layout(0).dtype, grad.layout(1).dtype);
    const Array g = kernels.convert(dy, type, site);
    const Array other = kernels.convert(k == 0 ? b : a, type, site);
    const Array out = allocate_flat(dy->mesh, type, count * each, site);
    Cursor<2> at(s.loops, s.loops.dims);
    for (Index i = 0; i < count; ++i, at.next()) {
      if (k == 0)
        kernels.gemm({Transpose::nt, s.m, s.k, s.n, *g, *other, *out, false, i * s.m * s.n, at[1], i * each}, site);
      if (k == 1)
        kernels.gemm({Transpose::tn, s.k, s.n, s.m, *other, *g, *out, false, at[0], i * s.m * s.n, i * each}, site);
    }
    // The batches, with the matrices as one dimension.
    Box all = dy->box;
    Box own = boxes[k];
    all.dims = s.dims + 1;
    own.dims = s.batch_dims[k] + 1;
    all.extent[s.dims] = own.extent[s.batch_dims[k]] = each;
    grad.accumulate_piece(k, kernels.sum_to(out, all, own, type, site));
  }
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

  template <Device D, Element X, Element W>
  static auto forward(const Context<D>& ctx, Out<X> y, In<X> a, In<W> b) {
    if (y.numel() > 0) multiply(ctx, Batches(a->box, b->box, y->box), a.data(), b.data(), y.data());
    return ctx.save_for_backward(needed_by(bit(1), array_of(a)), needed_by(bit(0), array_of(b)));
  }
  template <Device D, Floating X>
  static void backward(const Context<D>& ctx, In<X> dy, const Array& a, const Array& b) {
    matmul_backward(*ctx->grad, array_of(dy), a, b);
  }

 private:
  // A device that has batched products takes the innermost loop in one call.
  template <Device D, Element X, Element W>
  static void multiply(const Context<D>& ctx, const Batches& s, const X* a, const W* b, X* c) {
    constexpr bool can_batch = requires(Queue& queue, Product<X, W> p) {
      Kernels<D>::template batched_gemm<Transpose::nn>(queue, p, 0, 0, 0);
    };
    const int outer = s.loops.dims - (can_batch && s.loops.dims > 0 && s.k > 0 ? 1 : 0);
    const Index count = outer < s.loops.dims ? s.loops.count[outer] : 1;
    Cursor<2> at(s.loops, outer);
    do {
      const Product<X, W> p{s.m, s.n, s.k, a + at[0], b + at[1], nullptr, c};
      if (outer == s.loops.dims) {
        gemm<D, Transpose::nn>(ctx->rank(), p, ctx->site);
      } else if constexpr (can_batch) {
        Kernels<D>::template batched_gemm<Transpose::nn>(ctx->queue(), p, count, s.loops.stride[outer][0],
                                                         s.loops.stride[outer][1]);
      }
      c += s.m * s.n * count;
    } while (at.next());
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
