// The gradients of elementwise operations. None communicates.
#pragma once

#include <concepts>

#include "typeshard/autograd/operands.hpp"
#include "typeshard/compute/indexed.hpp"

namespace typeshard::detail::autograd {

template <Unary Op, Device D, std::floating_point W>
Array times_slope(const Array& g, const Array& at, const CallSite& site) {
  Array out = Arithmetic<D, W>::like(*g, site);
  Kernels<D>::template slope<Op>(g->rank().queue(), g->box.count, out->as<W>(), g->as<const W>(), at->as<const W>());
  return out;
}

// Uses: x, the result.
template <Device D, std::floating_point W>
Array unary_gradient(const Operands<D, W>& c) {
  const auto op = static_cast<Unary>(c.about.first);
  const Array g = c.gradient();
  if (op == Unary::negate) return c.scale(g, -1, c.site);
  const Array at = c.saved(slope_uses_result(op) ? 1 : 0);
  // clang-format off
  switch (op) {
    case Unary::exp: return c.template map<Binary::multiply>(g, at, c.site);
    case Unary::log: return c.template map<Binary::divide>(g, at, c.site);
    case Unary::relu: return times_slope<Unary::relu, D, W>(g, at, c.site);
    case Unary::silu: return times_slope<Unary::silu, D, W>(g, at, c.site);
    case Unary::gelu: return times_slope<Unary::gelu, D, W>(g, at, c.site);
    case Unary::gelu_tanh: return times_slope<Unary::gelu_tanh, D, W>(g, at, c.site);
    case Unary::sqrt: return times_slope<Unary::sqrt, D, W>(g, at, c.site);
    case Unary::tanh: return times_slope<Unary::tanh, D, W>(g, at, c.site);
    default: return times_slope<Unary::sigmoid, D, W>(g, at, c.site);
  }
  // clang-format on
}

// x times or over operand k, which may be the scalar.
template <Binary Op, Device D, std::floating_point W>
Array with_operand(const Operands<D, W>& c, const Array& x, int k) {
  if (c.about.second != k) return c.template map<Op>(x, c.saved(k), c.site);
  Array out = c.like(*x, c.site);
  c.template apply<Op>(*out, dense_copy(x->box.count), c.of(x), {nullptr, static_cast<W>(c.about.number)});
  return out;
}

// Uses: a, b. `second` says which of them is the scalar `number`, if one is.
template <Device D, std::floating_point W>
void binary_gradient(const Operands<D, W>& c) {
  const auto op = static_cast<Binary>(c.about.first);
  for (int k = 0; k < 2; ++k) {
    if (!c.pass.wants(k)) continue;
    if (op == Binary::multiply) {
      c.give_summed(k, with_operand<Binary::multiply>(c, c.gradient(), 1 - k));
    } else if (op == Binary::divide) {
      const Array over_b = with_operand<Binary::divide>(c, c.gradient(), 1);
      if (k == 0) c.give_summed(0, over_b);
      if (k == 0) continue;
      const Array times_quotient = with_operand<Binary::divide>(c, with_operand<Binary::multiply>(c, over_b, 0), 1);
      c.give_summed(1, c.scale(times_quotient, -1, c.site));
    } else if (op == Binary::subtract && k == 1) {
      c.give_summed(1, c.scale(c.gradient(), -1, c.site));
    } else if (const Array g = c.pass.gradient(); whole_layout(g->layout) == whole_layout(c.pass.layout(k))) {
      c.pass.give_piece(k, g);
    } else {
      c.give_summed(k, c.gradient());
    }
  }
}

// Uses: the condition, a, b.
template <Device D, std::floating_point W>
void where_gradient(const Operands<D, W>& c) {
  const Array g = c.gradient();
  const Array condition = c.pass.saved(0);
  const int dims = g->box.dims;
  const Loops<3> loops =
      compute::broadcast_loops<3>(g->box, dims, {&condition->box, &g->box, &g->box}, {condition->box.dims, dims, dims});
  for (int k = 1; k <= 2; ++k) {
    if (!c.pass.wants(k)) continue;
    const Array out = c.like(*g, c.site);
    with_integers(*condition, [&]<class C>(C /*type*/) {
      Kernels<D>::select(g->rank().queue(), loops, out->as<W>(), Input<C>{condition->as<const C>()},
                         k == 1 ? c.of(g) : Input<W>{}, k == 2 ? c.of(g) : Input<W>{});
    });
    c.give_summed(k, out);
  }
}

template <Device D, std::floating_point W>
Array swiglu_gradient(const Operands<D, W>& c) {
  const Array g = c.gradient();
  const Array x = c.take_saved(0);
  Array out = c.over(x, c.site);
  const Span span = span_of(g->box, g->box.dims - 1, g->box.dims);
  Kernels<D>::swiglu_gradient(g->rank().queue(), span.outer, span.length, out->as<W>(), x->as<const W>(),
                              g->as<const W>());
  return out;
}

// `first` is the key, and `number` the probability.
template <Device D, std::floating_point W>
Array dropout_gradient(const Operands<D, W>& c) {
  const Array g = c.gradient();
  Array out = c.like(*g, c.site);
  compute::drop<D, W>(*out, *g, c.about.number, static_cast<std::uint64_t>(c.about.first));
  return out;
}

}  // namespace typeshard::detail::autograd
