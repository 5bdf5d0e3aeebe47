// The operations on groups of rows that need no communication: a grouped product, scaled SwiGLU, and MLPs of those.
// Each takes its GEMM as a template argument, and `with_gemm` is the same operation with another.
#pragma once

#include <type_traits>
#include <vector>

#include "typeshard/moe/fused_mlp.hpp"
#include "typeshard/moe/rules.hpp"

namespace typeshard {

/// Stands where rows are not scaled.
struct NoScale {};

namespace detail {

// A number is one too, so that it gets this library's compile error.
template <class S>
concept RowScale = std::same_as<S, NoScale> || TensorOrScalar<S>;

constexpr const Layout* scale_layout(rules::OperandLayout scale) { return scale; }
// `one_number` lasts as long as the caller's expression.
template <class S>
constexpr const Layout* scale_layout(std::type_identity<S> /*scale*/, const Layout& one_number = Layout()) {
  return std::same_as<S, NoScale> ? nullptr : &one_number;
}

// The operand for a scale of the rows of an X.
template <AnyTensor X, RowScale S>
decltype(auto) scale_operand([[maybe_unused]] const S& scale) {
  if constexpr (AnyTensor<S>) {
    return (scale);
  } else {
    return Absent<Wide<typename X::element_type>>{};
  }
}

// The base of an operation on x [rows, in] that holds `counts[g]` rows for each group g.
struct GroupCounts {
  std::vector<Index> counts;

  Digest digest(const OpCall& /*call*/) const {
    return hash_bytes(counts.data(), std::ssize(counts) * Index{sizeof(Index)});
  }

  void require_counts(const TensorImpl& x, const TensorImpl& w, const CallSite& site) const {
    require(rules::group_counts(counts.data(), std::ssize(counts), w.layout.extent[0], x.layout.extent[0]), x.mesh,
            site);
  }
};

template <class Gemm>
struct GroupedLinearOp : GroupCounts {
  static constexpr const char* name = "GroupedLinear";
  // The first and the last operand that is a weight, and its dimensions of groups.
  static constexpr int fc1 = 1, fc2 = 1, lead = 1;
  template <class Other>
  using with_gemm = GroupedLinearOp<Other>;

  static constexpr InferResult rule(const Layout& x, const Layout& w) { return rules::grouped_linear(x, w); }

  template <Device D, Element X, class W>
  auto forward(const Context<D>& ctx, Out<X> y, In<X> x, In<W> w) const {
    require_counts(*x, *w, ctx->site);
    share_memory(*y, *GroupedProducts<D, Gemm, X, W>{*w, w.extent(1), w.extent(2), counts, ctx->site}.forward(*x),
                 ctx->site);
    return ctx.save_for_backward(needed_by(bit(1), x), w);
  }
  template <Device D, Floating X, class W>
  void backward(const Context<D>& ctx, In<X> dy, In<X> x, In<W> w) const {
    const GroupedProducts<D, Gemm, X, W> products{*w, w.extent(1), w.extent(2), counts, ctx->site};
    if (ctx->grad->needs_gradient(0)) ctx->grad->accumulate_piece(0, products.input_gradient(*dy));
    if (ctx->grad->needs_gradient(1)) ctx->grad->accumulate_piece(1, products.weight_gradient(*dy, *x));
  }
};

// The forward and backward of an MLP whose operands are x, FC1, FC2 and a scale, which may be absent.
template <Device D, class Gemm, Floating X, class W>
auto mlp_forward(const Context<D>& ctx, const FusedMlp<D, Gemm, X, W>& mlp, Out<X> y, In<X> x, In<W> fc1, In<W> fc2,
                 In<Wide<X>> scale) {
  Array pairs;
  share_memory(*y, *mlp.forward(*x, array_of(scale), ctx->call->is_recorded() ? &pairs : nullptr), ctx->site);
  return ctx.save_for_backward(x, fc1, fc2, array_of(scale), pairs);
}
template <Device D, class Gemm, Floating X, class W>
void mlp_backward(BackwardContext& grad, const FusedMlp<D, Gemm, X, W>& mlp, In<X> dy, In<X> x, const Array& scale,
                  const Array& pairs) {
  const MlpGradients d = mlp.backward(grad, 1, *x, scale, *pairs, *dy);
  int k = 0;
  for (const Array* piece : {&d.x, &d.fc1, &d.fc2, &d.scale}) grad.accumulate_piece(k++, *piece);
}

template <class Pairs, class Gemm>
struct FusedMlpOp : GroupCounts {
  static constexpr const char* name = "GroupedMlp";
  static constexpr int fc1 = 1, fc2 = 2, lead = 1;
  template <class Other>
  using with_gemm = FusedMlpOp<Pairs, Other>;

