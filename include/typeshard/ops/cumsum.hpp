// Running sums along a dimension, which may be split: ranks then exchange the total of each line.
#pragma once

#include <type_traits>

#include "typeshard/ops/reduce.hpp"
#include "typeshard/ops/split_rows.hpp"

namespace typeshard {
namespace detail {

struct Cumsum {
  static constexpr const char* name = "cumsum";

  int dim;

  Mask independent_dims(const OpCall& call) const { return dims_before(call, dim); }

  // Long sums of floats add up in double, as PyTorch's do.
  template <Element T>
  struct Total {
    std::conditional_t<Floating<T>, double, T> sum;
    // Where the piece starts, since the order of the ranks need not be that of their pieces.
    Index offset;
  };

  // Each item is up to `width` neighbouring lines. Writes their totals to `own`; or else their running sums, which
  // start from the totals of the pieces before.
  template <Element T>
  struct Scan {
    static constexpr Index most_width = 16;

    Span span;
    Index width, offset;
    bool is_reversed;
    Total<T>* own;
    const Total<T>* all;
    Index parts;

    TYPESHARD_KERNEL void operator()(Index item, T* y, const T* x) const {
      using V = decltype(own->sum);
      const Index tiles = ceil_div(span.inner, width), outer = item / tiles, inner = item % tiles * width;
      const Index count = min(width, span.inner - inner), line = outer * span.inner + inner;
      V sums[most_width] = {};
      for (Index part = 0; part < parts; ++part) {
        const Total<T>* totals = all + part * span.outer * span.inner + line;
        if (is_reversed ? totals->offset <= offset : totals->offset >= offset) continue;
        for (Index i = 0; i < count; ++i) sums[i] = Add{}(sums[i], totals[i].sum);
      }
      for (Index step = 0; step < span.length; ++step) {
        const Index at = (outer * span.length + (is_reversed ? span.length - 1 - step : step)) * span.inner + inner;
        for (Index i = 0; i < count; ++i) {
          sums[i] = Add{}(sums[i], static_cast<V>(static_cast<Wide<T>>(x[at + i])));
          if (own == nullptr) y[at + i] = convert<T>(static_cast<Wide<T>>(sums[i]));
        }
      }
      for (Index i = 0; i < count && own != nullptr; ++i) own[line + i] = {sums[i], offset};
    }
  };

  constexpr InferResult rule(const Layout& x) const {
    return rules::has_dim(x, dim) ? rules::pointwise(x, Role::factor, false) : rules::refuse_dim(x, dim);
  }

  template <Device D, Element T>
  void forward(const Context<D>& ctx, Out<T> y, In<T> x, bool is_reversed = false) const {
    const int d = rules::dim_in(x->layout, dim);
    const Span span = reduced_span(*x, d);
    Scan<T> scan{span, ctx->queue().is_host() ? Scan<T>::most_width : 1, x.offset(d), is_reversed, nullptr, nullptr, 0};
    const Index items = span.outer * ceil_div(span.inner, scan.width);
    Array totals;
    if (const Mask axes = axes_splitting(x->layout, bit(d)); group_size(x->layout, axes) > 1) {
      totals = gather_statistics<Total<T>>(ctx, *x, axes, span.outer * span.inner, [&](Total<T>* own) {
        Scan<T> measure = scan;
        measure.own = own;
        ctx.for_each(measure, items, y, x);
      });
      scan.all = totals->as<const Total<T>>();
      scan.parts = totals->layout.extent[0];
    }
    ctx.for_each(scan, items, y, x);
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, Out<T> dx, In<T> dy) const {
    forward(ctx, dx, dy, true);
  }
};

}  // namespace detail

namespace op {

template <int Dim>
struct cumsum : Along<Cumsum, Dim> {};

}  // namespace op

/// Keeps x's type, which may be `Partial<Sum>`. Along a split dimension, one collective of two numbers a line.
template <int Dim, detail::AnyTensor X>
auto cumsum(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::cumsum<Dim>, X>>(where, op::cumsum<Dim>::make(), x);
}

TYPESHARD_MISUSE(cumsum, dimension_argument, x)

}  // namespace typeshard
