// Takes or replaces part of a dimension. Any kind of Partial passes through.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

#include "typeshard/ops/op.hpp"

namespace typeshard {
namespace detail {

// Where `part` lies in a tensor that is longer along `dim`.
inline Box window_at(Box part, int dim, Index start) {
  part.offset[dim] = start;
  return part;
}

// x may be split along `dim`, but the source is not.
struct SliceScatter {
  static constexpr const char* name = "slice_scatter";
  static constexpr OpTraits traits{.is_untyped = true};

  int dim;
  Index start = 0;

  constexpr Aligned rule(const Layout& x, const Layout& source) const {
    if (!rules::has_dim(x, dim)) return rules::refuse_dim(x, dim);
    if (source.dims != x.dims) return rules::refuse_dims(source, x.dims);
    if (source.dtype != x.dtype) return rules::refuse_elements(x.dtype, source.dtype);
    const int d = rules::dim_in(x, dim);
    if (start < 0 || (x.extent[d] != dyn && max(source.extent[d], 0) > x.extent[d] - start)) {
      return Status{rule::range_outside,
                    {{Label::dimension, d},
                     {Label::extent, x.extent[d]},
                     {Label::start, start},
                     {Label::given, source.extent[d]}}};
    }
    Pattern pattern;
    pattern.dtype = x.dtype;
    pattern.add(x, Role::part, 0);
    pattern.add(source, Role::part, 0).label[d] = x.dims;
    pattern.whole = bit(x.dims);
    pattern.keep(0, x.dims);
    return pattern;
  }

  void forward(const UntypedContext& /*ctx*/, Out<std::byte> y, In<std::byte> x, In<std::byte> source) const {
    copy(*x, *array_of(y), dense_copy(x.numel()));
    copy(*source, *y, copy_between(window_at(source->box, rules::dim_in(x->layout, dim), start), y->box));
  }

  void backward(const UntypedContext& ctx, Out<std::byte> dx, Out<std::byte> d_source, In<std::byte> dy) const {
    const Box written = window_at(own_box(ctx->mesh, ctx->grad->layout(1)), rules::dim_in(dy->layout, dim), start);
    ctx.zero(d_source);
    if (d_source) copy(*dy, *d_source, copy_between(dy->box, written));
    if (Reproducible* mode = ctx->rank().reproducible(); mode != nullptr && d_source) {
      TensorImpl& terms = *array_of(d_source);
      const Mask axes = partial_axes(terms.layout);
      share_memory(terms, *mode->merge(array_of(d_source), axes, ctx->site), ctx->site);
      terms.layout = replicated_on(terms.layout, axes);
    }
    if (!dx) return;
    copy(*dy, *array_of(dx), dense_copy(dy.numel()));
    const Array zeros = room_for_block(*dx, intersect(written, dx->box), ctx->site);
    fill_identity(*zeros, Reduction::sum);
    store_block(*zeros, *dx);
  }
};

}  // namespace detail

namespace op {

/// Tensor, start, length.
template <int Dim>
struct slice {
  static constexpr const char* name = "slice";
  static constexpr OpTraits traits{.is_untyped = true};

  Index start, length;

  // A start that is not known yet is 0, and such a length is dyn.
  constexpr InferResult rule(const Layout& x, bool length_is_known = true) const {
    if (!rules::has_dim(x, Dim)) return rules::refuse_dim(x, Dim);
    const int d = rules::dim_in(x, Dim);
    if (const Mask axes = axes_splitting(x, bit(d)); axes != 0) {
      return refuse_placement(rule::needs_whole_dimension, x, first_of(axes));
    }
    const Index least = length_is_known ? length : 0;
    if (start < 0 || least < 0 || (x.extent[d] != dyn && least > x.extent[d] - start)) {
      return Status{
          rule::range_outside,
          {{Label::dimension, d}, {Label::extent, x.extent[d]}, {Label::start, start}, {Label::given, length}}};
    }
    Layout result = x;
    result.extent[d] = length;
    return result;
  }
  template <AnyTensor X, AnySize Start, AnySize Length>
  static constexpr InferResult infer() {
    if (Traits<X>::is_refused) return Status{already_refused};
    if (const Status status = check_scope<Start, Length>(Traits<X>::declared); !status.ok()) return status;
    return slice{detail::max(static_size<Start>, 0), static_size<Length>}.rule(Traits<X>::declared,
                                                                               static_size<Length> != dyn);
  }
  Digest digest(const OpCall& call) const { return digest_of_arguments(dim_of(call, Dim), start, length); }

