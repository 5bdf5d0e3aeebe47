// Convolutions, as GEMMs of unfolded images. Where space is split, ranks exchange the edges that their outputs read.
#pragma once

#include "typeshard/ops/window.hpp"

namespace typeshard {

/// The last argument of `conv1d` and `conv2d`, with PyTorch's meanings.
struct Conv1dOptions {
  Index stride = 1, padding = 0, dilation = 1, groups = 1;
};
struct Conv2dOptions {
  Size2d stride = 1, padding = 0, dilation = 1;
  Index groups = 1;
};

namespace detail {

// Each item writes one row of outputs of columns [channel, tap, tap, outputs].
struct Unfold {
  Planes planes;
  Index first;

  template <Floating T>
  TYPESHARD_KERNEL void operator()(Index item, Wide<T>* columns, const T* x) const {
    const Index rows = planes.out[0].extent, width = planes.out[1].extent, taps = planes.slide[1].kernel;
    const Index tap = item / rows % taps, kernel_row = item / rows / taps;
    const Index row = planes.read_by(0, item % rows, kernel_row % planes.slide[0].kernel);
    const Index start = first + kernel_row / planes.slide[0].kernel * planes.inputs() + row * planes.in[1].extent;
    for (Index i = 0; i < width; ++i) {
      const Index at = row < 0 ? -1 : planes.read_by(1, i, tap);
      columns[item * width + i] = at < 0 ? 0 : static_cast<Wide<T>>(x[start + at]);
    }
  }
};

// Its gradient. Each item adds to one row of inputs.
struct FoldColumns {
  Planes planes;
  Index first;

  template <std::floating_point V>
  TYPESHARD_KERNEL void operator()(Index item, V* dx, const V* columns) const {
    const Index rows = planes.in[0].extent, width = planes.out[1].extent, taps = planes.slide[1].kernel;
    for (Index kernel_row = 0; kernel_row < planes.slide[0].kernel; ++kernel_row) {
      const Index row = planes.reader_of(0, item % rows, kernel_row);
      for (Index tap = 0; tap < taps && row >= 0; ++tap) {
        const Index line = (item / rows * planes.slide[0].kernel + kernel_row) * taps + tap;
        for (Index i = 0; i < width; ++i) {
          const Index at = planes.read_by(1, i, tap);
          if (at >= 0)
            dx[first + item * planes.in[1].extent + at] += columns[line * planes.outputs() + row * width + i];
        }
      }
    }
  }
};

inline constexpr Rule conv_groups{
    -2,
    "typeshard: the groups are 1 or more and divide the output channels, and the input has "
    "groups times the weight's channels"};
inline constexpr Rule conv_channels{-2,
                                    "typeshard: a rank lacks input channels that its output channels read; split both "
                                    "at the same groups, or gather the input's"};

template <int Dims>
struct Conv {
  static constexpr const char* name = Dims == 1 ? "conv1d" : "conv2d";
  static constexpr OpTraits traits{.optional = bit(2)};

  Window window{Dims};
  Index groups = 1;

  // The layouts, as if there were one group. An axis that splits the input's channels and the weight's outputs splits
  // the groups, and is the weight's alone here.
  struct Ungrouped {
    Layout x, w;

    constexpr Ungrouped(const Layout& input, const Layout& weight)
        : x(replicated_on(input, axes_splitting(input, bit(1)) & axes_splitting(weight, bit(0)))), w(weight) {
      w.extent[1] = x.extent[1];
    }

    constexpr Aligned align(const Layout* bias) const {
      Pattern pattern;
      pattern.dtype = x.dtype;
      pattern.add(x, Role::factor, 0);
      pattern.add(w, Role::factor, x.dims).label[1] = 1;
      pattern.whole = dim_range(x.dims + 2, 2 * x.dims);
      if (bias != nullptr) pattern.add(*bias, Role::addend, x.dims);
      pattern.keep(0, x.dims);
      pattern.label[1] = x.dims;
      return pattern;
    }
  };

  constexpr Window window_for(const Layout& w) const {
    Window sized = window;
    for (int s = 2 - Dims; s < 2; ++s) sized.slide[s].kernel = w.extent[Dims + s];
    return sized;
  }

  constexpr InferResult rule(const Layout& x, const Layout& w, const Layout* bias = nullptr) const {
    if (!is_floating(x.dtype)) return rules::refuse_integer(x.dtype);
    if (x.dims != Dims + 2 || w.dims != Dims + 2) return rules::refuse_dims(x.dims != Dims + 2 ? x : w, Dims + 2);
    if (!rules::mixes(x.dtype, w.dtype)) return rules::refuse_elements(x.dtype, w.dtype);
    if (bias != nullptr && bias->dims != 1) return rules::refuse_dims(*bias, 1);
    if (bias != nullptr && !rules::mixes(x.dtype, bias->dtype)) return rules::refuse_elements(x.dtype, bias->dtype);
    if (window.has_sizes && x.extent[1] != dyn && w.extent[0] != dyn && w.extent[1] != dyn &&
        (groups < 1 || w.extent[0] % groups != 0 || x.extent[1] % groups != 0 || x.extent[1] / groups != w.extent[1])) {
      return Status{conv_groups,
                    {{Label::given, groups}, {Label::extent, x.extent[1]}, {Label::other_extent, w.extent[1]}}};
    }
    return window_for(w).applied_to(Ungrouped(x, w).align(bias).outcome, false);
  }

