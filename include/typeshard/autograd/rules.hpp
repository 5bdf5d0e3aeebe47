// Finds the gradient rule of each core operation. Those that only move elements need no arithmetic, and are here.
#pragma once

#include <concepts>

#include "typeshard/autograd/elementwise.hpp"
#include "typeshard/autograd/products.hpp"
#include "typeshard/autograd/rows.hpp"
#include "typeshard/compute/shapes.hpp"

namespace typeshard::detail::autograd {

// `first` is the dimension, and `second` the start.
inline Array slice_gradient(BackwardContext& pass, const Derivative& about) {
  const Array g = pass.gradient();
  Array out = pass.blank(0);
  fill_identity(*out, Reduction::sum);
  Box window = g->box;
  window.offset[about.first] = about.second;
  copy(*g, *out, copy_between(window, out->box));
  return out;
}

// Uses: the `second` parts, joined along dimension `first`.
inline void concat_gradient(BackwardContext& pass, const Derivative& about) {
  const Array g = pass.gradient();
  Index start = 0;
  for (int k = 0; k < about.second; start += pass.layout(k++).extent[about.first]) {
    if (!pass.wants(k)) continue;
    const Array out = pass.blank(k);
    Box window = out->box;
    window.offset[about.first] = start;
    copy(*g, *out, copy_between(g->box, window));
    pass.give(k, out);
  }
}

template <Device D, std::floating_point W>
void differentiate(BackwardContext& pass, const Derivative& about) {
  using Of = Derivative::Of;
  const Operands<D, W> c{{}, pass, about};
  Array piece;
  // clang-format off
  switch (about.operation) {
    case Of::concat: return concat_gradient(pass, about);
    case Of::binary: return binary_gradient(c);
    case Of::where: return where_gradient(c);
    case Of::linear: return linear_gradient(c);
    case Of::matmul: return matmul_gradient(c);
    case Of::norm: return norm_gradient(c);
    case Of::embedding: return embedding_gradient(c);
    case Of::slice: piece = slice_gradient(pass, about); break;
    case Of::unary: piece = unary_gradient(c); break;
    case Of::swiglu: piece = swiglu_gradient(c); break;
    case Of::dropout: piece = dropout_gradient(c); break;
    case Of::sum: piece = sum_gradient(c); break;
    case Of::extremum: piece = extremum_gradient(c); break;
    case Of::softmax: piece = softmax_gradient(c); break;
    case Of::top_k: piece = top_k_gradient(c); break;
    case Of::cross_entropy: piece = loss_gradient(c); break;
    case Of::transpose:
      piece = compute::swap_dims(pass.gradient(), static_cast<int>(about.first), static_cast<int>(about.second), c.site);
      break;
    // A reshape or a cast.
    default: piece = pass.gradient();
  }
  // clang-format on
  pass.give_piece(0, piece);
}

template <Device D, std::floating_point W>
inline constexpr GradKernels calculus_for{
    Arithmetic<D, W>::convert,          Arithmetic<D, W>::add, Arithmetic<D, W>::scale, Arithmetic<D, W>::combine,
    Arithmetic<D, W>::to_winning_terms, differentiate<D, W>};

}  // namespace typeshard::detail::autograd
