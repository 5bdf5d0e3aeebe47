// Rolls a tensor along a dimension, which may be split. Any kind of Partial passes through.
#pragma once

#include <cstddef>

#include "typeshard/ops/op.hpp"
#include "typeshard/runtime/halo.hpp"

namespace typeshard {
namespace op {

template <int Dim>
struct roll {
  static constexpr const char* name = "roll";
  static constexpr OpTraits traits{.is_untyped = true};
  Index shift;

  static constexpr InferResult rule(const Layout& x) {
    return rules::has_dim(x, Dim) ? InferResult(x) : rules::refuse_dim(x, Dim);
  }

  Digest digest(const OpCall& call) const { return digest_of_arguments(dim_of(call, Dim), shift); }

  void forward(const UntypedContext& ctx, Out<std::byte> y, In<std::byte> x) const { move(ctx, y, x, 1); }
  void backward(const UntypedContext& ctx, Out<std::byte> dx, In<std::byte> dy) const { move(ctx, dx, dy, -1); }

 private:
  void move(const UntypedContext& ctx, Out<std::byte> to, In<std::byte> from, Index sign) const {
    HaloPlan plan{from->layout};
    const int d = rules::dim_in(plan.layout, Dim);
    const Index steps = sign * (shift % detail::max(plan.layout.extent[d], 1));
    plan.halo[d] = {steps, -steps, Boundary::periodic};
    NeighborExchange(ctx->rank(), halo_transfer(ctx->mesh, plan, false))
        .run(from.data(), to.data(), ctx->call != nullptr ? from->lineage : Lineage{}, ctx->site);
  }
};

}  // namespace op

/// Element i along `Dim` moves to (i + shift) mod the extent, as in PyTorch. Keeps x's type. Collective along the axes
/// that split `Dim`, where only the elements that change rank travel.
template <int Dim, detail::AnyTensor X, detail::AnySize Shift>
auto roll(const X& x, Shift shift, detail::SourceLocation where = {}) {
  if constexpr (detail::LocalExtent<Shift> && !X::shape_type::is_local) {
    return detail::misused<detail::rule::local_scalar, detail::AnyRank, Shift>();
  } else {
    return detail::call_op(where, op::roll<Dim>{static_cast<Index>(shift)}, x);
  }
}

TYPESHARD_MISUSE(roll, dimension_argument, x)

}  // namespace typeshard
