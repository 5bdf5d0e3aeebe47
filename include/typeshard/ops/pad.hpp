// Pads, reverses or repeats along a dimension, which may be split: only the elements that change rank then travel.
#pragma once

#include "typeshard/ops/edges.hpp"
#include "typeshard/ops/scalar.hpp"

namespace typeshard {
namespace detail {

// Op has `reach(inputs)`, which says which element each output is.
template <class Op>
struct RemapOp {
  static constexpr Kinds elements = kinds::ordered;

  int dim;
  // For outputs that are no element of x.
  Number value = 0;

  constexpr InferResult with_extent(const Layout& x, Index extent) const {
    InferResult result = rules::elementwise({{x, 0, Role::addend}}, x.dtype).outcome;
    result.layout.extent[rules::dim_in(x, dim)] = extent;
    return is_within_limit(result.layout.extent, x.dims) ? result : Status{rule::too_large, {{Label::extent, extent}}};
  }

  Digest digest(const OpCall& call) const {
    const Reach r = reach_in(call.operand(0)->layout);
    return digest_of_arguments(dim_of(call, dim), r.offset, r.divisor, static_cast<int>(r.mode));
  }

  template <Device D, Element T>
  void forward(const Context<D>& ctx, Out<T> y, In<T> x) const {
    const int d = rules::dim_in(x->layout, dim);
    const Reach reach = reach_in(x->layout);
    const T fill = convert<T>(counted_once(checked_scalar<T>(value, ctx->mesh, ctx->site), *y));
    const Array read = Edges(ctx->mesh, x->layout, y->layout, d, {reach}, ctx->site).fetch(array_of(x));
    gather_runs(ctx, IndexedLoops::of_slices(ctx->queue(), read->box, y->box, d), reach, y,
                ctx->template ref<const T>(read), fill);
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, In<T> dy) const {
    const Layout& x = ctx->grad->layout(0);
    const int d = rules::dim_in(x, dim);
    const Edges edges(ctx->mesh, x, dy->layout, d, {reach_in(x)}, ctx->site);
    const Array sums = edges.gradient_room();
    scatter_runs(ctx, IndexedLoops::of_slices(ctx->queue(), sums->box, dy->box, d), reach_in(x), sums, dy);
    ctx->grad->accumulate_piece(0, edges.send_back(sums, ctx->grad->sums()));
  }

  Reach reach_in(const Layout& x) const { return static_cast<const Op&>(*this).reach(x.extent[rules::dim_in(x, dim)]); }
};

inline constexpr Rule pad_width{-2,
                                "typeshard: pad cannot remove more than there is, nor replicate or reflect what is not "
                                "there; a reflection is shorter than the dimension"};
inline constexpr Rule negative_repeats{-2, "typeshard: the number of repeats is 0 or more"};

// Without sizes, as at compile time, these two give a dyn extent.
struct Pad : RemapOp<Pad> {
  static constexpr const char* name = "pad";

  bool has_sizes = false;
  Index before = 0, after = 0;
  PadMode mode = PadMode::constant;

  constexpr InferResult rule(const Layout& x) const {
    if (!rules::has_dim(x, dim)) return rules::refuse_dim(x, dim);
    const Index inputs = x.extent[rules::dim_in(x, dim)];
    if (!has_sizes || inputs == dyn) return with_extent(x, dyn);
    const Index widest = max(before, after);
    if (widest > max_elements) return Status{rule::too_large, {{Label::given, widest}}};
    const bool lacks_source =
        mode != PadMode::constant && widest > 0 && (mode == PadMode::reflect ? widest : 0) >= inputs;
    if (min(before, after) < -inputs || before + after < -inputs || lacks_source) {
      return Status{
          pad_width,
          {{Label::extent, inputs}, {Label::given, lacks_source ? widest : min(min(before, after), before + after)}}};
    }
    return with_extent(x, before + inputs + after);
  }
  Reach reach(Index inputs) const { return {.inputs = inputs, .offset = -before, .mode = mode}; }
};

struct RepeatInterleave : RemapOp<RepeatInterleave> {
  static constexpr const char* name = "repeat_interleave";

  bool has_sizes = false;
  Index repeats = 0;

  constexpr InferResult rule(const Layout& x) const {
    if (!rules::has_dim(x, dim)) return rules::refuse_dim(x, dim);
    const Index inputs = x.extent[rules::dim_in(x, dim)];
    if (!has_sizes || inputs == dyn) return with_extent(x, dyn);
    if (repeats < 0) return Status{negative_repeats, {{Label::given, repeats}}};
    if (repeats > max_elements / max(inputs, 1)) return Status{rule::too_large, {{Label::given, repeats}}};
    return with_extent(x, inputs * repeats);
  }
  Reach reach(Index inputs) const { return {.inputs = inputs, .divisor = max(repeats, 1)}; }
};

struct Flip : RemapOp<Flip> {
  static constexpr const char* name = "flip";
  static constexpr OpTraits traits{.takes_any_split = true};

  constexpr InferResult rule(const Layout& x) const {
    return rules::has_dim(x, dim) ? with_extent(x, x.extent[rules::dim_in(x, dim)]) : rules::refuse_dim(x, dim);
  }
  static Reach reach(Index inputs) { return {.inputs = inputs, .stride = -1, .offset = inputs - 1}; }
};

}  // namespace detail

namespace op {

/// Tensor, and perhaps the value's type.
template <int Dim>
struct pad {
  template <AnyTensor X, class Value = int>
  static constexpr InferResult infer() {
    const InferResult padded = Infer<Along<Pad, Dim>, X>::outcome;
    const Status status = check_scalar<Value>(padded.layout.dtype);
    return !padded.ok() || status.ok() ? padded : status;
  }
};
template <int Dim>
struct repeat_interleave : Along<RepeatInterleave, Dim> {};
template <int Dim>
struct flip : Along<Flip, Dim> {};

}  // namespace op

// Each of these keeps x's placements, which may be `Partial<Sum>`, and is collective along the axes that split `Dim`.

/// With `before` and `after` more elements along `Dim`, whose extent becomes `dyn`. A negative width removes some.
template <int Dim, detail::AnyTensor X, detail::Scalar Value = int>
auto pad(const X& x, Index before, Index after, Value value = 0, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::pad<Dim>, X, Value>>(
      where, detail::Pad{{Dim, detail::real_part(value)}, true, before, after}, x);
}
template <int Dim, detail::AnyTensor X>
auto pad(const X& x, Index before, Index after, PadMode mode, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::pad<Dim>, X>>(where, detail::Pad{{Dim}, true, before, after, mode}, x);
}

/// Each slice along `Dim`, so many times in a row. The extent becomes `dyn`.
template <int Dim, detail::AnyTensor X>
auto repeat_interleave(const X& x, Index repeats, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::repeat_interleave<Dim>, X>>(
      where, detail::RepeatInterleave{{Dim}, true, repeats}, x);
}

/// In reverse along each of the dimensions named.
template <int Dim, int... Others, detail::AnyTensor X>
auto flip(const X& x, detail::SourceLocation where = {}) {
  auto flipped = detail::call_op<detail::Infer<op::flip<Dim>, X>>(where, detail::Flip{{Dim}}, x);
  if constexpr (sizeof...(Others) > 0) {
    return flip<Others...>(flipped, where);
  } else {
    return flipped;
  }
}

TYPESHARD_MISUSE(pad, dimension_argument, x)
TYPESHARD_MISUSE(repeat_interleave, dimension_argument, x)
TYPESHARD_MISUSE(flip, dimension_argument, x)

}  // namespace typeshard
