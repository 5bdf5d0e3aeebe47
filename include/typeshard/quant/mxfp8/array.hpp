// Arrays of MXFP8 blocks: their memory, and how they move.
//
// Such an array has the layout and the box of the values that it stands for, so that every rule and check applies to
// it. Only its box's `count` differs: that measures its memory, which keeps code that reads `bytes()` inside it. No
// such array is ever written again, so results may share its memory.
#pragma once

#include "typeshard/core/trace.hpp"
#include "typeshard/quant/mxfp8/rules.hpp"
#include "typeshard/runtime/data.hpp"
#include "typeshard/tensor/mesh.hpp"

namespace typeshard::detail::mx {

constexpr Index blocks_in(const Box& box) { return product(box.extent, 0, box.dims) / block_values; }

// Over the memory of x from block `first` on.
inline Array view_blocks(const TensorImpl& x, const DeviceMesh& mesh, const Layout& layout, Box box, Index first = 0) {
  box.count = blocks_in(box) * block_bytes / size_of(layout.dtype);
  void* node = mesh.rank().spare_nodes().take(sizeof(TensorImpl));
  return Array(new (node) TensorImpl(mesh, layout, box, x.storage, x.data + first * block_bytes));
}

// Uninitialised. Kernels may read the whole of any word that holds part of a block.
[[gnu::noinline]] inline Array allocate_blocks(const DeviceMesh& mesh, const Layout& layout, const Box& box,
                                               const CallSite& site) {
  const Array memory = allocate_bytes(mesh, ceil_div(blocks_in(box) * block_bytes, 4) * 4, site);
  return view_blocks(*memory, mesh, layout, box);
}

// [..., blocks, 32] as the bytes that it occupies. The planner has no type of one byte, and takes them for words.
constexpr Layout as_bytes(Layout layout) {
  layout.dtype = DType::u32;
  layout.extent[layout.dims - 1] = block_bytes;
  return layout;
}

// `to` has x's shape. Neither is Partial, so it takes one transfer at most, and none if the piece is only sliced.
[[gnu::noinline]] inline Array move_blocks(const TensorImpl& x, const DeviceMesh& mesh, const Layout& to,
                                           const CallSite& site) {
  Rank& rank = x.rank();
  const Schedule& schedule = rank.schedules().find(x.mesh, as_bytes(x.layout), mesh, as_bytes(to));
  const Box box = own_box(mesh, to);
  if (schedule.count() == 0) return view_blocks(x, mesh, to, box);

  Array result = allocate_blocks(mesh, to, box, site);
  Transfer transfer = schedule.stage(0).transfer;
  if (transfer.kind == Collective::none) {
    rank.queue().copy(transfer.own().incoming, 1, x.data, result->data);
    return result;
  }
  rank.traffic().collectives += 1;
  rank.traffic().bytes_received += schedule.stage(0).bytes_received / transfer.element_size;
  transfer.element_size = 1;
  transfer.signature = mix_text(transfer.signature, "mxfp8");
  const Workspace workspace(rank, rank.queue().is_host() ? 0 : rank.transport().scratch_bytes(transfer), site);
  Call call{&transfer, x.data, result->data, nullptr, transfer.signature, site, nullptr, workspace.data()};
  OpScope::sign(call, rank);
  rank.transport().wait(rank.transport().start(call, Overlap::none));
  return result;
}

// Onto `target`, or x's own mesh if that is null.
[[gnu::noinline]] inline Array redistribute_blocks(const Array& x, const DeviceMesh* target, Packed placements,
                                                   const CallSite& site) {
  const Traced traced = operation_span(site);
  const OpScope scope(described(x, site).rank(), site);
  const DeviceMesh& source = enter({&x}, site);
  const DeviceMesh& mesh = target != nullptr ? *target : source;
  if (&mesh.rank() != &source.rank()) refuse_meshes(source, mesh, site);
  const Layout to = with_placements(replicated_over(x->layout, mesh), placements);
  if (mesh.rank().checks() && mesh.size() > source.size()) verify_sizes(mesh, to, site);
  Array y = move_blocks(*x, mesh, to, site);
  scope.finish(*y);
  return y;
}

// x [..., K] as [..., K / 32, 32]. Where an axis cuts K into multiples of a block, the result lies on a view of x's
// mesh whose rule counts blocks.
[[gnu::noinline]] inline Array blocked(const Array& x, const CallSite& site) {
  const DeviceMesh* mesh = &usable(x, site).mesh;
  InferResult result = rules::in_blocks(x->layout);
  require(result.status, *mesh, site);
  for (int a = 0; a < x->layout.axes; ++a) {
    const Ref<SplitRule> split = shared_split(x->layout, a);
    if (!split || !has(axes_splitting(x->layout, bit(x->layout.dims - 1)), a)) continue;
    const Ref<SplitRule> in_blocks = split->in_units_of(block_values);
    if (in_blocks->digest == split->digest) continue;
    in_blocks->in_elements = split;
    in_blocks->digest = mix(in_blocks->digest, split->digest);
    append(in_blocks->text, {" in MXFP8 blocks"});
    mesh = &view_with(*mesh, a, in_blocks);
  }
  result.layout.splits = mesh->grid().layout.splits;
  require(rules::same_blocks(x->layout, result.layout), *mesh, site);
  return with_value_of(alias(*x, *mesh, result.layout, own_box(*mesh, result.layout)), x, nullptr, site);
}

// The way back, for blocks that have been quantised. The two must be split at the same values.
[[gnu::noinline]] inline Array unblocked(const Array& x, const CallSite& site) {
  const DeviceMesh* mesh = &usable(x, site).mesh;
  for (int a = 0; a < x->layout.axes; ++a) {
    const SplitRule* split = split_of(x->layout, a);
    if (split != nullptr && split->in_elements) mesh = &view_with(*mesh, a, split->in_elements);
  }
  Layout layout = rules::unblocked(x->layout);
  layout.splits = mesh->grid().layout.splits;
  require(rules::block_inputs(layout, layout.dims - 1), *mesh, site);
  require(rules::same_blocks(layout, x->layout), *mesh, site);
  return with_value_of(view_blocks(*x, *mesh, layout, own_box(*mesh, layout)), x, nullptr, site);
}

// x in a layout that needs nothing from other ranks, and without a copy where its blocks lie in one run.
inline Array fit_blocks(const Array& x, const Layout& layout, const CallSite& site) {
  if (layout == x->layout) return x;
  const Copy loops = copy_between(own_box(x->mesh, as_bytes(x->layout)), own_box(x->mesh, as_bytes(layout)));
  if (!is_one_run(loops)) return move_blocks(*x, x->mesh, layout, site);
  return view_blocks(*x, x->mesh, layout, own_box(x->mesh, layout), loops.offset[0] / block_bytes);
}

}  // namespace typeshard::detail::mx
