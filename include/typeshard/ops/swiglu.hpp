// SwiGLU, and the kernel structs that grouped MLPs share with it.
#pragma once

#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/ops/op.hpp"

namespace typeshard {
namespace detail {

struct GatedSilu : Vectorized {
  template <Numeric V, Numeric Scale>
  TYPESHARD_KERNEL V operator()(const V& gate, const V& up, const Scale& scale) const {
    return math::silu(gate) * up * scale;
  }

  // Replaces `gate` and `up` by their gradients, and returns a term of the scale's.
  template <Numeric V, Numeric Scale>
  TYPESHARD_KERNEL static V backward(const V& dy, V& gate, V& up, Scale scale) {
    const V open = math::sigmoid(gate);
    const V passed = dy * open;
    const V term = passed * gate * up;
    const V d_up = passed * scale * gate;
    gate = passed * scale * up * (1 + gate * (1 - open));
    up = d_up;
    return term;
  }
};

// out(r, j) = silu(gate) * up * scale[r]. In a row, each run of `block` gates starts 2 * `block` after the one before.
template <Floating T>
struct Glu {
  Index rows, features, block;
  const T* gate;
  const T* up;
  Index stride;
  // May be null.
  const Wide<T>* scale;
  T* out;
  // Only the CPU's kernel takes another than `features`.
  Index out_stride;

  template <Device D>
  void run(Queue& queue) const {
    Loops<3> loops;
    loops.nest(rows, {stride, stride, scale != nullptr ? 1 : 0});
    loops.nest(features / block, {2 * block, 2 * block, 0});
    loops.nest(block, {1, 1, 0});
    Kernels<D>::map(queue, GatedSilu{}, loops, out, Input<T>{gate}, Input<T>{up}, Input<Wide<T>>{scale, 1});
  }
};

// `pairs` and its gradient are [rows, features / block, 2, block], and may be the same memory. `scale` and its
// gradient may be null.
template <Floating T>
struct GluGradient {
  Index rows, features, block;
  const T* pairs;
  const Wide<T>* scale;
  const T* g;
  T* d_pairs;
  Wide<T>* d_scale;

  Index bytes() const { return 5 * rows * features * Index{sizeof(T)}; }
};

}  // namespace detail

namespace op {

struct swiglu {
  static constexpr const char* name = "swiglu";
  static constexpr OpTraits traits{.takes_any_split = true, .rematerialize = true};

  // [..., 2, features] gives [..., features].
  static constexpr InferResult rule(const Layout& x) {
    if (!is_floating(x.dtype)) return rules::refuse_integer(x.dtype);
    if (x.dims < 2) return rules::refuse_dims(x, 2);
    const int pair = x.dims - 2;
    if (!may_equal(x.extent[pair], 2)) {
      return Status{rule::different_extents,
                    {{Label::dimension, pair}, {Label::extent, x.extent[pair]}, {Label::expected, 2}}};
    }
    Pattern pattern;
    pattern.dtype = x.dtype;
    pattern.add(x, Role::opaque, 0);
    pattern.whole = bit(pair);
    pattern.keep(0, pair);
    pattern.keep(pair + 1, x.dims);
    return Aligned(pattern).outcome;
  }

  template <Device D, Floating T>
  static auto forward(const Context<D>& ctx, Out<T> y, In<T> x) {
    if (const Index n = y.extent(-1); y.numel() > 0) {
      run_kernel<D>(ctx->queue(), Glu<T>{y.numel() / n, n, n, x.data(), x.data() + n, 2 * n, nullptr, y.data(), n});
    }
    return ctx.save_for_backward(x);
  }

  template <Device D, Floating T>
  static void backward(const Context<D>& ctx, Out<T> dx, In<T> dy, In<T> x) {
    overwrite_if_free(dx, x);
    const Index n = dy.extent(-1);
    run_kernel<D>(ctx->queue(), GluGradient<T>{dy.numel() / detail::max(n, 1), n, n, x.data(), nullptr, dy.data(),
                                               dx.data(), nullptr});
  }
};

}  // namespace op

/// `silu(x[..., 0, :]) * x[..., 1, :]` of an x of shape [..., 2, features], whose pairs must not be split.
template <detail::AnyTensor X>
auto swiglu(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::swiglu{}, x);
}

}  // namespace typeshard
