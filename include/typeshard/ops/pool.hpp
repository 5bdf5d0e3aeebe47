// Maximum and average pooling. Where space is split, ranks exchange the edges that their outputs read.
#pragma once

#include <type_traits>

#include "typeshard/ops/window.hpp"

namespace typeshard {

/// The last arguments of the poolings, with PyTorch's meanings. A stride of 0 stands for the kernel's size.
template <class Size>
struct MaxPoolOptions {
  Size kernel_size = 0, stride = 0, padding = 0, dilation = 1;
  bool ceil_mode = false;
};
template <class Size>
struct AvgPoolOptions {
  Size kernel_size = 0, stride = 0, padding = 0;
  bool ceil_mode = false;
  bool count_include_pad = true;
};

namespace detail {

template <bool IsMax>
struct PoolKernel {
  Planes planes;
  // The whole plane's height and width.
  Index size[2];
  bool counts_padding;

  template <std::floating_point V>
  TYPESHARD_KERNEL V divisor(Index row, Index column) const {
    Index count = 1;
    for (int s = 0; s < 2; ++s) {
      const Index start = planes.slide[s].input_of(planes.out[s].offset + (s == 0 ? row : column), 0);
      const Index margin = counts_padding ? planes.slide[s].padding : 0;
      count *= min(start + planes.slide[s].kernel, size[s] + margin) - max(start, -margin);
    }
    return static_cast<V>(count);
  }

  // For each output. `winners` gets the tap that gave a maximum.
  template <Floating T>
  TYPESHARD_KERNEL void operator()(Index i, T* y, [[maybe_unused]] Index* winners, const T* x) const {
    using V = Wide<T>;
    const Index row = i % planes.outputs() / planes.out[1].extent, column = i % planes.out[1].extent;
    V result = IsMax ? lowest<V> : 0;
    Index winner = -1;
    for (Index a = 0; a < planes.slide[0].kernel; ++a) {
      const Index r = planes.read_by(0, row, a);
      for (Index b = 0; b < planes.slide[1].kernel && r >= 0; ++b) {
        const Index c = planes.read_by(1, column, b);
        if (c < 0) continue;
        const auto value = static_cast<V>(x[i / planes.outputs() * planes.inputs() + r * planes.in[1].extent + c]);
        if (IsMax && winner >= 0 && value <= result) continue;
        if (IsMax && __builtin_isnan(result) && !__builtin_isnan(value)) continue;
        result = IsMax ? value : result + value;
        winner = a * planes.slide[1].kernel + b;
      }
    }
    if constexpr (IsMax) winners[i] = winner;
    y[i] = convert<T>(IsMax ? result : result / divisor<V>(row, column));
  }

  // The gradient, for each input.
  template <Floating T>
  TYPESHARD_KERNEL void operator()(Index i, Wide<T>* dx, const T* dy, [[maybe_unused]] const Index* winners) const {
    using V = Wide<T>;
    V sum = 0;
    for (Index a = 0; a < planes.slide[0].kernel; ++a) {
      const Index row = planes.reader_of(0, i % planes.inputs() / planes.in[1].extent, a);
      for (Index b = 0; b < planes.slide[1].kernel && row >= 0; ++b) {
        const Index column = planes.reader_of(1, i % planes.in[1].extent, b);
        const Index at = i / planes.inputs() * planes.outputs() + row * planes.out[1].extent + column;
        if (column < 0 || (IsMax && winners[at] != a * planes.slide[1].kernel + b)) continue;
        sum += IsMax ? static_cast<V>(dy[at]) : static_cast<V>(dy[at]) / divisor<V>(row, column);
      }
    }
    dx[i] = sum;
  }
};

template <bool IsMax>
struct Pooling {
  static constexpr const char* name = IsMax ? "max_pool" : "avg_pool";

  Window window;
  bool counts_padding = true;

  constexpr InferResult rule(const Layout& x) const {
    if (x.dims < window.dims) return rules::refuse_dims(x, window.dims + 2);
    return window.applied_to(rules::pointwise(x, IsMax ? Role::opaque : Role::factor, true), true);
  }
  Digest digest(const OpCall& /*call*/) const { return mix(window.digest(), counts_padding ? 1 : 0); }

