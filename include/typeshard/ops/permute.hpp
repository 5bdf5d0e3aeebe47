// Reorders dimensions, or repeats a tensor along new ones. No communication.
#pragma once

#include <cstddef>

#include "typeshard/ops/op.hpp"

namespace typeshard {
namespace detail {

// y has no memory yet, and shares x's if no element moves. Its dimension d walks x with stride `from.at[d]`.
[[gnu::noinline]] inline void copy_by_strides(TensorImpl& y, const TensorImpl& x, const Strides& from,
                                              const CallSite& site) {
  const Strides to = row_major_strides(y.box);
  Copy loops;
  for (int d = 0; d < y.box.dims; ++d) loops.nest(y.box.extent[d], {from.at[d], to.at[d]});
  if (is_one_run(loops) && y.box.count == x.box.count) return share_memory(y, x, site);
  materialize(y, site);
  if (y.box.count > 0) copy(x, y, loops);
}

struct Permute {
  static constexpr const char* name = "permute";
  static constexpr OpTraits traits{.is_untyped = true, .rematerialize = true, .kind = GradFn::Kind::view};

  int count;
  int order[2 * max_dims];

  constexpr InferResult rule(const Layout& x) const {
    if (count != x.dims) return rules::refuse_dims(x, count);
    Layout y = x;
    Mask named = 0;
    for (int d = 0; d < count; ++d) {
      if (!rules::has_dim(x, order[d])) return rules::refuse_dim(x, order[d]);
      const int from = rules::dim_in(x, order[d]);
      if (has(named, from)) return Status{rule::dimension_twice, {{Label::dimension, from}}};
      named |= bit(from);
      y.extent[d] = x.extent[from];
      for (int a = 0; a < x.axes; ++a) {
        if (x.placement[a].is_shard() && x.placement[a].dim == from) y.placement[a].dim = d;
      }
    }
    return y;
  }

  void forward(const UntypedContext& ctx, Out<std::byte> y, In<std::byte> x) const {
    const Strides own = row_major_strides(x->box);
    Strides from;
    for (int d = 0; d < count; ++d) from.at[d] = own.at[rules::dim_in(x->layout, order[d])];
    copy_by_strides(*y, *x, from, ctx->site);
  }

  void backward(const UntypedContext& ctx, Out<std::byte> dx, In<std::byte> dy) const {
    Permute inverse{count, {}};
    for (int d = 0; d < count; ++d) inverse.order[rules::dim_in(dy->layout, order[d])] = d;
    inverse.forward(ctx, dx, dy);
  }
};

struct Expand {
  static constexpr const char* name = "expand";
  static constexpr OpTraits traits{.is_untyped = true};

  Extents shape;

  // x is broadcast against a replicated tensor of that shape.
  constexpr InferResult rule(rules::OperandLayout x) const {
    if (shape.dims < x.layout->dims) return rules::refuse_dims(x, shape.dims);
    const Layout whole = with_placements(with_shape(x, x.layout->dtype, shape), {});
    return rules::broadcast({x.as(Role::part), {whole, 0, Role::opaque}}, whole.dtype).outcome;
  }
  Digest digest(const OpCall& /*call*/) const { return mix_layout(0, with_shape(Layout{}, DType::f32, shape)); }

  static void forward(const UntypedContext& ctx, Out<std::byte> y, In<std::byte> x) {
    const Strides own = row_major_strides(x->box);
    Strides from;
    for (int d = 0; d < x.dims(); ++d) from.at[d + y.dims() - x.dims()] = x.extent(d) == 1 ? 0 : own.at[d];
    copy_by_strides(*y, *x, from, ctx->site);
  }

  static void backward(const UntypedContext& ctx, In<std::byte> dy) {
    ctx->grad->accumulate_broadcast(0, array_of(dy), dy->layout);
  }
};

}  // namespace detail

namespace op {

template <int... Dims>
struct permute {
  static constexpr Kinds elements = kinds::all;
  static constexpr InferResult rule(const Layout& x) { return Permute{sizeof...(Dims), {Dims...}}.rule(x); }
};

/// Tensor, shape.
struct expand {
  static constexpr Kinds elements = kinds::all;

  template <AnyShape S>
  static constexpr InferResult rule(rules::OperandLayout x, std::type_identity<S> /*shape*/) {
    if (S::is_local == (x.layout->axes > 0))
      return Status{S::is_local ? rule::local_for_global : rule::global_for_local};
    return declared_extents<S>.is_refused ? Status{already_refused} : Expand{declared_extents<S>}.rule(x);
  }
};

}  // namespace op

/// Dimension d of the result is dimension number d of those named, with its splits. Any kind of Partial passes through.
template <int... Dims, detail::AnyTensor X>
auto permute(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::permute<Dims...>, X>>(where, detail::Permute{sizeof...(Dims), {Dims...}}, x);
}

/// A copy of x, broadcast to `shape` as it would be by `+`. The new dimensions are not split.
template <detail::AnyTensor X, detail::AnyShape S>
auto expand(const X& x, const S& shape, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::expand, X, S>>(where, detail::Expand{extents_of(shape)}, x);
}

TYPESHARD_MISUSE(permute, dimension_argument, x)

}  // namespace typeshard
