// Softmax, and the statistic of a row that it shares with the loss.
#pragma once

#include <concepts>

#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/ops/split_rows.hpp"
#include "typeshard/ops/transpose.hpp"

namespace typeshard {
namespace detail {

// `sum` is that of exp(x - peak). No elements, or only -inf, give a peak of -inf and a sum of 0.
template <std::floating_point T>
struct Exponentials {
  T peak, sum;

  TYPESHARD_HOST_DEVICE void merge(const Exponentials& other) {
    if (other.sum == 0) return;
    const T higher = Fold<Reduction::max>{}(other.peak, peak);
    sum = static_cast<T>(sum * __builtin_exp(peak - higher) + other.sum * __builtin_exp(other.peak - higher));
    peak = higher;
  }
};

// ops/softmax.cuh has a form for the GPU's rows.
template <class Row, Floating T>
TYPESHARD_KERNEL Exponentials<Wide<T>> exponentials_of(const Row& row, const T* x) {
  const Wide<T> peak = row.reduce(Fold<Reduction::max>{}, x);
  const auto term = [peak](const auto& value) TYPESHARD_KERNEL_LAMBDA { return math::exp_for<T>(value - peak); };
  return {peak, peak == lowest<T> ? 0 : row.reduce(Add{}, vectorized(term), x)};
}

template <Floating T, bool IsLog>
struct SoftmaxRow {
  using Statistic = Exponentials<Wide<T>>;

  template <class Row>
  TYPESHARD_KERNEL Statistic measure(const Row& row, T* /*y*/, const T* x) const {
    return exponentials_of(row, x + row.start());
  }
  template <class Row>
  TYPESHARD_KERNEL void apply(const Row& row, const Statistic& all, T* y, const T* x) const {
    const auto scaled =
        [peak = all.peak, scale = IsLog ? math::log(all.sum) : 1 / all.sum](const auto& value)
            TYPESHARD_KERNEL_LAMBDA { return IsLog ? value - peak - scale : math::exp_for<T>(value - peak) * scale; };
    row.map(vectorized(scaled), y + row.start(), x + row.start());
  }
};

// A row's gradient needs the sum of its `Term`s.
template <bool IsLog>
struct SoftmaxGradient : Vectorized {
  struct Term : Vectorized {
    template <Numeric V>
    TYPESHARD_KERNEL V operator()(const V& dy, const V& y) const {
      return IsLog ? dy : dy * y;
    }
  };

  template <Numeric V>
  TYPESHARD_KERNEL V operator()(const V& dy, const V& y, const V& sum) const {
    return IsLog ? dy - math::exp(y) * sum : (dy - sum) * y;
  }
};

template <int Dim, bool IsLog>
struct SoftmaxOp {
  static constexpr const char* name = IsLog ? "log_softmax" : "softmax";
  using Gradient = SoftmaxGradient<IsLog>;

  static constexpr InferResult rule(const Layout& x) {
    return rules::has_dim(x, Dim) ? rules::pointwise(x, Role::opaque, true) : rules::refuse_dim(x, Dim);
  }
  static Digest digest(const OpCall& call) { return digest_of_arguments(dim_of(call, Dim)); }
  static Mask independent_dims(const OpCall& call) { return dims_before(call, Dim); }

  template <Device D, Floating T>
  static auto forward(const Context<D>& ctx, Out<T> y, In<T> x) {
    const int dim = rules::dim_in(x->layout, Dim);
    const Array in = swap_with_last(array_of(x), dim, ctx->site);
    const Array out = dim == x.dims() - 1 ? array_of(y) : allocate(ctx->mesh, in->layout, in->box, ctx->site);
    for_each_split_row(ctx, SoftmaxRow<T, IsLog>{}, *in, Rows(*in, x.dims() - 1), ctx->template ref<T>(out),
                       ctx->template ref<const T>(in));
    if (!y->storage) transpose_into(*y, *out, dim, x.dims() - 1, ctx->site);
    return ctx.save_for_backward(y);
  }

  template <Device D, Floating T>
  static void backward(const Context<D>& ctx, Out<T> dx, In<T> dy, In<T> y) {
    using V = Wide<T>;
    const int dim = rules::dim_in(y->layout, Dim);
    if (dim == y.dims() - 1)
      return ctx.map(Gradient{}, dx, dy, y, ctx.reduce_rows(Sum{}, typename Gradient::Term{}, dy, y));
    const TensorRef<V> terms = ctx.template empty_like<V>(dy);
    const Array own = reduction_terms(*dy, dim, dtype_of<V>, Reduction::sum, ctx->site);
    ctx.map(typename Gradient::Term{}, terms, dy, y);
    Kernels<D>::template reduce<Reduction::sum>(ctx->queue(), span_of(y->box, dim, dim + 1), own->as<V>(), terms.data(),
                                                V{1});
    const Array dot = all_reduced<D, V, Reduction::sum>(own, axes_splitting(y->layout, bit(dim)), ctx->site);
    ctx.map(Gradient{}, dx, dy, y, ctx->template ref<V>(dot));
  }
};

}  // namespace detail

namespace op {

template <int Dim>
struct softmax : SoftmaxOp<Dim, false> {};
template <int Dim>
struct log_softmax : SoftmaxOp<Dim, true> {};

}  // namespace op

/// Keeps x's type. Along a split dimension, one collective of two numbers a row.
template <int Dim, detail::AnyTensor X>
auto softmax(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::softmax<Dim>{}, x);
}

/// Its logarithm, likewise.
template <int Dim, detail::AnyTensor X>
auto log_softmax(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::log_softmax<Dim>{}, x);
}

TYPESHARD_MISUSE(softmax, dimension_argument, x)
TYPESHARD_MISUSE(log_softmax, dimension_argument, x)

}  // namespace typeshard
