// Collectives with a root: scatter from one rank, gather to one, and broadcast of host memory.
#pragma once

#include <cstddef>
#include <string>

#include "typeshard/runtime/data.hpp"
#include "typeshard/runtime/neighbor_exchange.hpp"

namespace typeshard::detail {

// The coordinate of the mesh's rank number `root`.
TYPESHARD_COLD inline Coordinate checked_root(const DeviceMesh& mesh, Index root, const CallSite& site) {
  mesh.rank().require_current(site);
  if (root < 0 || root >= mesh.size()) {
    fail_on(mesh.rank().index(), site, "typeshard: the mesh has no such rank; they are numbered as mesh.rank() is",
            join({"given ", root, ", ranks ", mesh.size()}));
  }
  return coordinate_of(mesh.grid().layout.size, mesh.grid().layout.axes, root);
}

// Moves the pieces of `layout` out of the root's whole tensor, or into it. `whole` is host memory, and only the root's
// is used. A gather takes a replicated piece from the replica that has the root's coordinate.
TYPESHARD_COLD inline void exchange_with_root(const DeviceMesh& mesh, const Layout& layout, Index root, bool scatters,
                                              std::byte* whole, std::byte* piece, const Lineage& lineage,
                                              const CallSite& site, Digest type = 0) {
  const Coordinate center = checked_root(mesh, root, site);
  const Box all = whole_box(layout);
  const Mask replicas = scatters ? 0 : replica_axes(layout);
  MessageList list(mesh, bit(layout.axes) - 1);
  Index longest = 0;
  for (Index i = 0; i < mesh.size(); ++i) {
    const Coordinate at = coordinate_of(layout.size, layout.axes, i);
    if (index_in_group(layout, replicas, at) != index_in_group(layout, replicas, center)) continue;
    const Box box = box_of(layout, at);
    const Copy copy = scatters ? copy_between(all, box) : copy_between(box, all);
    if (mesh.index() == (scatters ? root : i)) list.send(scatters ? at : center, copy);
    if (mesh.index() == (scatters ? i : root)) list.receive(scatters ? center : at, copy);
    longest = max(longest, box.count);
  }
  Queue& queue = mesh.rank().queue();
  const bool stages = !queue.is_host() && mesh.index() == root && all.count > 0;
  const Array staged = allocate_flat(mesh, layout.dtype, stages ? all.count : 0, site);
  if (stages && scatters) queue.upload(dense_copy(all.count), staged->element_size(), whole, staged->data);
  std::byte* memory = queue.is_host() ? whole : staged->data;
  std::string arguments = join({"; root ", root});
  if (type != 0) append(arguments, {", C++ type with digest ", static_cast<Index>(type % 1000000)});
  const Digest purpose = mix_index(mix_text(type, site.operation), root);
  NeighborExchange(mesh.rank(), list.transfer(layout, purpose, longest, std::move(arguments)))
      .run(scatters ? memory : piece, scatters ? piece : memory, lineage, site);
  if (stages && !scatters) queue.download(staged->data, whole, staged->bytes());
}

// `count` is the number of elements that the root has.
[[gnu::noinline]] inline Array make_scattered(const TensorSpec& spec, const void* whole, Index count, Index root,
                                              const CallSite& site) {
  const Traced traced = operation_span(site);
  OpScope scope = scope_of(spec, site);
  Array x = allocate(spec.mesh, checked_layout(spec, site), site);
  if (const Index expected = whole_box(x->layout).count; spec.mesh.index() == root && count != expected) {
    fail_on(x->rank().index(), site,
            "typeshard: the data has another number of elements than the shape; pass the whole tensor, row-major",
            join({"given ", count, ", expected ", expected}));
  }
  auto* source = const_cast<std::byte*>(static_cast<const std::byte*>(whole));  // only read
  exchange_with_root(spec.mesh, x->layout, root, true, source, x->data, {}, site);
  scope.add_source_of_pieces(x->mesh, x->layout);
  return created(scope, std::move(x), site);
}

// On the root, `host` has room for the whole tensor. Partial terms are first reduce-scattered.
[[gnu::noinline]] inline void gather_to_root(const Array& given, void* host, Combine combine, Index root,
                                             const CallSite& site) {
  const Traced traced = operation_span(site);
  const OpScope scope(described(given, site).rank(), site);
  const DeviceMesh& mesh = enter_source(given, site);
  Array x = contiguous(given, site);
  if (const Mask pending = partial_axes(x->layout); pending != 0) {
    x = move_to(*x, {mesh, scatter_step(x->layout, replicated_on(x->layout, pending), pending).to, combine}, site);
  }
  exchange_with_root(mesh, x->layout, root, false, static_cast<std::byte*>(host), x->data, given->lineage, site);
}

// Overwrites `bytes` bytes of host memory with the root's. A dry run has no peers, and leaves them as they are.
[[gnu::noinline]] inline void broadcast_bytes(const DeviceMesh& mesh, void* data, Index bytes, Digest type, Index root,
                                              const CallSite& site) {
  checked_root(mesh, root, site);
  const Array copy = allocate(mesh, with_shape(mesh.grid().layout, DType::u8, {1, {bytes}}), site);
  auto* host = static_cast<std::byte*>(data);
  exchange_with_root(mesh, copy->layout, root, true, host, copy->data, {}, site, type);
  Queue& queue = mesh.rank().queue();
  if (mesh.index() != root && bytes > 0 && queue.holds_data()) queue.download(copy->data, host, bytes);
}

}  // namespace typeshard::detail
