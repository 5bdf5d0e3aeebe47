// Elementwise operations on arrays.
#pragma once

#include <cstdint>
#include <type_traits>

#include "typeshard/compute/fitting.hpp"
#include "typeshard/compute/operands.hpp"
#include "typeshard/core/gradient_arguments.hpp"

namespace typeshard::detail::compute {

template <Array (*Operation)(const Array&, const CallSite&)>
Array repeat_on_first(const Array (&uses)[3], const Derivative& /*about*/, const CallSite& site) {
  return Operation(uses[0], site);
}

template <Device D, Element To, Element From>
Array convert_piece(const Array& x, const CallSite& site);

// Apart from the core operations' rules, which every program that has gradients compiles.
template <Device D, Floating T>
void abs_gradient(BackwardContext& pass) {
  using W = Wide<T>;
  const Array g = convert_piece<D, W, T>(pass.gradient(), pass.site());
  const Array x = convert_piece<D, W, T>(pass.saved(0), pass.site());
  const Array out = allocate(g->mesh, g->layout, g->box, pass.site());
  Kernels<D>::template slope<Unary::abs>(g->rank().queue(), g->box.count, out->as<W>(), g->as<const W>(),
                                         x->as<const W>());
  pass.give_piece(0, out);
}

template <Device D, Element T, Unary Op>
[[gnu::noinline]] Array unary(const Array& x, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x}, site);
  // The rule keeps the layout of a floating array that is not Partial.
  if (!is_floating(x->layout.dtype) || partial_axes(x->layout) != 0) {
    require(rules::unary(Op, x->layout).status, mesh, site);
  }
  Array y = allocate(mesh, x->layout, x->box, site);
  Kernels<D>::template unary<Op>(mesh.rank().queue(), x->box.count, y->as<T>(), x->as<const T>());
  Tape* tape = recorder(mesh);
  if (tape == nullptr) return y;
  if constexpr (Op == Unary::abs && Floating<T>) {
    tape->record(y, {{&x, always}}, abs_gradient<D, T>, site);
  } else {
    constexpr Mask result = slope_uses_result(Op) ? always : 0;
    constexpr Mask argument = Op == Unary::negate ? 0 : ~result;
    Derivative derivative{Derivative::Of::unary, static_cast<Index>(Op)};
    if constexpr (argument != 0) derivative.repeat = repeat_on_first<unary<D, T, Op>>;
    tape->record(y, {{&x, argument}, {&y, result}}, derivative, site);
  }
  return y;
}

// A null operand is the scalar.
template <Element T>
Input<T> input_of(const TensorImpl* x, Wide<T> scalar = {}) {
  return {x != nullptr ? x->as<const T>() : nullptr, scalar};
}

// The loops over an elementwise result, for operands that fit it.
template <int N>
[[gnu::noinline]] Loops<N> lined_up(const Fitted& fitted) {
  const Box* boxes[to_size(N)] = {};
  int ends[to_size(N)] = {};
  for (int k = 0; k < N; ++k) {
    boxes[k] = &fitted.operand[k]->box;
    ends[k] = boxes[k]->dims;
  }
  return broadcast_loops<N>(fitted.result->box, fitted.result->box.dims, boxes, ends);
}

// Whether the rule takes two operands of this layout as they are, and gives it to the result too: the usual case.
constexpr bool keeps_layout(Binary op, const Layout& layout) {
  for (int a = 0; a < layout.axes; ++a) {
    const Placement& p = layout.placement[a];
    if (p.is_partial() && (op > Binary::subtract || p.reduction != Reduction::sum)) return false;
  }
  return true;
}

[[gnu::noinline]] inline Fitted fit_pair(Binary op, const Argument& a, const Argument& b, const CallSite& site) {
  const Judge infer = [](const Given& x, Index packed) {
    const auto units = static_cast<Mask>(packed);
    return rules::binary(static_cast<Binary>(packed >> 16), {x[0], units >> 8U & 255U}, {x[1], units & 255U});
  };
  const Index packed = static_cast<Index>(op) << 16 | a.units << 8U | b.units;
  return fit_operands(infer, packed, {{&a.array, &b.array}}, a.array->mesh, site);
}

[[noreturn]] TYPESHARD_COLD inline void raise_division(const Guard& guard, Index /*divisor*/) {
  fail_on(guard.rank, guard.site, "typeshard: an integer was divided by zero", "");
}