  template <class Scale>
  static constexpr InferResult rule(const Layout& x, const Layout& first, const Layout& second, Scale scale) {
    // At compile time, the layer has raised this error already.
    if (const Status status = rules::grouped_mlp(first, second); !status.ok())
      return std::is_constant_evaluated() ? already_refused : status;
    return rules::fused_mlp(x, first, second, scale_layout(scale), Pairs::block);
  }

  template <Device D, Floating X, class W>
  auto forward(const Context<D>& ctx, Out<X> y, In<X> x, In<W> first, In<W> second, In<Wide<X>> scale) const {
    require_counts(*x, *first, ctx->site);
    const FusedMlp<D, Gemm, X, W> mlp(*first, *second, mlp_sizes(*x, *second, lead, Pairs::block), counts, ctx->site);
    return mlp_forward(ctx, mlp, y, x, first, second, scale);
  }
  template <Device D, Floating X, class W>
  void backward(const Context<D>& ctx, In<X> dy, In<X> x, In<W> first, In<W> second, const Array& scale,
                const Array& pairs) const {
    const FusedMlp<D, Gemm, X, W> mlp(*first, *second, mlp_sizes(*x, *second, lead, Pairs::block), counts, ctx->site);
    mlp_backward(*ctx->grad, mlp, dy, x, scale, pairs);
  }
};

// All of this rank's tokens are one group.
template <class Gemm>
struct SharedExpertOp {
  static constexpr const char* name = "SharedExpert";
  static constexpr OpTraits traits{.partial_gradient = Gemm::partial_gradient};
  static constexpr int fc1 = 1, fc2 = 2, lead = 0;
  template <class Other>
  using with_gemm = SharedExpertOp<Other>;

  static constexpr InferResult rule(const Layout& x, const Layout& gate_up, const Layout& down,
                                    const Layout* /*no_scale*/ = nullptr) {
    return rules::shared_expert(x, {gate_up, down, lead});
  }

  template <Device D, Floating X, class W>
  static auto forward(const Context<D>& ctx, Out<X> y, In<X> x, In<W> gate_up, In<W> down, In<Wide<X>> no_scale) {
    const Index tokens = token_count(*x);
    const FusedMlp<D, Gemm, X, W> mlp(*gate_up, *down, mlp_sizes(*x, *down, lead), {&tokens, 1}, ctx->site);
    return mlp_forward(ctx, mlp, y, x, gate_up, down, no_scale);
  }
  template <Device D, Floating X, class W>
  static void backward(const Context<D>& ctx, In<X> dy, In<X> x, In<W> gate_up, In<W> down, const Array& no_scale,
                       const Array& pairs) {
    const Index tokens = token_count(*x);
    const FusedMlp<D, Gemm, X, W> mlp(*gate_up, *down, mlp_sizes(*x, *down, lead), {&tokens, 1}, ctx->site);
    mlp_backward(*ctx->grad, mlp, dy, x, no_scale, pairs);
  }
};

}  // namespace detail

namespace op {

/// Rows, weight.
struct grouped_linear : GroupedLinearOp<DefaultGemm> {};
/// Rows, FC1's weight, FC2's weight, scale. Calling a fused `GroupedMlp`.
template <class Pairs>
struct fused_mlp : FusedMlpOp<Pairs, DefaultGemm> {};
/// Input, gate_up, down.
struct shared_expert : SharedExpertOp<DefaultGemm> {};

/// FC1's weight, FC2's weight.
struct grouped_mlp {
  static constexpr InferResult rule(const Layout& fc1, const Layout& fc2) { return rules::grouped_mlp(fc1, fc2); }
};

/// Rows, scale.
template <class Pairs>
struct scaled_swiglu {
  static constexpr const char* name = "scaled_swiglu";

  template <class Scale>
  static constexpr InferResult rule(const Layout& x, Scale scale) {
    return rules::scaled_swiglu(x, scale_layout(scale), Pairs::block);
  }

  template <Device D, Floating X>
  static auto forward(const Context<D>& ctx, Out<X> y, In<X> x, In<Wide<X>> scale) {
    share_memory(*y, *ScaledSwiGlu<D, X>{y.extent(1), Pairs::block}.forward(*x, array_of(scale), ctx->site), ctx->site);
    return ctx.save_for_backward(x, scale);
  }
  template <Device D, Floating X>
  static void backward(const Context<D>& ctx, In<X> dy, In<X> x, In<Wide<X>> scale) {
    const auto [dx, d_scale] =
        ScaledSwiGlu<D, X>{dy.extent(1), Pairs::block}.backward(*x, array_of(scale), *dy, ctx->site);
    ctx->grad->accumulate_piece(0, dx);
    ctx->grad->accumulate_piece(1, d_scale);
  }
};

}  // namespace op
}  // namespace typeshard
