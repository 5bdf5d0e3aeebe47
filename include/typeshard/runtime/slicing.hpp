// Slices an operand to the placements that a kernel needs it in.
#pragma once

#include "typeshard/runtime/array.hpp"
#include "typeshard/sharding/redistribution.hpp"

namespace typeshard::detail {

// x in a layout that needs nothing from other ranks. It may share x's memory, so it must not become a result.
[[gnu::noinline]] inline Array fit(const Array& x, const Layout& layout, const CallSite& site) {
  if (layout == x->layout) return x;
  const Box box = own_box(x->mesh, layout);
  const bool is_counted = contributes(x->layout, layout, x->mesh.coordinate());
  const Copy loops = copy_between(x->box, box);
  if (is_counted && is_one_run(loops)) return alias(*x, x->mesh, layout, box, loops.offset[0]);
  Array result = allocate(x->mesh, layout, box, site);
  if (is_counted) {
    copy(*x, *result, loops);
  } else {
    fill_identity(*result, reduction_of(layout));
  }
  return result;
}

}  // namespace typeshard::detail