  Digest digest(const OpCall& /*call*/) const { return mix_index(window.digest(), groups); }
  // The weight's gradient sums over the images.
  static Mask independent_dims(const OpCall& call) { return call.is_recorded() ? 0 : bit(0); }

  // What this rank multiplies: for each image, each group of which it has outputs.
  struct Work {
    Planes planes;
    Box x, w;
    Index outputs_per_group, inputs_per_group;

    Index depth() const { return product(w.extent, 1, w.dims); }

    // visit(first input element, first output element, first weight element, output channels)
    template <class Visit>
    void for_each_gemm(Visit visit) const {
      for (Index image = 0; image < x.extent[0] && planes.outputs() > 0; ++image) {
        for (Index o = 0, count = 0; o < w.extent[0]; o += count) {
          const Index group = (w.offset[0] + o) / outputs_per_group;
          count = min((group + 1) * outputs_per_group - w.offset[0], w.extent[0]) - o;
          const Index channel = group * inputs_per_group + w.offset[1] - x.offset[1];
          visit((image * x.extent[1] + channel) * planes.inputs(), (image * w.extent[0] + o) * planes.outputs(),
                o * depth(), count);
        }
      }
    }
  };

  Work work_of(const Box& x, const Layout& w, const Box& of_w, const Box& y) const {
    return {{window_for(w), x, y}, x, of_w, w.extent[0] / groups, w.extent[1]};
  }

  template <Device D, Floating T>
  static void unfold(const Context<D>& ctx, const Work& work, const Array& columns, const Array& x, Index first) {
    Kernels<D>::for_each(ctx->queue(), Unfold{work.planes, first}, work.depth() * work.planes.out[0].extent,
                         columns->as<Wide<T>>(), x->as<const T>());
  }

  // The arithmetic is all in the wide type, so that a 16-bit result is rounded once.
  template <Device D, Floating T, Floating W, Floating B>
  auto forward(const Context<D>& ctx, Out<T> y, In<T> x, In<W> /*w*/, In<B> /*bias*/) const {
    using V = Wide<T>;
    slice_operands(*ctx->call);
    const Array &w = ctx->call->operand(1), &bias = ctx->call->operand(2);
    const Array read = window_for(w->layout).edges(*ctx.operator->(), x->layout, y->layout).fetch(array_of(x));
    const Work work = work_of(read->box, w->layout, w->box, y->box);
    const Index positions = work.planes.outputs();
    const Array weights = cast_piece<D, V, W>(w, ctx->site);
    const Array columns = allocate_flat(ctx->mesh, dtype_of<V>, work.depth() * positions, ctx->site);
    const Array sums = Half<T> ? array_of(ctx.template empty_like<V>(y)) : array_of(y);
    work.for_each_gemm([&](Index input, Index output, Index weight, Index count) {
      unfold<D, T>(ctx, work, columns, read, input);
      const Product<V, V> p{
          count, positions, work.depth(), weights->as<V>() + weight, columns->as<V>(), nullptr, sums->as<V>() + output};
      gemm<D, Transpose::nn>(ctx->rank(), p, ctx->site);
    });
    if ((bias || Half<T>) && y.numel() > 0) {
      Loops<2> loops;
      const Index channels = y.extent(1), bias_stride = bias ? 1 : 0;
      loops.nest(y.extent(0), {channels * positions, 0});
      loops.nest(channels, {positions, bias_stride});
      loops.nest(positions, {1, 0});
      Kernels<D>::map(ctx->queue(), Plus{}, loops, y.data(), Input<V>{sums->as<V>()},
                      Input<B>{bias ? bias->as<B>() : nullptr});
    }
    return ctx.save_for_backward(needed_by(bit(1), array_of(x)), needed_by(bit(0), w));
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, In<T> dy, const Array& x, const Array& w) const {
    using V = Wide<T>;
    BackwardContext& grad = *ctx->grad;
    const autograd::GradKernels& kernels = grad.sums().kernels(dtype_of<V>);
    const Edges edges = window_for(grad.layout(1)).edges(*ctx.operator->(), grad.layout(0), dy->layout);
    const Array g = kernels.convert(array_of(dy), dtype_of<V>, ctx->site);
    const Box of_w = own_box(ctx->mesh, grad.layout(1));
    const Array read = grad.needs_gradient(1) ? edges.fetch(x) : Array();
    const Array dx = grad.needs_gradient(0) ? edges.gradient_room() : Array();
    if (read || dx) {
      const Work work = work_of((read ? read : dx)->box, grad.layout(1), of_w, dy->box);
      const Index positions = work.planes.outputs(), depth = work.depth();
      const Array columns = allocate_flat(ctx->mesh, dtype_of<V>, depth * positions, ctx->site);
      const Array dw = read ? wide_zeros(ctx->mesh, grad.layout(1), of_w, ctx->site) : Array();
      const Array weights = dx ? kernels.convert(w, dtype_of<V>, ctx->site) : Array();
      work.for_each_gemm([&](Index input, Index output, Index weight, Index count) {
        if (dw) unfold<D, T>(ctx, work, columns, read, input);
        if (dw)
          kernels.gemm({Transpose::nt, count, depth, positions, *g, *columns, *dw, true, output, 0, weight}, ctx->site);
        if (!dx) return;
        kernels.gemm({Transpose::tn, depth, positions, count, *weights, *g, *columns, false, weight, output},
                     ctx->site);
        Kernels<D>::for_each(ctx->queue(), FoldColumns{work.planes, input}, of_w.extent[1] * work.planes.in[0].extent,
                             dx->as<V>(), columns->as<const V>());
      });
      if (dx) grad.accumulate_piece(0, edges.send_back(dx, grad.sums()));
      if (dw) grad.accumulate_piece(1, dw);
    }
    if (!grad.needs_gradient(2)) return;
    const Box channels{Dims + 1, dy.extent(1), {}, {dy.extent(1), 1, 1}};
    grad.accumulate_piece(2, kernels.sum_to(g, dy->box, channels, dtype_of<V>, ctx->site));
  }

