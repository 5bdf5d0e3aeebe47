// Converts a tensor to another element type.
#pragma once

#include "typeshard/ops/op.hpp"

namespace typeshard {
namespace op {

template <class To>
struct cast {
  static constexpr const char* name = "cast";
  static constexpr OpTraits traits{
      .is_pointwise = true, .rematerialize = true, .keeps_order = true, .kind = GradFn::Kind::view};
  static constexpr Kinds elements = is_complex(dtype_of<To>) ? kinds::numbers : kinds::ordered;
  using result_type = To;

  static constexpr InferResult rule(const Layout& x) {
    const DType to = dtype_of<To>;
    if (!is_number(to)) return rules::has_operation(to, kinds::numbers);
    const Mask pending = partial_axes(x);
    if (pending == 0 || to == x.dtype) return as_type(x, to);
    if (reduction_of(x) != Reduction::sum) return refuse_placement(rule::partial_extremum, x, first_of(pending));
    // Widening the terms widens their sum. Not so for integers, whose sum wraps in the narrower type only.
    const DType from_part = part_type(x.dtype);
    const DType to_part = part_type(to);
    const bool widens = from_part == to_part || size_of(to_part) > size_of(from_part);
    if (is_floating(from_part) && is_floating(to_part) && widens) return as_type(x, to);
    Status status = refuse_placement(rule::partial_cast, x, first_of(pending));
    status.facts[2] = element_fact(x.dtype);
    status.facts[3] = element_fact(to, Label::other_element);
    return status;
  }

  static Digest digest(const OpCall& /*call*/) { return digest_of_arguments(static_cast<int>(dtype_of<To>)); }

  template <Device D, Element Y, Element From>
  static void forward(const Context<D>& ctx, Out<Y> y, In<From> x) {
    if constexpr (dtype_of<To> == dtype_of<From>) {
      share_memory(*y, *x, ctx->site);
    } else {
      cast_into<D, Y, From>(*array_of(y), *x);
    }
  }

  template <Device D>
  static void backward(const Context<D>& ctx, In<To> dy) {
    ctx->grad->accumulate_piece(0, array_of(dy));
  }
};

}  // namespace op

namespace detail {

// The value stays as it is, so its gradient's terms pass through without being summed.
template <Element To>
struct CastToSameType : op::cast<To> {
  static constexpr OpTraits traits{.is_pointwise = true, .kind = GradFn::Kind::redistribute};
};

}  // namespace detail

/// Converts each element: to the nearest even between floating types; towards zero, saturating and with NaN as 0,
/// into integers; wrapping between integers; `x != 0` into bool. A complex number stays complex. A `Partial<Sum>` may
/// only widen.
template <Element To, detail::AnyTensor X>
auto cast(const X& x, detail::SourceLocation where = {}) {
  using Op = std::conditional_t<std::same_as<To, typename X::element_type>, detail::CastToSameType<To>, op::cast<To>>;
  return detail::call_op<detail::Infer<op::cast<To>, X>>(where, Op{}, x);
}

template <class To = void>
  requires(!Element<To>)
auto cast(const detail::base::Handle& /*x*/) {
  return detail::misused<detail::rule::element_first, detail::AnyRank, To>();
}

}  // namespace typeshard