  PoolKernel<IsMax> kernel(const TensorImpl& x, const Box& y) const {
    const Index* end = x.layout.extent + x.layout.dims;
    return {{window, x.box, y}, {window.dims == 2 ? end[-2] : 1, end[-1]}, counts_padding};
  }

  template <Device D, Floating T>
  auto forward(const Context<D>& ctx, Out<T> y, In<T> x) const {
    const Array read = window.edges(*ctx.operator->(), x->layout, y->layout).fetch(array_of(x));
    const Array winners = allocate_flat(ctx->mesh, DType::i64, IsMax ? y.numel() : 0, ctx->site);
    ctx.for_each(kernel(*read, y->box), y.numel(), y, ctx->template ref<Index>(winners),
                 ctx->template ref<const T>(read));
    return ctx.save_for_backward(winners);
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, In<T> dy, const Array& winners) const {
    const Edges edges = window.edges(*ctx.operator->(), ctx->grad->layout(0), dy->layout);
    const Array dx = edges.gradient_room();
    ctx.for_each(kernel(*dx, dy->box), dx->box.count, ctx->template ref<Wide<T>>(dx), dy,
                 ctx->template ref<const Index>(winners));
    ctx->grad->accumulate_piece(0, edges.send_back(dx, ctx->grad->sums()));
  }
};

template <bool IsMax, int Dims>
struct PoolingRule {
  static constexpr InferResult rule(const Layout& x) { return Pooling<IsMax>{{Dims}}.rule(x); }
};

template <class Size>
Window pooling_window(Size kernel, Size stride, Size padding, Size dilation, bool ceil_mode) {
  const auto slide = [](Index k, Index s, Index p, Index d) { return Slide{k, s == 0 ? k : s, p, d}; };
  if constexpr (std::is_same_v<Size, Index>) {
    return {1, true, {{}, slide(kernel, stride, padding, dilation)}, ceil_mode};
  } else {
    return {2,
            true,
            {slide(kernel.height, stride.height, padding.height, dilation.height),
             slide(kernel.width, stride.width, padding.width, dilation.width)},
            ceil_mode};
  }
}

template <class Size>
Pooling<true> pooling_of(const MaxPoolOptions<Size>& o) {
  return {pooling_window(o.kernel_size, o.stride, o.padding, o.dilation, o.ceil_mode)};
}
template <class Size>
Pooling<false> pooling_of(const AvgPoolOptions<Size>& o) {
  return {pooling_window<Size>(o.kernel_size, o.stride, o.padding, 1, o.ceil_mode), o.count_include_pad};
}

}  // namespace detail

namespace op {

struct max_pool1d : PoolingRule<true, 1> {};
struct max_pool2d : PoolingRule<true, 2> {};
struct avg_pool1d : PoolingRule<false, 1> {};
struct avg_pool2d : PoolingRule<false, 2> {};

}  // namespace op

// Each of these pools the last one or two dimensions, whose extents become `dyn`. It keeps x's placements, and is
// collective along the axes that split those dimensions.

/// NaN wins. Of equal elements, the first gets the gradient.
template <detail::AnyTensor X>
auto max_pool1d(const X& x, const MaxPoolOptions<Index>& options, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::max_pool1d, X>>(where, detail::pooling_of(options), x);
}
template <detail::AnyTensor X>
auto max_pool2d(const X& x, const MaxPoolOptions<Size2d>& options, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::max_pool2d, X>>(where, detail::pooling_of(options), x);
}

/// x may be `Partial<Sum>`.
template <detail::AnyTensor X>
auto avg_pool1d(const X& x, const AvgPoolOptions<Index>& options, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::avg_pool1d, X>>(where, detail::pooling_of(options), x);
}
template <detail::AnyTensor X>
auto avg_pool2d(const X& x, const AvgPoolOptions<Size2d>& options, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::avg_pool2d, X>>(where, detail::pooling_of(options), x);
}

}  // namespace typeshard
