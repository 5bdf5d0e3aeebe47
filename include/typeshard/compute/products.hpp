// Matrix products of arrays.
#pragma once

#include "typeshard/compute/elementwise.hpp"
#include "typeshard/compute/operands.hpp"

namespace typeshard::detail::compute {

template <Device D, Transpose B, Element X, Element W>
void multiply(Rank& rank, const Product<X, W>& problem, const CallSite& site) {
  const Workspace workspace(rank, Kernels<D>::template product_scratch_bytes<B>(problem), site);
  Kernels<D>::template product<B>(rank.queue(), problem, workspace.data());
}

struct LinearOperands {
  Array x, w, bias, y;
  Index m = 0, n = 0, k = 0;
};

[[gnu::noinline]] inline LinearOperands fit_linear(const Array& x, const Array& w, const Array* bias, int in,
                                                   const CallSite& site) {
  const DeviceMesh& mesh = enter({&x, &w, bias}, site);
  if (in != 1) check_arguments(mesh, {argument_bits(in)}, site);
  const Judge infer = [](const Given& given, Index contracted) {
    return rules::linear(given[0], given[1], given.optional(2), static_cast<int>(contracted));
  };
  Fitted all = fit_operands(infer, in, {{&x, &w, bias}}, mesh, site);
  LinearOperands fitted{std::move(all.operand[0]), std::move(all.operand[1]), std::move(all.operand[2]),
                        std::move(all.result)};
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

template <Device D, Element X, Element W, Element B>
[[gnu::noinline]] void run_linear(LinearOperands& f, const CallSite& site) {
  Product<X, W> problem{f.m, f.n, f.k, f.x->as<const X>(), f.w->as<const W>(), nullptr, f.y->as<X>()};
  if constexpr (Kernels<D>::takes_narrow_bias && Half<X> && std::same_as<B, X>) {
    if (f.bias) problem.narrow_bias = f.bias->as<const X>();
  } else if (f.bias) {
    f.bias = convert_piece<D, Wide<X>, B>(f.bias, site);
    problem.bias = f.bias->as<const Wide<X>>();
  }
  problem.rounds_a = f.x->rank().may_round();
  multiply<D, Transpose::nt>(f.x->rank(), problem, site);
}

// `bias` may be null.
template <Device D, Element X, Element W, Element B = Wide<X>>
[[gnu::noinline]] Array linear(const Array& x, const Array& w, const Array* bias, int in, const CallSite& site) {
  LinearOperands f = fit_linear(x, w, bias, in, site);
  run_linear<D, X, W, B>(f, site);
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

  int batch_dims[2] = {};
  int dims;
  Index m, n, k;
  Loops<2> loops;
};

template <Device D, Element X, Element W>
[[gnu::noinline]] Array matmul(const Argument& left, const Argument& right, const CallSite& site) {
  const DeviceMesh& mesh = enter({&left.array, &right.array}, site);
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
        Kernels<D>::template product_batch<Transpose::nn>(
            mesh.rank().queue(), batches.at(a->as<const X>() + at[0], b->as<const W>() + at[1], out), count, steps[0],
            steps[1]);
        out += batches.m * batches.n * count;
      } while (at.next());
      return c;
    }
  }
  Cursor<2> at(batches.loops, batches.loops.dims);
  do {
    multiply<D, Transpose::nn>(mesh.rank(), batches.at(a->as<const X>() + at[0], b->as<const W>() + at[1], out), site);
    out += batches.m * batches.n;
  } while (at.next());
  return c;
}

}  // namespace typeshard::detail::compute
