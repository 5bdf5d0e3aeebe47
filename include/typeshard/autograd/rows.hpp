// The gradients of operations along a dimension. Where that is split, ranks exchange a few numbers for each row.
#pragma once

#include <concepts>

#include "typeshard/autograd/operands.hpp"
#include "typeshard/compute/rows.hpp"

namespace typeshard::detail::autograd {

// Dimensions [first, second) were summed, and divided by `number`.
template <Device D, std::floating_point W>
Array sum_gradient(const Operands<D, W>& c) {
  const Array g = c.gradient();
  Array out = c.piece_for(0, g->mesh);
  const Span span = span_of(out->box, static_cast<int>(c.about.first), static_cast<int>(c.about.second));
  c.template apply<Binary::multiply>(*out, beside(span), {nullptr, static_cast<W>(1 / c.about.number)}, c.of(g));
  return out;
}

// Uses: x, the result. Elements that tie share the gradient equally.
template <Device D, std::floating_point W>
Array extremum_gradient(const Operands<D, W>& c) {
  const auto begin = static_cast<int>(c.about.first);
  const auto end = static_cast<int>(c.about.second);
  const Array g = c.gradient();
  const Array x = c.reduced(c.saved(0), partial_axes(c.pass.layout(0)), c.site);
  const Array best = c.reduced(c.saved(1), partial_axes(c.pass.layout(1)), c.site);
  return c.to_winners(g, x, best, begin, end, axes_splitting(x->layout, dim_range(begin, end)), c.site);
}

// Uses: x, the result.
template <Device D, std::floating_point W>
Array softmax_gradient(const Operands<D, W>& c) {
  const auto dim = static_cast<int>(c.about.first);
  const Array g = c.gradient();
  const Array y = c.saved(1);
  Array out = c.template map<Binary::multiply>(g, y, c.site);
  const Array mean = c.total(out, dim, dim + 1, axes_splitting(y->layout, bit(dim)), c.site);
  c.template apply<Binary::subtract>(*out, beside(span_of(g->box, dim, dim + 1)), c.of(g), c.of(mean));
  c.template apply<Binary::multiply>(*out, dense_copy(g->box.count), c.of(out), c.of(y));
  return out;
}

// Uses: x, the weight, the bias. `first` says whether the rows were centred, and `number` is eps.
template <Device D, std::floating_point W>
void norm_gradient(const Operands<D, W>& c) {
  const Array g = c.gradient();
  c.give_summed(2, g);
  if (!c.pass.wants(0) && !c.pass.wants(1)) return;
  const Array x = c.take_saved(0);
  const Array weight = c.saved(1);
  const Array dx = c.pass.wants(0) ? c.like(*g, c.site) : Array();
  const Array products = c.pass.wants(1) ? c.over(x, c.site) : Array();
  compute::SplitRows split(*x, x->layout.dims - weight->layout.dims, c.site);
  const NormGradient<W> problem{split.rows(),
                                c.about.first != 0,
                                c.about.number,
                                x->as<const W>(),
                                weight->as<const W>(),
                                g->as<const W>(),
                                dx ? dx->as<W>() : nullptr,
                                products ? products->as<W>() : nullptr};
  Queue& queue = g->rank().queue();
  Kernels<D>::norm_sums(queue, problem, split.own<NormSums<W>>());
  Kernels<D>::norm_gradient(queue, problem, split.gather<NormSums<W>>());
  if (dx) c.pass.give_piece(0, dx);
  if (products) c.give_summed(1, products);
}

// Uses: x, the indices. `first` is the dimension.
template <Device D, std::floating_point W>
Array top_k_gradient(const Operands<D, W>& c) {
  const auto dim = static_cast<int>(c.about.first);
  const Array g = c.wide(c.pass.whole_gradient(), c.site);
  const Array indices = c.pass.saved(1);
  Array out = c.piece_for(0, g->mesh);
  fill_identity(*out, Reduction::sum);
  Kernels<D>::scatter(g->rank().queue(), span_of(out->box, dim, dim + 1), out->box.offset[dim], g->box.extent[dim],
                      out->as<W>(), g->as<const W>(), indices->as<const Index>());
  return out;
}

// Uses: the logits, the targets, and the two sets of statistics that the forward pass gathered.
template <Device D, std::floating_point W>
Array loss_gradient(const Operands<D, W>& c) {
  const Array g = c.wide(c.pass.whole_gradient(), c.site);
  const Array logits = c.take_saved(0);
  const Array targets = c.pass.saved(1);
  const Array sums = c.pass.saved(2);
  const Array losses = c.pass.saved(3);
  Array out = c.over(logits, c.site);
  const compute::SplitRows split(*logits, targets->layout.dims, c.site);
  with_integers(*targets, [&]<class Id>(Id /*type*/) {
    const LossGradient<W, Id> problem{split.rows(),
                                      c.about.first,
                                      c.about.number,
                                      compute::parts_in<LogitSums<W>>(*sums),
                                      compute::parts_in<LossSum>(*losses),
                                      g->as<const W>(),
                                      logits->as<const W>(),
                                      targets->as<const Id>(),
                                      out->as<W>()};
    Kernels<D>::loss_gradient(g->rank().queue(), problem);
  });
  return out;
}

}  // namespace typeshard::detail::autograd
