// x times the transpose of a weight, plus a bias. Contracting a split dimension gives a Partial sum.
#pragma once

#include <concepts>

#include "typeshard/ops/op.hpp"
#include "typeshard/ops/product.hpp"

namespace typeshard {
namespace detail {
namespace rules {

// x [batch..., in...], w [out..., in...] and bias [out...] give [batch..., out...].
[[gnu::noinline]] constexpr Aligned linear(const Layout& x, const Layout& w, const Layout* bias, int in) {
  if (in < 1 || in > x.dims) return refuse_dims(x, in);
  if (in > w.dims) return refuse_dims(w, in);
  if (!mixes(x.dtype, w.dtype)) return refuse_elements(x.dtype, w.dtype);
  const int batch = x.dims - in;
  const int out = w.dims - in;
  Pattern pattern;
  pattern.dtype = x.dtype;
  pattern.add(x, Role::factor, 0);
  Operand& weight = pattern.add(w, Role::factor, x.dims);
  for (int i = 0; i < in; ++i) weight.label[out + i] = batch + i;
  if (bias != nullptr) {
    if (bias->dims != out) return refuse_dims(*bias, out);
    if (!mixes(x.dtype, bias->dtype)) return refuse_elements(x.dtype, bias->dtype);
    pattern.add(*bias, Role::addend, x.dims);
  }
  pattern.keep(0, batch);
  pattern.keep(x.dims, x.dims + out);
  return pattern;
}

}  // namespace rules

// Of this rank's pieces, as matrices: x [rows, in], the weight [out, in] and the result [rows, out].
struct LinearSizes {
  Index rows, out, in;

  LinearSizes(const Box& x, const Box& w, int inputs)
      : rows(product(x.extent, 0, x.dims - inputs)),
        out(product(w.extent, 0, w.dims - inputs)),
        in(product(w.extent, w.dims - inputs, w.dims)) {}
};

// `bias` may be an empty handle.
template <Device D, Element B, Element X, Element W>
[[gnu::noinline]] void linear_forward(Rank& rank, Product<X, W> problem, Array bias, const SummedDims& in,
                                      const CallSite& site) {
  if constexpr (Kernels<D>::takes_narrow_bias && Half<X> && std::same_as<B, X>) {
    if (bias) problem.narrow_bias = bias->as<const X>();
  } else if (bias) {
    bias = cast_piece<D, Wide<X>, B>(bias, site);
    problem.bias = bias->as<const Wide<X>>();
  }
  problem.rounds_a = rank.may_round();
  gemm<D, Transpose::nt>(rank, problem, site, in);
}

inline int input_dims(const LocalProduct& p) {
  return (p.piece[0]->box.dims + p.piece[1]->box.dims - p.piece[2]->box.dims) / 2;
}
inline LinearSizes linear_sizes(const LocalProduct& p) { return {p.piece[0]->box, p.piece[1]->box, input_dims(p)}; }
inline SummedDims last_dims(const TensorImpl& x, int count) { return {&x, x.box.dims - count, x.box.dims}; }

// The same as a `LocalProduct`'s kernel.
template <Device D, Element X, Element W, Element B>
void linear_kernel(const LocalProduct& p) {
  const LinearSizes n = linear_sizes(p);
  Product<X, W> problem{
      n.rows, n.out, n.in, p.piece[0]->as<const X>(), p.piece[1]->as<const W>(), nullptr, p.piece[2]->as<X>()};
  problem.accumulate = p.adds;
  linear_forward<D, B>(p.piece[2]->rank(), problem, p.adds ? Array() : p.piece[3],
                       last_dims(*p.piece[0], input_dims(p)), p.site);
}

// dx = dy w, and dw is the transpose of dy times x. The GEMM comes from the tape, so inference does not compile it.
TYPESHARD_COLD inline void linear_gradient(const LocalProduct& p) {
  const LinearSizes n = linear_sizes(p);
  const GradientOperands in(p, gradient_type(p));
  const bool is_dx = p.output == 0;
  p.gradients->gemm({is_dx ? Transpose::nn : Transpose::tn, is_dx ? n.rows : n.out, n.in, is_dx ? n.out : n.rows,
                     *in.dy, *in.other, *in.out, in.adds},
                    p.site);
  store_gradient(p, in.out);
}

}  // namespace detail

namespace op {

template <int Inputs = 1>
struct linear {
  static constexpr const char* name = "linear";
  static constexpr OpTraits traits{.takes_any_split = true};

  static constexpr Aligned rule(const Layout& x, const Layout& w, const Layout* bias = nullptr) {
    return rules::linear(x, w, bias, Inputs);
  }
  static constexpr ProductLabels labels(const Layout& x, const Layout& w, const Layout* bias) {
    return ProductLabels(rule(x, w, bias).pattern);
  }
  static Digest digest(const OpCall& /*call*/) { return Inputs - 1; }

  template <Device D, Element X, Element W, Element B>
  static auto forward(const Context<D>& ctx, Out<X> y, In<X> x, In<W> w, In<B> bias) {
    const LinearSizes n(x->box, w->box, Inputs);
    const Product<X, W> problem{n.rows, n.out, n.in, x.data(), w.data(), nullptr, y.data()};
    linear_forward<D, B>(ctx->rank(), problem, array_of(bias), last_dims(*x, Inputs), ctx->site);
    return save(ctx, array_of(x), array_of(w));
  }
  // Each operand is needed for the other's gradient.
  template <Device D>
  static auto save(const Context<D>& ctx, const Array& x, const Array& w) {
    return ctx.save_for_backward(needed_by(bit(1), x), needed_by(bit(0), w));
  }
  template <Device D, Floating X>
  static void backward(const Context<D>& ctx, In<X> dy, const Array& x, const Array& w) {
    if (Reproducible* mode = ctx->rank().reproducible()) {
      mode->product_backward(*ctx->grad, Transpose::nt, x, w);
    } else {
      ctx->grad->accumulate_products(linear_gradient, x, w);
    }
    ctx->grad->accumulate_broadcast(2, array_of(dy), dy->layout);
  }
};

}  // namespace op

/// x [batch..., in...] by w [out..., in...] gives [batch..., out...] in x's element type; `in...` is the last `In`
/// dimensions. A split batch or output dimension stays split, and a split input gives `Partial<Sum>`.
/// float, bf16 and f16 mix freely, and accumulate in fp32.
template <int In = 1, detail::AnyTensor X, detail::AnyTensor W>
auto linear(const X& x, const W& w, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::linear<In>{}, x, w, detail::Absent<detail::Wide<typename X::element_type>>{});
}

/// The same, plus bias [out...], which a Partial result counts once.
template <int In = 1, detail::AnyTensor X, detail::AnyTensor W, detail::AnyTensor B>
auto linear(const X& x, const W& w, const B& bias, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::linear<In>{}, x, w, bias);
}

}  // namespace typeshard