  // Slices the weight and the bias to fit, and checks that every rank has the input channels that it needs.
  [[gnu::noinline]] void slice_operands(OpCall& call) const {
    const Layout &x = call.given(0)->layout, &w = call.given(1)->layout;
    const Ungrouped ungrouped(x, w);
    const Aligned aligned = ungrouped.align(call.given(2) ? &call.given(2)->layout : nullptr);
    const Layout fitted = with_placements(w, pack_placements(fitted_layout(aligned.pattern, aligned.agreed, 1)));
    const Mask axes = axes_splitting(x, bit(1)) | shard_axes(fitted);
    for (Index i = 0; i < group_size(x, axes); ++i) {
      const Coordinate at = group_member(x, axes, {}, i);
      const Range held = range_of(x, 1, at), outputs = range_of(fitted, 0, at), inputs = range_of(fitted, 1, at);
      if (outputs.extent == 0 || inputs.extent == 0) continue;
      const auto channel = [&](Index output) { return output / (w.extent[0] / groups) * w.extent[1] + inputs.offset; };
      if (channel(outputs.offset) < held.offset ||
          channel(outputs.offset + outputs.extent - 1) + inputs.extent > held.offset + held.extent) {
        require({conv_channels, {{Label::given, groups}, {Label::extent, x.extent[1]}}}, call.mesh, call.site);
      }
    }
    call.slice(1, fitted);
    if (call.given(2)) call.slice(2, fitted_layout(aligned.pattern, aligned.agreed, 2));
  }
};

template <int Dims>
struct ConvRule {
  static constexpr InferResult rule(const Layout& x, const Layout& w, const Layout* bias = nullptr) {
    return Conv<Dims>{}.rule(x, w, bias);
  }
};

inline Conv<1> conv_of(const Conv1dOptions& o) {
  return {{1, true, {{}, {1, o.stride, o.padding, o.dilation}}}, o.groups};
}
inline Conv<2> conv_of(const Conv2dOptions& o) {
  return {{2,
           true,
           {{1, o.stride.height, o.padding.height, o.dilation.height},
            {1, o.stride.width, o.padding.width, o.dilation.width}}},
          o.groups};
}

}  // namespace detail

namespace op {

struct conv1d : ConvRule<1> {};
struct conv2d : ConvRule<2> {};

}  // namespace op

/// x [batch, channels, height, width] by w [outputs, channels / groups, kernel height, kernel width] gives
/// [batch, outputs, dyn, dyn]. A split batch, space or output dimension stays split, and split channels give
/// `Partial<Sum>`; but an axis that splits both x's channels and w's outputs splits the groups. Collective along the
/// axes that split space.
template <detail::AnyTensor X, detail::AnyTensor W>
auto conv2d(const X& x, const W& w, const Conv2dOptions& options = {}, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::conv2d, X, W>>(where, detail::conv_of(options), x, w,
                                                          detail::Absent<typename X::element_type>{});
}

/// The same, plus bias [outputs], which a Partial result counts once.
template <detail::AnyTensor X, detail::AnyTensor W, detail::AnyTensor B>
auto conv2d(const X& x, const W& w, const B& bias, const Conv2dOptions& options = {},
            detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::conv2d, X, W, B>>(where, detail::conv_of(options), x, w, bias);
}

/// The same two for x [batch, channels, length].
template <detail::AnyTensor X, detail::AnyTensor W>
auto conv1d(const X& x, const W& w, const Conv1dOptions& options = {}, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::conv1d, X, W>>(where, detail::conv_of(options), x, w,
                                                          detail::Absent<typename X::element_type>{});
}
template <detail::AnyTensor X, detail::AnyTensor W, detail::AnyTensor B>
auto conv1d(const X& x, const W& w, const B& bias, const Conv1dOptions& options = {},
            detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::conv1d, X, W, B>>(where, detail::conv_of(options), x, w, bias);
}

}  // namespace typeshard
