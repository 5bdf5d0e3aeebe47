// Brings data into arrays and out of them, and moves arrays between layouts, with the checks that users' calls need.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/core/fixed_array.hpp"
#include "typeshard/plan/placements.hpp"
#include "typeshard/runtime/entry.hpp"
#include "typeshard/runtime/redistribute.hpp"
#include "typeshard/runtime/tape.hpp"
#include "typeshard/runtime/trace.hpp"

namespace typeshard::detail {

// A tensor that is about to be made.
struct Blueprint {
  const Arrangement& mesh;
  DType dtype;
  const Extents& shape;
  Packed placements;
};

TYPESHARD_LEAN inline Layout checked_layout(const Blueprint& plan, const Site& site) {
  plan.mesh.rank().require_current(site);
  const Layout layout = with_placements(with_shape(plan.mesh.grid().layout, plan.dtype, plan.shape), plan.placements);
  if (plan.mesh.rank().checks()) verify_sizes(plan.mesh, layout, site);
  return layout;
}

inline Array finished(Array array, const Site& site) {
  if (array->rank().checks()) verify_replicas(*array, site);
  return array;
}

[[gnu::noinline]] inline Array make_zeros(const Blueprint& plan, const Site& site) {
  const Traced traced = operation_span(site);
  Array array = allocate(plan.mesh, checked_layout(plan, site), site);
  fill_identity(*array, Reduction::sum);
  return array;
}

// Writes the elements of a box, which is not empty, to dense host memory.
struct Filler {
  void (*fill)(const void* source, const Box& box, std::byte* host);
  const void* source;
};

TYPESHARD_LEAN inline Array make_filled(const Blueprint& plan, Filler filler, const Site& site) {
  const Traced traced = operation_span(site);
  Array array = allocate(plan.mesh, checked_layout(plan, site), site);
  Queue& queue = plan.mesh.rank().queue();
  if (array->box.count > 0 && queue.holds_data()) {
    const FixedArray<std::byte> staging(queue.is_host() ? 0 : to_size(array->bytes()));
    filler.fill(filler.source, array->box, queue.is_host() ? array->data : staging.begin());
    if (!queue.is_host())
      queue.upload(dense_copy(array->box.count), array->element_size(), staging.begin(), array->data);
  }
  return finished(std::move(array), site);
}

// A view, without its type.
struct Foreign {
  const void* data;
  const Extents& shape;
  bool on_host;