// An operand of a binary operation, as it was given and as it fits. Both are null for a scalar.
struct Term {
  const Array* given = nullptr;
  const TensorImpl* fitted = nullptr;
};

[[gnu::noinline]] inline void record_binary(Tape& tape, Binary op, const Array& result, Term a, Term b, double scalar,
                                            const CallSite& site) {
  const Mask needs_a = op >= Binary::multiply ? bit(1) : 0;
  const Mask needs_b = op == Binary::multiply ? bit(0) : (op == Binary::divide ? always : 0);
  const Index scalar_side = a.given == nullptr ? 0 : (b.given == nullptr ? 1 : -1);
  tape.record(result, {{a.given, needs_a, a.fitted}, {b.given, needs_b, b.fitted}},
              Derivative{Derivative::Of::binary, static_cast<Index>(op), scalar_side, scalar}, site);
}

template <Device D, Element T, Binary Op>
void run_binary(const Array& result, const Loops<2>& loops, Term a, Term b, Wide<T> scalar, const CallSite& site) {
  using Out = std::conditional_t<compares(Op), std::int32_t, T>;
  Rank& rank = result->rank();
  Kernels<D>::template binary<Op>(rank.queue(), loops, result->as<Out>(), input_of<T>(a.fitted, scalar),
                                  input_of<T>(b.fitted, scalar), Guard{raise_division, rank.index(), site});
  if (Tape* tape = recorder(result->mesh)) record_binary(*tape, Op, result, a, b, static_cast<double>(scalar), site);
}

template <Device D, Element T, Binary Op>
[[gnu::noinline]] Array binary_by_rule(const Argument& a, const Argument& b, const CallSite& site) {
  Fitted fitted = fit_pair(Op, a, b, site);
  run_binary<D, T, Op>(fitted.result, lined_up<2>(fitted), {&a.array, fitted.operand[0].get()},
                       {&b.array, fitted.operand[1].get()}, {}, site);
  return std::move(fitted.result);
}

template <Device D, Element T, Binary Op>
[[gnu::noinline]] Array binary(const Argument& a, const Argument& b, const CallSite& site) {
  [[maybe_unused]] const DeviceMesh& mesh = enter(a.array, b.array, site);
  if constexpr (!compares(Op) && requires(T* data) { Kernels<D>::template binary_dense<Op>(0, data, data, data); }) {
    const TensorImpl& left = *a.array;
    const TensorImpl& right = *b.array;
    if (keeps_layout(Op, left.layout) && left.layout == right.layout) {
      Array y = allocate(mesh, left.layout, left.box, site);
      Kernels<D>::template binary_dense<Op>(left.box.count, y->as<T>(), left.as<const T>(), right.as<const T>());
      if (Tape* tape = recorder(mesh)) record_binary(*tape, Op, y, {&a.array, &left}, {&b.array, &right}, 0, site);
      return y;
    }
  }
  return binary_by_rule<D, T, Op>(a, b, site);
}

// Holds every double and every 64-bit integer exactly, on the platforms that we support.
using Number = long double;

template <Element T>
Wide<T> checked_scalar(Number value, const DeviceMesh& mesh, const CallSite& site) {
  if (Integer<T> && (value < static_cast<Number>(lowest<T>) || value > static_cast<Number>(highest<T>))) {
    const std::string digits = std::to_string(value);
    fail_on(mesh.rank().index(), site, "typeshard: the scalar does not fit the tensor's element type; cast the tensor",
            join({"element ", name_of(dtype_of<T>), ", given ", digits.substr(0, digits.find('.'))}));
  }
  const auto nearest = static_cast<double>(value);
  check_arguments(mesh, {argument_bits(nearest), argument_bits(Integer<T> ? static_cast<double>(value - nearest) : 0)},
                  site);
  return static_cast<Wide<T>>(value);
}

