// Quantising, decoding, and `linear` in MXFP8. None communicates.
#pragma once

#include <concepts>

#include "typeshard/ops/reshape.hpp"
#include "typeshard/quant/mxfp8/gemm.hpp"
#include "typeshard/quant/mxfp8/tensor.hpp"

namespace typeshard {

/// The precision of a product or a layer whose operands are rounded to MXFP8, forward and backward. Parameters and
/// results keep their own element types.
template <BlockScaling Rule = BlockScaling::round_up>
struct Mxfp8 {};

namespace detail {

template <AnyMxfp8 Q>
struct KernelElement<Q> {
  using type = mx::Block;
};
template <class Inferred>
struct ResultTensor<mx::Block, Inferred, 0, true> {
  using type = BuildQuantized<typename Inferred::mesh, Inferred>;
};
template <class Inferred>
struct ResultTensor<mx::Block, Inferred, 0, false> {
  using type = RefusedQuantized<typename Inferred::mesh>;
};

// x [..., K] as [..., K / 32, 32].
struct InBlocksOp : ViewOp {
  static constexpr const char* name = "linear";
  static constexpr InferResult rule(const Layout& x) {
    const InferResult blocked = rules::in_blocks(x);
    const Status status = blocked.ok() ? rules::same_blocks(x, blocked.layout) : blocked.status;
    return status.ok() ? blocked : status;
  }
};

// The result has elements Y. Either operand may be stored as blocks.
template <int Inputs, BlockScaling Rule, bool IsStored, Element Y>
struct BlockLinearOp {
  using Gemm = mx::Gemm<Rule>;
  using result_type = Y;
  static constexpr const char* name = "linear";
  static constexpr OpTraits traits{.partial_gradient = Gemm::partial_gradient};

  static constexpr InferResult rule(const Layout& x, const Layout& w) {
    InferResult y = rules::block_linear(x, w, Inputs, IsStored);
    y.layout.dtype = dtype_of<Y>;
    return y;
  }
  static Digest digest(const OpCall& /*call*/) { return digest_of_arguments(Inputs, static_cast<int>(Rule)); }

  template <Device D, class X, class W>
  static auto forward(const Context<D>& ctx, Out<Y> y, In<X> given_x, In<W> given_w) {
    const Aligned aligned = rules::linear(given_x->layout, given_w->layout, nullptr, Inputs);
    for (const int k : {0, 1}) ctx->call->slice(k, fitted_layout(aligned.pattern, aligned.agreed, k));
    const Array &x = ctx->call->operand(0), &w = ctx->call->operand(1);
    const LinearSizes n(x->box, w->box, Inputs);
    if constexpr (IsStored) {
      const Array rows = mx::in_rows<D>(w, Inputs, ctx->site);
      if constexpr (std::same_as<X, mx::Block>) {
        const Array values = quant::dequantized<D, float>(*x, ctx->site);
        quant::multiply<D>(ctx->rank(), quant::piece_of(*rows), {0, n.out}, n.rows, values->as<const float>(), nullptr,
                           y.data(), ctx->site);
      } else {
        Gemm::template multiply<D>(ctx->rank(), quant::piece_of(*rows), {0, n.out}, n.rows, x->as<const X>(), y.data(),
                                   ctx->site);
      }
    } else {
      Gemm::template run<D, Transpose::nt>(
          ctx->rank(), Product<X, W>{n.rows, n.out, n.in, x->as<const X>(), w->as<const W>(), nullptr, y.data()},
          ctx->site);
    }
    return ctx.save_for_backward(needed_by(bit(1), x), needed_by(bit(0), ctx->template ref<const W>(w)));
  }

  template <Device D, class W>
  static void backward(const Context<D>& ctx, In<Y> dy, const Array& x, In<W> w) {
    BackwardContext& grad = *ctx->grad;
    const LinearSizes n(own_box(ctx->mesh, grad.layout(0)), w ? w->box : own_box(ctx->mesh, grad.layout(1)), Inputs);
    if (grad.needs_gradient(0)) {
      const Array dx = allocate_flat(ctx->mesh, dtype_of<Y>, n.rows * n.in, ctx->site);
      if constexpr (IsStored) {
        Gemm::template multiply_transposed<D>(ctx->rank(),
                                              quant::piece_of(*mx::in_rows<D>(array_of(w), Inputs, ctx->site)),
                                              {0, n.out}, n.rows, dy.data(), dx->as<Y>(), ctx->site);
      } else {
        Gemm::template run<D, Transpose::nn>(
            ctx->rank(), Product<Y, W>{n.rows, n.in, n.out, dy.data(), w.data(), nullptr, dx->as<Y>()}, ctx->site);
      }
      grad.accumulate_piece(0, dx);
    }
    if (!grad.needs_gradient(1)) return;
    const Array dw = allocate_flat(ctx->mesh, dtype_of<Y>, n.out * n.in, ctx->site);
    Gemm::template run<D, Transpose::tn>(
        ctx->rank(), Product<Y, Y>{n.out, n.in, n.rows, dy.data(), x->as<const Y>(), nullptr, dw->as<Y>()}, ctx->site);
    grad.accumulate_piece(1, dw);
  }
};

}  // namespace detail

namespace op {

/// Tensor. Declaring an `Mxfp8Tensor` of its shape and placements too.
struct quantize {
  static constexpr const char* name = "quantize";
  static constexpr OpTraits traits{.takes_any_split = true};
  using result_type = mx::Block;

