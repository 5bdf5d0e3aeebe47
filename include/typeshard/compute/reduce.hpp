// Sums, means, maxima and minima of arrays. None communicates: reducing a split dimension leaves a Partial value.
#pragma once

#include "typeshard/compute/operands.hpp"

namespace typeshard::detail::compute {

template <Device D, Element T, rules::Reduce Op>
[[gnu::noinline]] Array reduce(const Array& x, int dim, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x}, site);
  Array y = allocate_result(rules::reduce(Op, x->layout, dim), mesh, site);
  const int begin = dim == all_dims ? 0 : rules::dim_in(x->layout, dim);
  const int end = dim == all_dims ? x->layout.dims : begin + 1;
  check_arguments(mesh, {argument_bits(begin), argument_bits(end)}, site);
  const Index* extents = x->box.extent;
  const Index divisor = Op == rules::Reduce::mean ? product(x->layout.extent, begin, end) : 1;
  Kernels<D>::template reduce<rules::reduction_for(Op)>(
      mesh.rank().queue(), product(extents, 0, begin), product(extents, begin, end), product(extents, end, x->box.dims),
      y->as<T>(), x->as<const T>(), static_cast<Wide<T>>(divisor));
  if (Tape* tape = recorder(mesh)) {
    constexpr bool is_sum = rules::reduction_for(Op) == Reduction::sum;
    constexpr Mask needed = is_sum ? 0 : always;
    constexpr auto operation = is_sum ? Derivative::Of::sum : Derivative::Of::extremum;
    tape->record(y, {{&x, needed}, {&y, needed}}, Derivative{operation, begin, end, static_cast<double>(divisor)},
                 site);
  }
  return y;
}

}  // namespace typeshard::detail::compute
