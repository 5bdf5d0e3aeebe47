// Matrix products of arrays.
#pragma once

#include <vector>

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
  if (Tape* tape = recorder(mesh)) {
    tape->record(fitted.y, {{&x, bit(1), fitted.x.get()}, {&w, bit(0), fitted.w.get()}, {bias, 0, fitted.bias.get()}},
                 Derivative{Derivative::Of::linear, in}, site);
  }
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

// The products that make up c = matmul(a, b). Against a single matrix, the batches are just more rows.
struct Batches {
  Batches(const Box& a, const Box& b, const Box& c)
      : batch_dims{b.dims > 2 && a.dims > 2 ? a.dims - 2 : 0, b.dims > 2 ? b.dims - 2 : 0},
        dims(batch_dims[0] > batch_dims[1] ? batch_dims[0] : batch_dims[1]),
        m(product(a.extent, batch_dims[0], a.dims - 1)),
        n(b.dims > 1 ? b.extent[b.dims - 1] : 1),
        k(a.extent[a.dims - 1]),
        loops(broadcast_loops<2>(c, dims, {&a, &b}, batch_dims)) {}

  template <Element X, Element W>
  Product<X, W> at(const X* a, const W* b, X* c) const {
    return {m, n, k, a, b, nullptr, c};
  }

  int batch_dims[2];
  int dims;
  Index m, n, k;
  Loops<2> loops;
};

template <Device D, Element X, Element W>
[[gnu::noinline]] Array matmul(const Argument& left, const Argument& right, const Site& site) {
  const Arrangement& mesh = enter({&left.array, &right.array}, site);
  const Aligned aligned = rules::matmul({left.array->layout, left.units}, {right.array->layout, right.units});
  const Accepted accepted(aligned, mesh, site);
  const Array a = accepted.operand(0, left.array);
  const Array b = accepted.operand(1, right.array);
  Array c = accepted.result();
  if (Tape* tape = recorder(mesh)) {
    tape->record(c, {{&left.array, bit(1), a.get()}, {&right.array, bit(0), b.get()}},
                 Derivative{Derivative::Of::matmul}, site);
  }
  if (c->box.count == 0) return c;

  const Batches batches(a->box, b->box, c->box);
  X* out = c->as<X>();
  // A device that has batched products takes the innermost loop in one call.
  if constexpr (std::same_as<X, W> && Floating<X> && requires { Kernels<D>::takes_batches; }) {
    if (const int inner = batches.loops.dims - 1; inner >= 0 && batches.k > 0) {
      const Index count = batches.loops.count[inner];
      const auto& steps = batches.loops.stride[inner];
      Cursor<2> at(batches.loops, inner);
      do {
        Kernels<D>::template product_batch<RightOperand::matrix>(
            mesh.rank().queue(), batches.at(a->as<const X>() + at[0], b->as<const W>() + at[1], out), count, steps[0],
            steps[1]);
        out += batches.m * batches.n * count;
      } while (at.next());
      return c;
    }
  }
  Cursor<2> at(batches.loops, batches.loops.dims);
  do {
    multiply<D, RightOperand::matrix>(mesh.rank(), batches.at(a->as<const X>() + at[0], b->as<const W>() + at[1], out),
                                      site);
    out += batches.m * batches.n;
  } while (at.next());
  return c;
}

// Uses: x, w.
template <Device D, Floating X, Floating W>
void grouped_linear_gradient(Backward& pass, const std::vector<Index>& counts) {
  const Array g = pass.gradient();
  const Layout weight = pass.layout(1);
  const Index n = weight.extent[1];
  const Index k = weight.extent[2];
  for (int use = 0; use < 2; ++use) {
    if (!pass.wants(use)) continue;
    const Array other = pass.saved(1 - use);
    Layout layout = pass.layout(use);
    layout.dtype = dtype_of<X>;
    const Array out = allocate(g->mesh, layout, pass.site());
    Index row = 0;
    Index at = 0;
    for (const Index count : counts) {
      const X* rows = g->as<const X>() + row * n;
      if (use == 0) {
        const Product<X, W> problem{count, k, n, rows, other->as<const W>() + at, nullptr, out->as<X>() + row * k};
        multiply<D, RightOperand::matrix>(g->rank(), problem, pass.site());
      } else {
        const Product<X, X> problem{n, k, count, rows, other->as<const X>() + row * k, nullptr, out->as<X>() + at};
        multiply<D, RightOperand::outer>(g->rank(), problem, pass.site());
      }
      row += count;
      at += n * k;
    }
    pass.give_piece(use, out);
  }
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
  if constexpr (Floating<X>) {
    if (!is_tracked(x) && !is_tracked(w)) return y;
    const auto backward = [rows = std::vector<Index>(counts, counts + groups)](Backward& pass) {
      grouped_linear_gradient<D, X, W>(pass, rows);
    };
    recorder(mesh)->record(y, {{&x, bit(1)}, {&w, bit(0)}}, backward, site);
  }
  return y;
}

}  // namespace typeshard::detail::compute
