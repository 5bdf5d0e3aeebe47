// Exchanges two dimensions. Any kind of Partial passes through.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/ops/permute.hpp"

namespace typeshard {
namespace detail {

// Dimensions i and j exist.
constexpr Layout transposed(Layout x, int i, int j) {
  std::swap(x.extent[i], x.extent[j]);
  for (Placement& p : x.placement) {
    if (p.is_shard() && (p.dim == i || p.dim == j)) p.dim = i + j - p.dim;
  }
  return x;
}

// y has no memory yet, and shares x's if no element moves.
[[gnu::noinline]] inline void transpose_into(TensorImpl& y, const TensorImpl& x, int i, int j, const CallSite& site) {
  Strides from = row_major_strides(x.box);
  std::swap(from.at[i], from.at[j]);
  copy_by_strides(y, x, from, site);
}

// For kernels that work along the last dimension.
[[gnu::noinline]] inline Array swap_with_last(const Array& x, int dim, const CallSite& site) {
  const int last = x->layout.dims - 1;
  if (dim == last) return x;
  const Layout layout = transposed(x->layout, dim, last);
  Array y = unallocated(x->mesh, layout, own_box(x->mesh, layout));
  transpose_into(*y, *x, dim, last, site);
  return y;
}

}  // namespace detail

namespace op {

template <int Dim, int OtherDim>
struct transpose {
  static constexpr const char* name = "transpose";
  static constexpr OpTraits traits{.is_untyped = true, .rematerialize = true, .kind = GradFn::Kind::view};

  static constexpr InferResult rule(const Layout& x) {
    if (!rules::has_dim(x, Dim)) return rules::refuse_dim(x, Dim);
    if (!rules::has_dim(x, OtherDim)) return rules::refuse_dim(x, OtherDim);
    return transposed(x, rules::dim_in(x, Dim), rules::dim_in(x, OtherDim));
  }
  static Digest digest(const OpCall& call) { return bit(dim_of(call, Dim)) | bit(dim_of(call, OtherDim)); }

  static void forward(const UntypedContext& ctx, Out<std::byte> y, In<std::byte> x) {
    transpose_into(*y, *x, rules::dim_in(x->layout, Dim), rules::dim_in(x->layout, OtherDim), ctx->site);
  }
  static void backward(const UntypedContext& ctx, Out<std::byte> dx, In<std::byte> dy) { forward(ctx, dx, dy); }
};

}  // namespace op

/// Exchanges two dimensions, and their placements with them.
template <int Dim, int OtherDim, detail::AnyTensor X>
auto transpose(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::transpose<Dim, OtherDim>{}, x);
}

TYPESHARD_MISUSE(transpose, dimension_argument, x)

}  // namespace typeshard
