// Operations that rearrange an array's elements. They need no kernels, only the queue's copies.
#pragma once

#include <initializer_list>

#include "typeshard/compute/operands.hpp"
#include "typeshard/sharding/shapes.hpp"

namespace typeshard::detail::compute {

[[gnu::noinline]] inline Array reshape(const Array& x, const Extents& shape, Packed placements, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x}, site);
  const Layout layout = with_placements(with_shape(x->layout, x->layout.dtype, shape), placements);
  check_arguments(mesh, {mix_layout(0, layout)}, site);
  require(rules::reshape_to(x->layout, layout).status, mesh, site);
  return recorded(reinterpret(*x, mesh, layout, own_box(mesh, layout), site), x, {Derivative::Of::reshape}, site);
}

// Dimensions i and j exist.
[[gnu::noinline]] inline Array swap_dims(const Array& x, int i, int j, const CallSite& site) {
  const Layout layout = rules::transpose(x->layout, i, j).layout;
  const Box box = own_box(x->mesh, layout);
  const Strides to = row_major_strides(box);
  Strides from = row_major_strides(x->box);
  std::swap(from.at[i], from.at[j]);
  Copy loops;
  for (int d = 0; d < box.dims; ++d) loops.nest(box.extent[d], {from.at[d], to.at[d]});
  if (is_one_run(loops)) return reinterpret(*x, x->mesh, layout, box, site);
  Array y = allocate(x->mesh, layout, box, site);
  copy(*x, *y, loops);
  return y;
}

[[gnu::noinline]] inline Array transpose(const Array& x, int i, int j, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x}, site);
  require(rules::transpose(x->layout, i, j).status, mesh, site);
  i = rules::dim_in(x->layout, i);
  j = rules::dim_in(x->layout, j);
  check_arguments(mesh, {bit(i) | bit(j)}, site);
  return recorded(swap_dims(x, i, j, site), x, {Derivative::Of::transpose, i, j}, site);
}

[[gnu::noinline]] inline Array slice(const Array& x, int dim, Index start, Index length, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x}, site);
  check_arguments(mesh, {argument_bits(rules::dim_in(x->layout, dim)), argument_bits(start), argument_bits(length)},
                  site);
  Array y = allocate_result(rules::slice(x->layout, dim, start, length, true), mesh, site);
  Box window = y->box;
  window.offset[rules::dim_in(x->layout, dim)] = start;
  copy(*x, *y, copy_between(x->box, window));
  return recorded(std::move(y), x, {Derivative::Of::slice, rules::dim_in(x->layout, dim), start}, site);
}

// Null parts are left out, and come last.
[[gnu::noinline]] inline Array concat(const Array* const (&parts)[max_operands], int dim, const CallSite& site) {
  const DeviceMesh& mesh = enter({parts[0], parts[1], parts[2], parts[3]}, site);
  const Layout* layouts[max_operands] = {};
  for (int k = 0; k < max_operands && parts[k] != nullptr; ++k) layouts[k] = &(*parts[k])->layout;
  const Aligned aligned = rules::concat(layouts, dim);
  const Accepted accepted(aligned, mesh, site);
  Array y = accepted.result();
  const int d = rules::dim_in(y->layout, dim);
  check_arguments(mesh, {argument_bits(d)}, site);
  Index start = 0;
  Array fitted[max_operands];
  for (int k = 0; k < aligned.pattern.count; ++k) {
    const Array& part = fitted[k] = accepted.operand(k, *parts[k]);
    Box window = part->box;
    window.offset[d] = start;
    copy(*part, *y, copy_between(window, y->box));
    start += window.extent[d];
  }
  if (Tape* tape = recorder(mesh)) {
    const auto use = [&](int k) { return Use{parts[k], 0, fitted[k].get()}; };
    tape->record(y, {use(0), use(1), use(2), use(3)}, Derivative{Derivative::Of::concat, d, aligned.pattern.count},
                 site);
  }
  return y;
}

struct PartList {
  const Array* const* at;
  Index count;
};

// A rule and a step of the tape take few operands, so longer lists are joined as a tree.
[[gnu::noinline]] inline Array concat_all(PartList parts, int dim, const CallSite& site) {
  const Array* branches[max_operands] = {};
  Array joined[max_operands];
  for (int k = 0; k < max_operands; ++k) {
    const Range range = piece_of({0, parts.count}, max_operands, k);
    if (range.extent > 1) joined[k] = concat_all({parts.at + range.offset, range.extent}, dim, site);
    if (range.extent > 0) branches[k] = range.extent > 1 ? &joined[k] : parts.at[range.offset];
  }
  return concat(branches, dim, site);
}

}  // namespace typeshard::detail::compute