template <Device D, Element T, Binary Op>
[[gnu::noinline]] Array binary_with_scalar(const Array& x, Number value, Side side, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x}, site);
  Array y = !compares(Op) && partial_axes(x->layout) == 0
                ? allocate(mesh, x->layout, x->box, site)
                : allocate_result(rules::with_scalar(Op, x->layout, side), mesh, site);
  const bool is_left = side == Side::left;
  if (is_left && Op != Binary::add && Op != Binary::multiply) check_arguments(mesh, {static_cast<Digest>(side)}, site);
  Loops<2> loops;
  loops.nest(x->box.count, {is_left ? 0 : 1, is_left ? 1 : 0});
  const Wide<T> scalar = checked_scalar<T>(value, mesh, site);
  // Added to a Partial value, a scalar is counted once.
  const bool is_counted =
      Op > Binary::subtract || index_in_group(x->layout, partial_axes(x->layout), mesh.coordinate()) == 0;
  const Term tensor{&x, x.get()};
  run_binary<D, T, Op>(y, loops, is_left ? Term{} : tensor, is_left ? tensor : Term{}, is_counted ? scalar : Wide<T>{},
                       site);
  return y;
}

template <Device D, Integer C, Element T>
[[gnu::noinline]] Array where(const Argument& condition, const Argument& a, const Argument& b, const CallSite& site) {
  const DeviceMesh& mesh = enter({&condition.array, &a.array, &b.array}, site);
  const Aligned aligned =
      rules::where({condition.array->layout, condition.units}, {a.array->layout, a.units}, {b.array->layout, b.units});
  const Accepted accepted(aligned, mesh, site);
  Fitted mapping{{accepted.operand(0, condition.array), accepted.operand(1, a.array), accepted.operand(2, b.array)},
                 accepted.result()};
  const Array* fitted = mapping.operand;
  Kernels<D>::select(mesh.rank().queue(), lined_up<3>(mapping), mapping.result->as<T>(), input_of<C>(fitted[0].get()),
                     input_of<T>(fitted[1].get()), input_of<T>(fitted[2].get()));
  if (Tape* tape = recorder(mesh)) {
    tape->record(
        mapping.result,
        {{&condition.array, always, fitted[0].get()}, {&a.array, 0, fitted[1].get()}, {&b.array, 0, fitted[2].get()}},
        Derivative{Derivative::Of::where}, site);
  }
  return std::move(mapping.result);
}

template <Element T>
void fill_with(const TensorImpl& x, Number value, const CallSite& site) {
  const auto element = static_cast<T>(checked_scalar<T>(value, x.mesh, site));
  std::uint64_t bits = 0;
  __builtin_memcpy(&bits, &element, sizeof element);
  x.rank().queue().fill(x.data, x.box.count, sizeof element, bits);
}

// A scalar as a replicated array of no dimensions, on the mesh of `like`.
template <Element T>
Array scalar_array(const Array& like, Number value, const CallSite& site) {
  const DeviceMesh& mesh = usable(like, site).mesh;
  Array scalar = allocate(mesh, rules::scalar_like(like->layout), site);
  fill_with<T>(*scalar, value, site);
  return scalar;
}

// With no rule: each rank converts what it holds.
template <Device D, Element To, Element From>
Array convert_piece(const Array& x, const CallSite& site) {
  if constexpr (dtype_of<To> == dtype_of<From>) {
    return x;
  } else {
    Layout layout = x->layout;
    layout.dtype = dtype_of<To>;
    Array y = allocate(x->mesh, layout, x->box, site);
    Kernels<D>::cast(x->rank().queue(), x->box.count, y->as<To>(), x->as<const From>());
    return y;
  }
}

template <Device D, Element To, Element From>
[[gnu::noinline]] Array cast(const Array& x, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x}, site);
  require(rules::cast(x->layout, dtype_of<To>).status, mesh, site);
  check_arguments(mesh, {static_cast<Digest>(dtype_of<To>)}, site);
  if (dtype_of<To> != dtype_of<From>)
    return recorded(convert_piece<D, To, From>(x, site), x, {Derivative::Of::cast}, site);
  return recorded(reinterpret(*x, mesh, x->layout, x->box, site), x, {Derivative::Of::move}, site);
}

template <Device D, Floating T>
[[gnu::noinline]] Array swiglu(const Array& x, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x}, site);
  Array y = allocate_result(rules::swiglu(x->layout), mesh, site);
  const Box& box = y->box;
  Kernels<D>::swiglu(mesh.rank().queue(), product(box.extent, 0, box.dims - 1), box.extent[box.dims - 1], y->as<T>(),
                     x->as<const T>());
  if (Tape* tape = recorder(mesh)) {
    tape->record(y, {{&x, always}}, Derivative{Derivative::Of::swiglu, 0, 0, 0, repeat_on_first<swiglu<D, T>>}, site);
  }
  return y;
}

}  // namespace typeshard::detail::compute