  void forward(const UntypedContext& /*ctx*/, Out<std::byte> y, In<std::byte> x) const {
    copy(*x, *array_of(y), copy_between(x->box, window_at(y->box, rules::dim_in(x->layout, Dim), start)));
  }
  void backward(const UntypedContext& ctx, Out<std::byte> dx, In<std::byte> dy) const {
    ctx.zero(dx);
    copy(*dy, *dx, copy_between(window_at(dy->box, rules::dim_in(dx->layout, Dim), start), dx->box));
  }
};

/// Tensor, length of the first part.
template <int Dim>
struct split : slice<Dim> {
  static constexpr const char* name = "split";

  template <AnyTensor X, AnySize Length>
  static constexpr InferResult infer() {
    return slice<Dim>::template infer<X, Index, Length>();
  }
};

template <int Dim>
struct slice_scatter : Along<SliceScatter, Dim> {};

}  // namespace op

/// Elements [start, start + length) of an unsplit dimension. The extent is static if `length` is a static `Global`.
template <int Dim, detail::AnyTensor X, detail::AnySize Start, detail::AnySize Length>
auto slice(const X& x, Start start, Length length, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::slice<Dim>, X, Start, Length>>(
      where, op::slice<Dim>{static_cast<Index>(start), static_cast<Index>(length)}, x);
}

/// The first `length` elements of an unsplit dimension, and the rest, as a pair.
template <int Dim, detail::AnyTensor X, detail::AnySize Length>
auto split(const X& x, Length length, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::split<Dim>, X, Length>;
  if constexpr (Inferred::ok) {
    constexpr int dim = detail::rules::dim_in(detail::Traits<X>::declared, Dim);
    constexpr Index whole = detail::Traits<X>::declared.extent[dim];
    constexpr Index first = detail::static_size<Length>;
    constexpr Index rest = whole == dyn || first == dyn ? dyn : whole - first;
    using Rest = std::conditional_t<X::shape_type::is_local, Local<rest>, Global<rest>>;
    auto head = detail::call_op<Inferred>(where, op::split<Dim>{{0, static_cast<Index>(length)}}, x);
    return std::pair(std::move(head), slice<Dim>(x, length, Rest(x.template extent<dim>() - length), where));
  } else {
    detail::Reason<Inferred>::raise();
    using Refused = detail::RefusedTensor<typename X::element_type, typename detail::Traits<X>::mesh>;
    return std::pair<Refused, Refused>();
  }
}

/// x, with `source` in place of its elements from `start` on. `Dim` may be split in x, but not in `source`.
template <int Dim, detail::AnyTensor X, detail::AnyTensor S, detail::AnySize Start>
auto slice_scatter(const X& x, const S& source, Start start, detail::SourceLocation where = {}) {
  if constexpr (detail::LocalExtent<Start> && !X::shape_type::is_local) {
    return detail::misused<detail::rule::local_for_global, detail::AnyRank, Start>();
  } else {
    using Op = op::slice_scatter<Dim>;
    return detail::call_op<detail::Infer<Op, X, S>>(where, Op::make(static_cast<Index>(start)), x, source);
  }
}

TYPESHARD_MISUSE(slice_scatter, dimension_argument, x)
TYPESHARD_MISUSE(slice, dimension_argument, x)
TYPESHARD_MISUSE(split, dimension_argument, std::pair(x, x))

}  // namespace typeshard
