// Layer norm and RMS norm.
#pragma once

#include <concepts>

#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/ops/split_rows.hpp"

namespace typeshard {
namespace detail {

// `squares` is the sum of squared distances from `mean`, which RMS norm takes to be 0.
template <std::floating_point V>
struct Moments {
  V count, mean, squares;

  // Two passes, because E[x^2] - E[x]^2 cancels when the mean is large.
  template <bool Centred, class Row, Floating T>
  TYPESHARD_KERNEL static Moments of(const Row& row, const T* x) {
    const auto count = static_cast<V>(row.length);
    V mean = 0;
    if constexpr (Centred) mean = row.length > 0 ? row.reduce(Add{}, x) / count : 0;
    const auto square = [mean](const auto& value) TYPESHARD_KERNEL_LAMBDA { return (value - mean) * (value - mean); };
    return {count, mean, row.reduce(Add{}, vectorized(square), x)};
  }

  TYPESHARD_HOST_DEVICE void merge(const Moments& other) {
    if (!(other.count > 0)) return;
    const V gap = other.mean - mean;
    const V share = other.count / (count + other.count);
    squares += other.squares + gap * (gap * (count * share));
    mean += gap * share;
    count += other.count;
  }

  TYPESHARD_KERNEL V rstd(Index length, double eps) const {
    using Precise = math::Precise<V>;
    return static_cast<V>(1 / math::sqrt(squares / static_cast<Precise>(length) + static_cast<Precise>(eps)));
  }
};

template <bool Centred, Floating T, Floating W>
struct NormRow {
  using Statistic = Moments<Wide<T>>;

  Index whole_length;
  double eps;

  template <class Row>
  TYPESHARD_KERNEL Statistic measure(const Row& row, T* /*y*/, const T* x, const W* /*weight*/,
                                     const W* /*bias*/) const {
    return Statistic::template of<Centred>(row, x + row.start());
  }
  template <class Row>
  TYPESHARD_KERNEL void apply(const Row& row, const Statistic& all, T* y, const T* x, const W* weight,
                              [[maybe_unused]] const W* bias) const {
    const auto normalise = vectorized(
        [mean = all.mean, rstd = all.rstd(whole_length, eps)](const auto& value, const auto& w, const auto&... b)
            TYPESHARD_KERNEL_LAMBDA { return (((value - mean) * rstd * w) + ... + b); });
    if constexpr (Centred) row.map(normalise, y + row.start(), x + row.start(), weight, bias);
    if constexpr (!Centred) row.map(normalise, y + row.start(), x + row.start(), weight);
  }
};

// Writes dx, and the terms of the weight's gradient, which may replace x. Either may be null.
template <bool Centred, Floating T, Floating W>
struct NormGradientRow {
  using V = Wide<T>;

  // With v = dy * weight: the sums of v and of v * (x - mean).
  struct Statistic {
    Moments<V> moments;
    V sum, dot;

    TYPESHARD_HOST_DEVICE void merge(const Statistic& other) {
      const V before = moments.mean;
      moments.merge(other.moments);
      dot += sum * (before - moments.mean) + other.dot + other.sum * (other.moments.mean - moments.mean);
      sum += other.sum;
    }
  };

  Index whole_length;
  double eps;

  template <class Row>
  TYPESHARD_KERNEL Statistic measure(const Row& row, T* /*dx*/, V* /*terms*/, const T* dy, const T* x,
                                     const W* weight) const {
    Statistic own{Moments<V>::template of<Centred>(row, x + row.start()), 0, 0};
    const auto term = [mean = own.moments.mean](const auto& g, const auto& w, const auto& value)
                          TYPESHARD_KERNEL_LAMBDA { return g * w * (value - mean); };
    if constexpr (Centred) own.sum = row.reduce(Add{}, Times{}, dy + row.start(), input_of(weight));
    own.dot = row.reduce(Add{}, vectorized(term), dy + row.start(), input_of(weight), input_of(x + row.start()));
    return own;
  }
  template <class Row>
  TYPESHARD_KERNEL void apply(const Row& row, const Statistic& all, T* dx, V* terms, const T* dy, const T* x,
                              const W* weight) const {
    const Index at = row.start();
    const V mean = all.moments.mean;
    const V rstd = all.moments.rstd(whole_length, eps);
    const V shift = all.sum / static_cast<V>(whole_length);
    const V tilt = all.dot * rstd / static_cast<V>(whole_length);
    const auto of_x = [=](const auto& g, const auto& value, const auto& w)
                          TYPESHARD_KERNEL_LAMBDA { return (g * w - shift - (value - mean) * rstd * tilt) * rstd; };
    const auto of_weight = [=](const auto& g, const auto& value)
                               TYPESHARD_KERNEL_LAMBDA { return g * ((value - mean) * rstd); };
    if (dx != nullptr) row.map(vectorized(of_x), dx + at, dy + at, x + at, weight);
    row.sync();
    if (terms != nullptr) row.map(vectorized(of_weight), terms + at, dy + at, x + at);
  }
};

// Normalises over as many trailing dimensions as the weight has.
template <bool Centred>
struct NormOp {
  static constexpr OpTraits traits{.rematerialize = true};

