// Matrix products of arrays.
#pragma once

#include "typeshard/compute/elementwise.hpp"
#include "typeshard/compute/operands.hpp"

namespace typeshard::detail::compute {

template <Device D, RightOperand B, Element X, Element W>
void multiply(Rank& rank, const Product<X, W>& problem, const Site& site) {
  const Scratch scratch(rank, Kernels<D>::template product_scratch_bytes<B>(problem), site);
  Kernels<D>::template product<B>(rank.queue(), problem, scratch.data());
}

struct LinearOperands {
  Array x, w, bias, y;
  Index m = 0, n = 0, k = 0;
};

[[gnu::noinline]] inline LinearOperands fit_linear(const Array& x, const Array& w, const Array* bias, int in,
                                                   const Site& site) {
  const Arrangement& mesh = enter({&x, &w, bias}, site);
  const Aligned aligned = rules::linear(x->layout, w->layout, bias != nullptr ? &(*bias)->layout : nullptr, in);
  const Accepted accepted(aligned, mesh, site);
  LinearOperands fitted{accepted.operand(0, x), accepted.operand(1, w),
                        bias != nullptr ? accepted.operand(2, *bias) : Array(), accepted.result()};
  const Box& rows = fitted.x->box;
  fitted.m = product(rows.extent, 0, rows.dims - in);
  fitted.k = product(rows.extent, rows.dims - in, rows.dims);
  fitted.n = product(fitted.w->box.extent, 0, w->layout.dims - in);
  return fitted;
}

// `bias` may be null.
template <Device D, Element X, Element W, Element B = Wide<X>>
[[gnu::noinline]] Array linear(const Array& x, const Array& w, const Array* bias, int in, const Site& site) {
  LinearOperands f = fit_linear(x, w, bias, in, site);
  Product<X, W> problem{f.m, f.n, f.k, f.x->as<const X>(), f.w->as<const W>(), nullptr, f.y->as<X>()};
  if constexpr (Kernels<D>::takes_narrow_bias && Half<X> && std::same_as<B, X>) {
    if (bias != nullptr) problem.narrow_bias = f.bias->as<const X>();
  } else if (bias != nullptr) {
    f.bias = convert_piece<D, Wide<X>, B>(f.bias, site);
    problem.bias = f.bias->as<const Wide<X>>();
  }
  multiply<D, RightOperand::weight>(x->rank(), problem, site);
  return std::move(f.y);
}

template <Device D, Element X, Element W>
[[gnu::noinline]] Array matmul(const Argument& left, const Argument& right, const Site& site) {
  const Arrangement& mesh = enter({&left.array, &right.array}, site);
  const Aligned aligned = rules::matmul({left.array->layout, left.units}, {right.array->layout, right.units});
  const Accepted accepted(aligned, mesh, site);
  const Array a = accepted.operand(0, left.array);
  const Array b = accepted.operand(1, right.array);
  Array c = accepted.result();
  if (c->box.count == 0) return c;

  const int a_dims = a->box.dims;
  const int b_dims = b->box.dims;
  // Against a single matrix, the batches are just more rows.
  const int a_batch = b_dims > 2 && a_dims > 2 ? a_dims - 2 : 0;
  const int b_batch = b_dims > 2 ? b_dims - 2 : 0;
  const Index m = product(a->box.extent, a_batch, a_dims - 1);
  const Index n = b_dims > 1 ? b->box.extent[b_dims - 1] : 1;
  const Index k = a->box.extent[a_dims - 1];
  const Loops<2> batches =
      broadcast_loops<2>(c->box, a_batch > b_batch ? a_batch : b_batch, {a.get(), b.get()}, {a_batch, b_batch});
  Cursor<2> at(batches, batches.dims);
  X* out = c->as<X>();
  do {
    multiply<D, RightOperand::matrix>(
        mesh.rank(), Product<X, W>{m, n, k, a->as<const X>() + at[0], b->as<const W>() + at[1], nullptr, out}, site);
    out += m * n;
  } while (at.next());
  return c;
}

// Rank-local. x [rows, in] holds `counts[g]` rows for each group g of w [groups, out, in], one group after another.
template <Device D, Element X, Element W>
[[gnu::noinline]] Array grouped_linear(const Array& x, const Array& w, const Index* counts, Index groups,
                                       const Site& site) {
  const Arrangement& mesh = enter({&x, &w}, site);
  Array y = allocate_result(rules::grouped_linear(x->layout, w->layout), mesh, site);
  require(rules::group_counts(counts, groups, w->layout.extent[0], x->layout.extent[0]), mesh, site);
  const Index n = w->layout.extent[1];
  const Index k = w->layout.extent[2];
  for (Index g = 0, row = 0; g < groups; row += counts[g++]) {
    const Product<X, W> problem{
        counts[g], n, k, x->as<const X>() + row * k, w->as<const W>() + g * n * k, nullptr, y->as<X>() + row * n};
    multiply<D, RightOperand::weight>(mesh.rank(), problem, site);
  }
  return y;
}

}  // namespace typeshard::detail::compute
