// Elementwise operations on arrays.
#pragma once

#include <cstdint>
#include <type_traits>

#include "typeshard/compute/operands.hpp"
#include "typeshard/core/gradient_arguments.hpp"

namespace typeshard::detail::compute {

template <Device D, Element T, Unary Op>
[[gnu::noinline]] Array unary(const Array& x, const Site& site) {
  const Arrangement& mesh = enter({&x}, site);
  require(rules::unary(Op, x->layout).verdict, mesh, site);
  Array y = allocate(mesh, x->layout, x->box, site);
  Kernels<D>::template unary<Op>(mesh.rank().queue(), x->box.count, y->as<T>(), x->as<const T>());
  if (Tape* tape = recorder(mesh)) {
    constexpr Mask result = slope_uses_result(Op) ? always : 0;
    constexpr Mask argument = Op == Unary::negate ? 0 : ~result;
    tape->record(y, {{&x, argument}, {&y, result}}, Derivative{Derivative::Of::unary, static_cast<Index>(Op)}, site);
  }
  return y;
}

// An elementwise operation whose operands fit. An empty one is a scalar.
template <int N>
struct Mapping {
  Array operand[to_size(N)];
  Array result;
  Loops<N> loops;

  template <Element T>
  Input<T> input(int k, Wide<T> scalar = {}) const {
    return {operand[k] ? operand[k]->template as<const T>() : nullptr, scalar};
  }

