// Slices a piece: to the placements that a kernel needs it in, or into blocks.
#pragma once

#include "typeshard/runtime/redistribute.hpp"
#include "typeshard/sharding/redistribution.hpp"

namespace typeshard::detail {

// The piece of a quantised tensor, which is not stored as elements.
struct PackedPiece : Erased {
  virtual Array sliced(const TensorImpl& x, const Layout& to, const CallSite& site) const = 0;
};

// x in a layout that needs nothing from other ranks, except in reproducible mode. It may share x's memory, so it must
// not become a result.
[[gnu::noinline]] inline Array fit(const Array& x, const Layout& layout, const CallSite& site) {
  if (layout == x->layout) return x;
  if (x->storage && x->storage->access == Access::packed)
    return static_cast<const PackedPiece&>(*x->storage->external_owner).sliced(*x, layout, site);
  if (x->rank().reproducible() != nullptr && communicates(x->layout, layout))
    return move_to(*x, {x->mesh, layout}, site);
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

// Memory for a block of x's piece: x's own, if the block is contiguous there. The block keeps x's layout.
[[gnu::noinline]] inline Array room_for_block(const TensorImpl& x, const Box& box, const CallSite& site) {
  const Copy loops = copy_between(x.box, box);
  return is_one_run(loops) ? alias(x, x.mesh, x.layout, box, loops.offset[0]) : allocate(x.mesh, x.layout, box, site);
}

// The same, with the block's values.
[[gnu::noinline]] inline Array block_of(const TensorImpl& x, const Box& box, const CallSite& site) {
  Array block = room_for_block(x, box, site);
  if (block->storage.get() != x.storage.get()) copy(x, *block, copy_between(x.box, box));
  return block;
}

// Writes a block into x's piece, unless it lies there.
inline void store_block(const TensorImpl& block, const TensorImpl& x) {
  if (block.storage.get() != x.storage.get()) copy(block, x, copy_between(block.box, x.box));
}

}  // namespace typeshard::detail
