// The gradients of matrix products and of lookups. None communicates.
#pragma once

#include <concepts>

#include "typeshard/autograd/operands.hpp"
#include "typeshard/compute/products.hpp"

namespace typeshard::detail::autograd {

template <Device D, Transpose B, Floating T>
void multiply_into(const TensorImpl& c, Index at, Index m, Index n, Index k, const T* a, const T* b,
                   const CallSite& site) {
  compute::multiply<D, B>(c.rank(), Product<T, T>{m, n, k, a, b, nullptr, c.as<T>() + at}, site);
}

// Uses: x, w, the bias. `first` is the number of input dimensions. The two products take operands of type T.
template <Floating T, Device D, std::floating_point W>
void linear_gradient_in(const Operands<D, W>& c) {
  const auto in = static_cast<int>(c.about.first);
  const Array g = c.convert(c.pass.gradient(), dtype_of<T>, c.site);
  const Box x = own_box(g->mesh, c.pass.layout(0));
  const Box w = own_box(g->mesh, c.pass.layout(1));
  const Index rows = product(x.extent, 0, x.dims - in);
  const Index inputs = product(x.extent, x.dims - in, x.dims);
  const Index outputs = product(w.extent, 0, w.dims - in);
  for (int k = 0; k < 2; ++k) {
    if (!c.pass.wants(k)) continue;
    const Array other = c.convert(c.pass.saved(1 - k), dtype_of<T>, c.site);
    const Array sum = Half<T> ? Array() : c.pass.sum_so_far(k, dtype_of<T>);
    const Array out = sum ? sum : c.template room<T>(g->mesh, k == 0 ? x.count : w.count, c.site);
    Product<T, T> problem{k == 0 ? rows : outputs,
                          inputs,
                          k == 0 ? outputs : rows,
                          g->as<const T>(),
                          other->as<const T>(),
                          nullptr,
                          out->as<T>()};
    problem.accumulate = static_cast<bool>(sum);
    if (k == 0) compute::multiply<D, Transpose::nn>(g->rank(), problem, c.site);
    if (k == 1) compute::multiply<D, Transpose::tn>(g->rank(), problem, c.site);
    if (!sum) c.pass.give_piece(k, out);
  }
  if (c.pass.wants(2)) c.give_summed(2, c.wide(g, c.site));
}

template <Device D, std::floating_point W>
void linear_gradient(const Operands<D, W>& c) {
  if constexpr (Kernels<D>::multiplies_halves && std::same_as<W, float>) {
    if constexpr (!holds_data<D>) {
      if (Kernels<D>::widens_halves(c.pass.gradient()->rank().queue())) return linear_gradient_in<W>(c);
    }
    const DType type = c.pass.layout(0).dtype;
    if (type == DType::bf16 && c.pass.layout(1).dtype == type) return linear_gradient_in<bf16>(c);
    if (type == DType::f16 && c.pass.layout(1).dtype == type) return linear_gradient_in<f16>(c);
  }
  linear_gradient_in<W>(c);
}

// Uses: a, b. An operand that broadcasts has a gradient for each batch, which are then summed.
template <Device D, std::floating_point W>
void matmul_gradient(const Operands<D, W>& c) {
  const Array g = c.gradient();
  const Box boxes[] = {own_box(g->mesh, c.pass.layout(0)), own_box(g->mesh, c.pass.layout(1))};
  const compute::Batches sizes(boxes[0], boxes[1], g->box);
  const Index count = sizes.loops.size();
  for (int k = 0; k < 2; ++k) {
    if (!c.pass.wants(k)) continue;
    const Array other = c.saved(1 - k);
    const Index each = sizes.k * (k == 0 ? sizes.m : sizes.n);
    const Array out = c.room(g->mesh, count * each, c.site);
    Cursor<2> at(sizes.loops, sizes.loops.dims);
    for (Index i = 0; i < count; ++i, at.next()) {
      const W* dc = g->as<const W>() + i * sizes.m * sizes.n;
      const W* factor = other->as<const W>() + at[1 - k];
      if (k == 0) multiply_into<D, Transpose::nt>(*out, i * each, sizes.m, sizes.k, sizes.n, dc, factor, c.site);
      if (k == 1) multiply_into<D, Transpose::tn>(*out, i * each, sizes.k, sizes.n, sizes.m, factor, dc, c.site);
    }
    // The batches, with the matrices as one dimension.
    Box all{sizes.dims + 1};
    Box own{sizes.batch_dims[k] + 1};
    for (int d = 0; d < sizes.dims; ++d) all.extent[d] = g->box.extent[d];
    for (int d = 0; d < sizes.batch_dims[k]; ++d) own.extent[d] = boxes[k].extent[d];
    all.extent[sizes.dims] = own.extent[sizes.batch_dims[k]] = each;
    c.pass.give_piece(k, c.sum_to(out, all, own, c.site));
  }
}

// Uses: the table, the ids. `first` is the padding row.
template <Device D, std::floating_point W>
void embedding_gradient(const Operands<D, W>& c) {
  const Array g = c.gradient();
  const Array ids = c.pass.saved(1);
  const Array sum = c.pass.sum_so_far(0, dtype_of<W>);
  const Array table = sum ? sum : c.piece_for(0, g->mesh);
  if (!sum) fill_identity(*table, Reduction::sum);
  const Box& held = table->box;
  const Workspace workspace(g->rank(), 2 * ids->box.count * Index{sizeof(Index)}, c.site);
  with_integers(*ids, [&]<class Id>(Id /*type*/) {
    const RowSums<W, Id> sums{ids->box.count,      product(held.extent, 1, held.dims),
                              held.offset[0],      held.extent[0],
                              c.about.first,       g->as<const W>(),
                              ids->as<const Id>(), table->as<W>()};
    Kernels<D>::add_rows(g->rank().queue(), sums, reinterpret_cast<Index*>(workspace.data()));
  });
  if (!sum) c.pass.give_piece(0, table);
}

}  // namespace typeshard::detail::autograd
