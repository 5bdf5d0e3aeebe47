// Sums, means, maxima and minima. Reducing a split dimension leaves a Partial value.
#pragma once

#include "typeshard/ops/op.hpp"

namespace typeshard {
namespace detail {

namespace rules {

// Drops `dim`, or all dimensions.
constexpr InferResult reduction(const Layout& x, int dim, Role role, Reduction op, DType result) {
  if (dim != all_dims && !has_dim(x, dim)) return refuse_dim(x, dim);
  Pattern pattern;
  pattern.dtype = result;
  pattern.reduction = op;
  pattern.add(x, role, 0);
  for (int d = 0; d < x.dims && dim != all_dims; ++d) {
    if (d != dim_in(x, dim)) pattern.keep(d, d + 1);
  }
  return Aligned(pattern).outcome;
}

}  // namespace rules

// This rank's piece about `dim`, or about all its dimensions.
inline Span reduced_span(const TensorImpl& x, int dim) {
  const int d = rules::dim_in(x.layout, dim);
  return dim == all_dims ? Span{1, x.box.count, 1} : span_of(x.box, d, d + 1);
}

template <Reduction Op, int Dim, bool IsMean = false>
struct ReduceOp {
  static constexpr Kinds elements = IsMean ? kinds::standard : rules::reducible_by(Op);
  static constexpr OpTraits traits{.takes_any_split = true};

  // It drops dimensions [begin, end).
  static constexpr int begin(const Layout& x) { return Dim == all_dims ? 0 : rules::dim_in(x, Dim); }
  static constexpr int end(const Layout& x) { return Dim == all_dims ? x.dims : begin(x) + 1; }
  static constexpr Index divisor(const Layout& x) { return IsMean ? product(x.extent, begin(x), end(x)) : 1; }

  static constexpr InferResult rule(const Layout& x) {
    if (Dim != all_dims && !rules::has_dim(x, Dim)) return rules::refuse_dim(x, Dim);
    if (IsMean && !is_floating(x.dtype)) return rules::refuse_integer(x.dtype);
    for (int d = begin(x); d < end(x) && Op != Reduction::sum; ++d) {
      if (x.extent[d] == 0) return Status{rule::empty_reduction, {{Label::dimension, d}, {Label::extent, 0}}};
    }
    return rules::reduction(x, Dim, Role::factor, Op, x.dtype);
  }

  static Digest digest(const OpCall& call) {
    return digest_of_arguments(begin(call.operand(0)->layout), end(call.operand(0)->layout));
  }

  template <Device D, Element T>
  static auto forward(const Context<D>& ctx, Out<T> y, In<T> x) {
    const SummedDims dims{&*x, begin(x->layout), end(x->layout)};
    Reproducible* mode = Floating<RealPart<T>> ? ctx->rank().reproducible() : nullptr;
    if constexpr (Op == Reduction::sum) {
      if (mode != nullptr) return mode->sum(*array_of(y), dims, static_cast<double>(divisor(x->layout)), ctx->site);
      if constexpr (Half<T>) {
        const Mask axes = axes_splitting(x->layout, dim_range(dims.begin, dims.end)) | partial_axes(x->layout);
        if (group_size(x->layout, axes) > 1) return sum_in_float(ctx, y, x, axes);
      }
    }
    Kernels<D>::template reduce<Op>(ctx->queue(), reduced_span(*x, Dim), y.data(), x.data(),
                                    static_cast<Wide<T>>(divisor(x->layout)));
    if constexpr (Op != Reduction::sum) {
      // Which of 0 and -0 wins depends on their order.
      if (mode != nullptr) ctx.map(Plus{}, y, y, Input<T>{});
      return ctx.save_for_backward(x, y);
    }
  }

  // A rank's own sum may overflow 16 bits, or need more digits than they have, where the total does not. So the sums
  // are all-reduced in float, and the first rank's term is the total.
  template <Device D, Half T>
  static void sum_in_float(const Context<D>& ctx, Out<T> y, In<T> x, Mask axes) {
    const Array own = array_of(ctx.template empty_like<float>(y));
    const Array wide = cast_piece<D, float, T>(array_of(x), ctx->site);
    Kernels<D>::template reduce<Op>(ctx->queue(), reduced_span(*x, Dim), own->as<float>(), wide->as<const float>(),
                                    1.0F);
    const Array total = fit(all_reduced<D, float, Op>(own, axes, ctx->site), own->layout, ctx->site);
    Kernels<D>::map(ctx->queue(), Quotient{}, DenseLoop{y.numel()}, y.data(), Input<float>{total->as<float>()},
                    Input<float>{nullptr, static_cast<float>(divisor(x->layout))});
    ctx->has_communicated = true;
  }

  template <Device D, Floating T>
  static void backward(const Context<D>& ctx, Out<T> dx, In<T> dy) {
    const Span span = reduced_span(*dx, Dim);
    const auto factor = static_cast<Wide<T>>(1 / static_cast<double>(divisor(dx->layout)));
    Kernels<D>::map(ctx->queue(), Times{}, span_loops<2>(span, bit(1)), dx.data(), Input<T>{nullptr, factor},
                    input_of(dy));
  }

  // Of a maximum or a minimum. Along a split dimension, ranks exchange it and the number of ties.
  template <Device D, Floating T>
  static void backward(const Context<D>& ctx, Out<T> dx, In<T> dy, In<T> x, In<T> y) {
    const Array whole = all_reduced<D, T, Op>(array_of(x), partial_axes(x->layout), ctx->site);
    const Array best = all_reduced<D, T, Op>(array_of(y), partial_axes(y->layout), ctx->site);
    const int first = begin(x->layout);
    const int last = end(x->layout);
    extremum_backward<D, T>(*array_of(dx), *dy, *whole, *best, first, last,
                            axes_splitting(x->layout, dim_range(first, last)), ctx->site);
  }
};

}  // namespace detail

namespace op {

template <int Dim = all_dims>
struct sum : ReduceOp<Reduction::sum, Dim> {
  static constexpr const char* name = "sum";
};
template <int Dim = all_dims>
struct mean : ReduceOp<Reduction::sum, Dim, true> {
  static constexpr const char* name = "mean";
};
template <int Dim = all_dims>
struct max : ReduceOp<Reduction::max, Dim> {
  static constexpr const char* name = "max";
};
template <int Dim = all_dims>
struct min : ReduceOp<Reduction::min, Dim> {
  static constexpr const char* name = "min";
};

}  // namespace op

/// Drops dimension `Dim`, or all of them. Over a split dimension the result is `Partial<Sum>`. No communication,
/// except that a 16-bit sum whose result is Partial all-reduces its totals in float.
template <int Dim = detail::all_dims, detail::AnyTensor X>
auto sum(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::sum<Dim>{}, x);
}

/// Like `sum`, divided by the global count.
template <int Dim = detail::all_dims, detail::AnyTensor X>
auto mean(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::mean<Dim>{}, x);
}

/// Like `sum`, giving `Partial<Max>`. NaN wins.
template <int Dim = detail::all_dims, detail::AnyTensor X>
auto max(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::max<Dim>{}, x);
}

/// Like `sum`, giving `Partial<Min>`. NaN wins.
template <int Dim = detail::all_dims, detail::AnyTensor X>
auto min(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::min<Dim>{}, x);
}

// Without further arguments, the real functions are the better match.
TYPESHARD_MISUSE(sum, dimension_argument, x)
TYPESHARD_MISUSE(mean, dimension_argument, x)
TYPESHARD_MISUSE(max, extremum_of_two, x)
TYPESHARD_MISUSE(min, extremum_of_two, x)

}  // namespace typeshard