  void line_up() {
    const Box* boxes[to_size(N)] = {};
    int ends[to_size(N)] = {};
    for (int k = 0; k < N; ++k) {
      boxes[k] = operand[k] ? &operand[k]->box : nullptr;
      ends[k] = operand[k] ? operand[k]->layout.dims : 0;
    }
    loops = broadcast_loops<N>(result->box, result->box.dims, boxes, ends);
  }
};

[[gnu::noinline]] inline Mapping<2> map_pair(Binary op, const Argument& a, const Argument& b, const Site& site) {
  const Arrangement& mesh = enter({&a.array, &b.array}, site);
  Mapping<2> mapping;
  const Layout& layout = a.array->layout;
  // The usual case, which the rule always accepts as it is.
  if (layout == b.array->layout && !compares(op) && partial_axes(layout) == 0) {
    return {{a.array, b.array}, allocate(mesh, layout, a.array->box, site), dense_copy(a.array->box.count)};
  }
  const Aligned aligned = rules::binary(op, {layout, a.units}, {b.array->layout, b.units});
  const Accepted accepted(aligned, mesh, site);
  mapping.operand[0] = accepted.operand(0, a.array);
  mapping.operand[1] = accepted.operand(1, b.array);
  mapping.result = accepted.result();
  mapping.line_up();
  return mapping;
}

[[noreturn]] TYPESHARD_COLD inline void raise_division(const Guard& guard, Index /*divisor*/) {
  fail_on(guard.rank, guard.site, "typeshard: an integer was divided by zero", "");
}

// A null operand is the scalar.
[[gnu::noinline]] inline void record_binary(Tape& tape, Binary op, const Mapping<2>& mapping, const Array* a,
                                            const Array* b, double scalar, const Site& site) {
  const Mask needs_a = op >= Binary::multiply ? bit(1) : 0;
  const Mask needs_b = op == Binary::multiply ? bit(0) : (op == Binary::divide ? always : 0);
  const Index scalar_side = a == nullptr ? 0 : (b == nullptr ? 1 : -1);
  tape.record(mapping.result, {{a, needs_a, mapping.operand[0].get()}, {b, needs_b, mapping.operand[1].get()}},
              Derivative{Derivative::Of::binary, static_cast<Index>(op), scalar_side, scalar}, site);
}

template <Device D, Element T, Binary Op>
Array run_binary(Mapping<2> mapping, const Array* a, const Array* b, Wide<T> scalar, const Site& site) {
  using Out = std::conditional_t<compares(Op), std::int32_t, T>;
  Rank& rank = mapping.result->rank();
  Kernels<D>::template binary<Op>(rank.queue(), mapping.loops, mapping.result->as<Out>(), mapping.input<T>(0, scalar),
                                  mapping.input<T>(1, scalar), Guard{raise_division, rank.index(), site});
  if (Tape* tape = recorder(mapping.result->mesh)) {
    record_binary(*tape, Op, mapping, a, b, static_cast<double>(scalar), site);
  }
  return std::move(mapping.result);
}

template <Device D, Element T, Binary Op>
[[gnu::noinline]] Array binary(const Argument& a, const Argument& b, const Site& site) {
  return run_binary<D, T, Op>(map_pair(Op, a, b, site), &a.array, &b.array, {}, site);
}

// Holds every double and every 64-bit integer exactly, on the platforms that we support.
using Number = long double;

template <Element T>
Wide<T> checked_scalar(Number value, const Arrangement& mesh, const Site& site) {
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
[[gnu::noinline]] Array binary_with_scalar(const Array& x, Number value, Side side, const Site& site) {
  const Arrangement& mesh = enter({&x}, site);
  Mapping<2> mapping;
  mapping.result = allocate_result(rules::with_scalar(Op, x->layout, side), mesh, site);
  mapping.operand[side == Side::left ? 1 : 0] = x;
  mapping.line_up();
  const Wide<T> scalar = checked_scalar<T>(value, mesh, site);
  // Added to a Partial value, a scalar is counted once.
  const bool is_counted =
      Op > Binary::subtract || index_in_group(x->layout, partial_axes(x->layout), mesh.coordinate()) == 0;
  return run_binary<D, T, Op>(std::move(mapping), side == Side::left ? nullptr : &x, side == Side::left ? &x : nullptr,
                              is_counted ? scalar : Wide<T>{}, site);
}

template <Device D, Integer C, Element T>
[[gnu::noinline]] Array where(const Argument& condition, const Argument& a, const Argument& b, const Site& site) {
  const Arrangement& mesh = enter({&condition.array, &a.array, &b.array}, site);
  const Aligned aligned =
      rules::where({condition.array->layout, condition.units}, {a.array->layout, a.units}, {b.array->layout, b.units});
  const Accepted accepted(aligned, mesh, site);
  Mapping<3> mapping{{accepted.operand(0, condition.array), accepted.operand(1, a.array), accepted.operand(2, b.array)},
                     accepted.result(),
                     {}};
  mapping.line_up();
  Kernels<D>::select(mesh.rank().queue(), mapping.loops, mapping.result->as<T>(), mapping.input<C>(0),
                     mapping.input<T>(1), mapping.input<T>(2));
  if (Tape* tape = recorder(mesh)) {
    const Array* fitted = mapping.operand;
    tape->record(
        mapping.result,
        {{&condition.array, always, fitted[0].get()}, {&a.array, 0, fitted[1].get()}, {&b.array, 0, fitted[2].get()}},
        Derivative{Derivative::Of::where}, site);
  }
  return std::move(mapping.result);
}

// A scalar as a replicated array of no dimensions, on the mesh of `like`.
template <Element T>
Array scalar_array(const Array& like, Number value, const Site& site) {
  const Arrangement& mesh = usable(like, site).mesh;
  const auto element = static_cast<T>(checked_scalar<T>(value, mesh, site));
  std::uint64_t bits = 0;
  __builtin_memcpy(&bits, &element, sizeof element);
  Array scalar = allocate(mesh, rules::scalar_like(like->layout), site);
  mesh.rank().queue().fill(scalar->data, 1, sizeof element, bits);
  return scalar;
}

// With no rule: each rank converts what it holds.
template <Device D, Element To, Element From>
Array convert_piece(const Array& x, const Site& site) {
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
[[gnu::noinline]] Array cast(const Array& x, const Site& site) {
  const Arrangement& mesh = enter({&x}, site);
  require(rules::cast(x->layout, dtype_of<To>).verdict, mesh, site);
  if (dtype_of<To> != dtype_of<From>)
    return recorded(convert_piece<D, To, From>(x, site), x, {Derivative::Of::cast}, site);
  return recorded(reinterpret(*x, mesh, x->layout, x->box, site), x, {Derivative::Of::move}, site);
}

template <Device D, Floating T>
[[gnu::noinline]] Array swiglu(const Array& x, const Site& site) {
  const Arrangement& mesh = enter({&x}, site);
  Array y = allocate_result(rules::swiglu(x->layout), mesh, site);
  const Box& box = y->box;
  Kernels<D>::swiglu(mesh.rank().queue(), product(box.extent, 0, box.dims - 1), box.extent[box.dims - 1], y->as<T>(),
                     x->as<const T>());
  if (Tape* tape = recorder(mesh)) tape->record(y, {{&x, always}}, Derivative{Derivative::Of::swiglu}, site);
  return y;
}

}  // namespace typeshard::detail::compute