  const std::byte* bytes(const Arrangement& mesh, const Site& site) const {
    if (data == nullptr && product(shape.at, 0, shape.dims) > 0) {
      fail_on(mesh.rank().index(), site, "typeshard: a view of one or more elements has a null pointer", "");
    }
    return static_cast<const std::byte*>(data);
  }
};

inline Array copy_in(Array array, const Foreign& view, const Copy& loops, const Site& site) {
  Queue& queue = array->rank().queue();
  (queue.*(view.on_host ? &Queue::upload : &Queue::copy))(loops, array->element_size(), view.bytes(array->mesh, site),
                                                          array->data);
  return finished(std::move(array), site);
}

[[gnu::noinline]] inline Array make_from_whole(const Blueprint& plan, const Foreign& whole, const Site& site) {
  const Traced traced = operation_span(site);
  Array array = allocate(plan.mesh, checked_layout(plan, site), site);
  const Copy loops = copy_between(whole_box(array->layout), array->box);
  return copy_in(std::move(array), whole, loops, site);
}

inline Box checked_piece(const Arrangement& mesh, const Layout& layout, const Index* given, const Site& site) {
  const Box box = own_box(mesh, layout);
  require(rules::piece_on_this_rank(layout, box, given), mesh, site);
  return box;
}

[[gnu::noinline]] inline Array make_from_piece(const Blueprint& plan, const Foreign& piece, const Site& site) {
  const Traced traced = operation_span(site);
  const Layout layout = checked_layout(plan, site);
  const Box box = checked_piece(plan.mesh, layout, piece.shape.at, site);
  return copy_in(allocate(plan.mesh, layout, box, site), piece, dense_copy(box.count), site);
}

[[gnu::noinline]] inline Array make_from_local(const Blueprint& plan, const Array& local, const Site& site) {
  const Layout layout = checked_layout(plan, site);
  const Node& piece = usable(local, site);
  if (&piece.rank() != &plan.mesh.rank()) refuse_meshes(plan.mesh, piece.mesh, site);
  Array x = reinterpret(piece, plan.mesh, layout, checked_piece(plan.mesh, layout, piece.layout.extent, site), site);
  if (Tape* tape = recorder(plan.mesh)) {
    const Use use{&local, reduction_of(layout) == Reduction::sum ? 0 : always};
    tape->record(x, {use}, Derivative{Derivative::Of::from_local}, site);
  }
  return finished(std::move(x), site);
}

[[gnu::noinline]] inline Array make_borrowed(const Blueprint& plan, const Foreign& piece, Access access,
                                             const Site& site) {
  const Layout layout = checked_layout(plan, site);
  const Box box = checked_piece(plan.mesh, layout, piece.shape.at, site);
  auto* data = const_cast<std::byte*>(piece.bytes(plan.mesh, site));  // `access` guards it
  // Replicas are compared when they are used, since this may be a buffer for a result.
  return borrowed(plan.mesh, layout, box, data, access);
}

[[gnu::noinline]] inline Array piece_as_local(const Array& x, const Site& site) {
  const Node& node = usable(x, site);
  const Layout layout = local_layout(node.layout.dtype, node.box);
  return recorded(reinterpret(node, node.rank().alone(), layout, whole_box(layout), site), x,
                  {Derivative::Of::to_local}, site);
}

[[gnu::noinline]] inline Array make_clone(const Array& x, const Site& site) {
  const Traced traced = operation_span(site);
  const Node& node = usable(x, site);
  return recorded(duplicate(node, node.mesh, node.layout, node.box, site), x, {Derivative::Of::move}, site);
}

[[gnu::noinline]] inline Node& exposed(const Array& x, const Site& site) {
  Node& node = usable(x, site);
  prepare_write(node, site);
  node.storage->access = Access::exposed;
  return node;
}

inline Layout replicated_over(const Layout& x, const Arrangement& mesh) {
  return with_shape(mesh.grid().layout, x.dtype, extents_of(x));
}

// Onto `target`, or x's own mesh if that is null.
[[gnu::noinline]] inline Flight start_move(const Array& x, const Arrangement* target, Packed placements,
                                           Combine combine, Overlap overlap, const Site& site) {
  const Arrangement& source = enter({&x}, site);
  const Arrangement& mesh = target != nullptr ? *target : source;
  if (&mesh.rank() != &source.rank()) refuse_meshes(source, mesh, site);
  const Layout to = with_placements(target != nullptr ? replicated_over(x->layout, mesh) : x->layout, placements);
  // Copies of a smaller mesh that join into a larger one claim to hold the same tensor.
  if (mesh.rank().checks() && mesh.size() > source.size()) verify_sizes(mesh, to, site);
  Flight flight(*x, {mesh, to, combine, 0, true}, nullptr, overlap, site);
  if (Tape* tape = recorder(mesh)) tape->record(flight.result(), {{&x}}, Derivative{Derivative::Of::move}, site);
  return flight;
}

[[gnu::noinline]] inline Array move_now(const Array& x, const Arrangement* target, Packed placements, Combine combine,
                                        const Site& site) {
  Traced traced = operation_span(site);
  Array y = start_move(x, target, placements, combine, Overlap::none, site).wait(site);
  trace_result(traced, y.get());
  return y;
}

[[gnu::noinline]] inline void move_into(const Array& out, const Array& x, Combine combine, const Site& site) {
  const Traced traced = operation_span(site);
  const Arrangement& mesh = enter({&x}, site);
  Node& target = usable(out, site);
  if (&target.mesh != &mesh) refuse_meshes(target.mesh, mesh, site);
  require(rules::same_tensor(target.layout, x->layout), mesh, site);
  if (&target == x.get()) return;
  prepare_write(target, site);
  move_to(*x, {mesh, target.layout, combine}, site, &out);
  if (Tape* tape = recorder(mesh)) tape->overwritten(target, x, site);
}

// `host` has room for the whole tensor.
TYPESHARD_LEAN inline void gather_whole(const Array& x, void* host, Combine combine, const Site& site) {
  const Traced traced = operation_span(site);
  const Arrangement& mesh = enter({&x}, site);
  const Layout whole = with_placements(x->layout, {});
  Queue& queue = mesh.rank().queue();
  auto* bytes = static_cast<std::byte*>(host);
  if (queue.is_host()) {
    const Array out(new Node(mesh, whole, whole_box(whole), {}, bytes));
    move_to(*x, {mesh, whole, combine}, site, &out);
  } else {
    const Array gathered = move_to(*x, {mesh, whole, combine}, site);
    queue.download(gathered->data, bytes, gathered->bytes());
  }
}

}  // namespace typeshard::detail