  double eps;

  static constexpr Aligned rule(const Layout& x, const Layout& weight, const Layout* bias = nullptr) {
    if (!is_floating(x.dtype)) return rules::refuse_integer(x.dtype);
    if (weight.dims == 0) return rules::refuse_dims(weight, 1);
    if (weight.dims > x.dims) return rules::refuse_dims(x, weight.dims);
    if (!rules::mixes(x.dtype, weight.dtype)) return rules::refuse_elements(x.dtype, weight.dtype);
    Pattern pattern;
    pattern.dtype = x.dtype;
    pattern.add(x, Role::opaque, 0);
    pattern.add(weight, Role::opaque, x.dims - weight.dims);
    if (bias != nullptr) {
      if (bias->dims != weight.dims) return rules::refuse_dims(*bias, weight.dims);
      if (bias->dtype != weight.dtype) return rules::refuse_elements(weight.dtype, bias->dtype);
      pattern.add(*bias, Role::opaque, x.dims - weight.dims);
    }
    pattern.keep(0, x.dims);
    return pattern;
  }
  Digest digest(const OpCall& /*call*/) const { return digest_of_arguments(eps); }
  static Mask independent_dims(const OpCall& call) { return dims_before(call, -call.given(1)->layout.dims); }

  template <Device D, Floating T, Floating W>
  auto forward(const Context<D>& ctx, Out<T> y, In<T> x, In<W> weight, In<W> bias) const {
    require_scale(eps, "eps", ctx->mesh, ctx->site);
    const Rows rows(*x, x.dims() - weight.dims());
    for_each_split_row(ctx, NormRow<Centred, T, W>{rows.whole_length, eps}, *x, rows, y, x, weight, bias);
    return ctx.save_for_backward(needed_by(bit(0) | bit(1), x), needed_by(bit(0) | bit(1), weight));
  }

  template <Device D, Floating T, Floating W>
  void backward(const Context<D>& ctx, Out<T> dx, Out<W> d_weight, Out<W> /*d_bias*/, In<T> dy, In<T> x,
                In<W> weight) const {
    ctx->grad->accumulate_broadcast(2, array_of(dy), dy->layout);
    if (!x) return;
    Array terms;
    if (d_weight) {
      const bool reuses_x = !Half<T> && autograd::is_free(array_of(x));
      terms = reuses_x ? array_of(x) : allocate_flat(ctx->mesh, dtype_of<Wide<T>>, x.numel(), ctx->site);
    }
    const Rows rows(*x, x.dims() - weight.dims());
    for_each_split_row(ctx, NormGradientRow<Centred, T, W>{rows.whole_length, eps}, *x, rows, dx,
                       ctx->template ref<Wide<T>>(terms), dy, x, weight);
    ctx->grad->accumulate_broadcast(1, terms, dy->layout);
  }
};

}  // namespace detail

namespace op {

struct layer_norm : NormOp<true> {
  static constexpr const char* name = "layer_norm";
};
struct rms_norm : NormOp<false> {
  static constexpr const char* name = "rms_norm";
};

}  // namespace op

/// Normalises over as many trailing dimensions as `weight` has, then scales and shifts. Refuses Partial. If those
/// dimensions are split, one collective of three numbers a row.
template <detail::AnyTensor X, detail::AnyTensor W, detail::AnyTensor B>
auto layer_norm(const X& x, const W& weight, const B& bias, double eps, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::layer_norm{{eps}}, x, weight, bias);
}

/// Like `layer_norm`, by the root mean square and without a shift.
template <detail::AnyTensor X, detail::AnyTensor W>
auto rms_norm(const X& x, const W& weight, double eps, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::rms_norm{{eps}}, x, weight, detail::Absent<typename W::element_type>{});
}

}  // namespace typeshard