  BlockScaling scaling;

  static constexpr InferResult rule(const Layout& x) { return rules::quantize(x); }

  // Each rank quantises its own piece.
  template <Device D, mx::Quantizable T>
  void forward(const Context<D>& ctx, Out<mx::Block> y, In<T> x) const {
    // Dropping the gradient in silence would leave a parameter untrained.
    ctx.require(!ctx->call->is_recorded(),
                "a quantised tensor carries no gradient; train with linear(x, w, Mxfp8<>{}) or a layer of that "
                "precision, or quantise under NoGrad");
    const mx::QuantizedMatrix<D> rounded(
        ctx->rank(), mx::Quantization<T>{1, x.numel(), x.data(), false, scaling, nullptr}, ctx->site);
    const auto fill = [&](const quant::Piece& piece) {
      return mx::filled<D>(ctx->rank(), piece, rounded.blocks(), {}, ctx->site);
    };
    ctx->call->result() = mx::make_blocks(ctx->mesh, y->layout, mx::usual_inputs(y->layout), fill, ctx->site);
  }
};

/// Quantised tensor.
template <class To>
struct dequantize {
  static constexpr const char* name = "dequantize";
  static constexpr OpTraits traits{.takes_any_split = true};
  using result_type = To;

  static constexpr InferResult rule(const Layout& x) { return rules::dequantize(x, dtype_of<To>); }

  template <Device D>
  static void forward(const Context<D>& ctx, Out<To> y, In<mx::Block> x) {
    share_memory(*y, *quant::dequantized<D, To>(*x, ctx->site), ctx->site);
  }
};

template <int Inputs, BlockScaling Rule>
struct quantized<linear<Inputs>, Mxfp8<Rule>> {
  template <class X, class W>
  static constexpr InferResult infer() {
    if constexpr (constexpr Status status = check_operands<X, W>(); !status.ok()) {
      return status;
    } else if constexpr (AnyMxfp8<X>) {
      InferResult y = rules::block_linear(Traits<X>::declared, Traits<W>::declared, Inputs == 1 ? 2 : Inputs, true);
      y.layout.dtype = DType::f32;
      return y;
    } else if constexpr (AnyMxfp8<W>) {
      return rules::stored_linear(Traits<X>::declared, Traits<W>::declared, Inputs);
    } else {
      return rules::block_linear(Traits<X>::declared, Traits<W>::declared, Inputs, false);
    }
  }
};

}  // namespace op

/// x [..., blocks, 32] as an `Mxfp8Tensor` of the same shape and placements, whose bytes are the same on any mesh.
/// It has no gradient, and throws if x is being tracked.
template <BlockScaling Rule = BlockScaling::round_up, detail::AnyTensor X>
auto quantize(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::quantize{Rule}, x);
}

/// The values that x stands for, in the same shape and placements.
template <Element T = float, detail::AnyMxfp8 Q>
auto dequantize(const Q& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::dequantize<T>{}, x);
}

/// `linear<In>(x, w)` of both operands rounded to MXFP8 along the inputs. Each of the two gradients rounds its own
/// operands from the originals, along the outputs and along the batch. Neither operand may be Partial, and w is split
/// only between blocks, of its inputs and of its outputs.
template <int In = 1, detail::AnyTensor X, detail::AnyTensor W, BlockScaling Rule>
auto linear(const X& x, const W& w, Mxfp8<Rule> /*precision*/, detail::SourceLocation where = {}) {
  using Op = detail::BlockLinearOp<In, Rule, false, typename X::element_type>;
  return detail::call_op<detail::Infer<op::quantized<op::linear<In>, Mxfp8<Rule>>, X, W>>(where, Op{}, x, w);
}

/// The same with a stored weight [out..., blocks, 32], which is decoded as it is used; x gets a gradient. x is
/// [batch..., blocks * 32], or, for `linear<2>`, [batch..., blocks, 32].
template <int In = 1, detail::AnyTensor X, detail::AnyMxfp8 W, BlockScaling Rule = BlockScaling::round_up>
auto linear(const X& x, const W& w, Mxfp8<Rule> /*precision*/ = {}, detail::SourceLocation where = {}) {
  using T = typename X::element_type;
  using Op = detail::BlockLinearOp<In == 1 ? 2 : In, Rule, true, T>;
  const detail::ArrayOf<T> blocks{
      In == 1 ? detail::run_on_arrays<Cpu, T, T>(detail::InBlocksOp{}, {"linear", where}, array_of(x)) : array_of(x)};
  return detail::call_op<detail::Infer<op::quantized<op::linear<In>, Mxfp8<Rule>>, X, W>>(where, Op{}, blocks, w);
}

/// The same for an x [batch..., blocks, 32] that is quantised already. The result is in float.
template <int In = 1, detail::AnyMxfp8 X, detail::AnyMxfp8 W>
auto linear(const X& x, const W& w, detail::SourceLocation where = {}) {
  using Op = detail::BlockLinearOp<In == 1 ? 2 : In, BlockScaling{}, true, float>;
  return detail::call_op<detail::Infer<op::quantized<op::linear<In>, Mxfp8<>>, X, W>>(where, Op{}, x, w);
}

}  // namespace typeshard
