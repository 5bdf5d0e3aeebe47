// Brings data into arrays and out of them, and moves arrays between layouts, with the checks that users' calls need.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/core/fixed_array.hpp"
#include "typeshard/runtime/entry.hpp"
#include "typeshard/runtime/redistribute.hpp"
#include "typeshard/runtime/tape.hpp"
#include "typeshard/runtime/trace.hpp"
#include "typeshard/sharding/placements.hpp"

namespace typeshard::detail {

// A tensor that is about to be made.
struct TensorSpec {
  const DeviceMesh& mesh;
  DType dtype;
  const Extents& shape;
  Packed placements;
};

// `has_terms` says that each rank would give a term of its own to a Partial value.
[[gnu::noinline]] inline Layout checked_layout(const TensorSpec& plan, const CallSite& site, bool has_terms = true) {
  plan.mesh.rank().require_current(site);
  const Layout layout = with_placements(with_shape(plan.mesh.grid().layout, plan.dtype, plan.shape), plan.placements);
  if (plan.mesh.rank().checks()) verify_sizes(plan.mesh, layout, site);
  if (has_terms) require_no_terms(plan.mesh.rank(), layout, site);
  return plan.mesh.rank().as_held(layout);
}

// An operation that makes a tensor from no other.
[[gnu::noinline]] inline OpScope scope_of(const TensorSpec& plan, const CallSite& site) {
  plan.mesh.rank().require_current(site);
  return {plan.mesh.rank(), site};
}

// Ends it. Not even its name counts, since ranks may come by the same tensor in different ways.
[[gnu::noinline]] inline Array created(OpScope& scope, Array array, const CallSite& site) {
  if (array->rank().checks() && array->exposed_by.operation == nullptr) verify_replicas(*array, site);
  scope.add_argument(mix_layout(0, array->layout));
  return finished(scope, std::move(array), site);
}

// The same for a tensor of which this rank has given its own piece. `on_host` is a copy of that, if one is at hand.
[[gnu::noinline]] inline Array created_from_piece(OpScope& scope, Array array, const void* on_host,
                                                  const CallSite& site) {
  const TensorImpl& x = *array;
  scope.add_source_of_pieces(x.mesh, x.layout);
  if (on_host != nullptr && x.box.count > 0 && scope.wants_data(x.layout)) {
    scope.add_data({&x.mesh, replica_axes(x.layout)}, hash_elements(x.layout.dtype, on_host, x.box.count), site);
  }
  return created(scope, std::move(array), site);
}

inline const void* if_on_host(const TensorImpl& x) { return x.rank().queue().is_host() ? x.data : nullptr; }

[[gnu::noinline]] inline Array make_zeros(const TensorSpec& plan, const CallSite& site) {
  const Traced traced = operation_span(site);
  OpScope scope = scope_of(plan, site);
  Array array = allocate(plan.mesh, checked_layout(plan, site, false), site);
  fill_identity(*array, Reduction::sum);
  return created_from_piece(scope, std::move(array), nullptr, site);
}

// Writes the elements of a box, which is not empty, to dense host memory.
struct Filler {
  void (*fill)(const void* source, const Box& box, std::byte* host);
  const void* source;
  // Of the stored tensor, if it reads one.
  const char* name = nullptr;
};

[[gnu::noinline]] inline Array make_filled(const TensorSpec& plan, Filler filler, const CallSite& site) {
  const Traced traced = operation_span(site);
  OpScope scope = scope_of(plan, site);
  if (filler.name != nullptr) scope.add_argument(mix_text(0, filler.name));
  Array array = allocate(plan.mesh, checked_layout(plan, site), site);
  Queue& queue = plan.mesh.rank().queue();
  if (array->box.count == 0 || !queue.holds_data()) return created_from_piece(scope, std::move(array), nullptr, site);
  const FixedArray<std::byte> staging(queue.is_host() ? 0 : to_size(array->bytes()));
  std::byte* host = queue.is_host() ? array->data : staging.begin();
  filler.fill(filler.source, array->box, host);
  if (!queue.is_host()) queue.upload(dense_copy(array->box.count), array->element_size(), host, array->data);
  return created_from_piece(scope, std::move(array), host, site);
}

// A view, without its type.
struct Foreign {
  const void* data;
  const Extents& shape;
  bool on_host;

  const std::byte* bytes(const DeviceMesh& mesh, const CallSite& site) const {
    if (data == nullptr && product(shape.at, 0, shape.dims) > 0) {
      fail_on(mesh.rank().index(), site, "typeshard: a view of one or more elements has a null pointer");
    }
    return static_cast<const std::byte*>(data);
  }
};

inline void copy_in(const TensorImpl& x, const Foreign& view, const Copy& loops, const CallSite& site) {
  Queue& queue = x.rank().queue();
  (queue.*(view.on_host ? &Queue::upload : &Queue::copy))(loops, x.element_size(), view.bytes(x.mesh, site), x.data);
}

[[gnu::noinline]] inline Array make_from_whole(const TensorSpec& plan, const Foreign& whole, const CallSite& site) {
  const Traced traced = operation_span(site);
  OpScope scope = scope_of(plan, site);
  Array array = allocate(plan.mesh, checked_layout(plan, site), site);
  const Box all = whole_box(array->layout);
  copy_in(*array, whole, copy_between(all, array->box), site);
  if (whole.on_host && scope.wants_data(with_placements(array->layout, {}))) {
    scope.add_data({&plan.mesh, ~Mask{0}}, hash_elements(plan.dtype, whole.data, all.count), site);
  }
  return created(scope, std::move(array), site);
}

inline Box checked_piece(const DeviceMesh& mesh, const Layout& layout, const Index* given, const CallSite& site) {
  const Box box = own_box(mesh, layout);
  require(rules::piece_on_this_rank(layout, box, given), mesh, site);
  return box;
}

[[gnu::noinline]] inline Array make_from_piece(const TensorSpec& plan, const Foreign& piece, const CallSite& site) {
  const Traced traced = operation_span(site);
  OpScope scope = scope_of(plan, site);
  const Layout layout = checked_layout(plan, site);
  Array array = allocate(plan.mesh, layout, checked_piece(plan.mesh, layout, piece.shape.at, site), site);
  copy_in(*array, piece, dense_copy(array->box.count), site);
  return created_from_piece(scope, std::move(array), piece.on_host ? piece.data : nullptr, site);
}

[[gnu::noinline]] inline Array make_from_local(const TensorSpec& plan, const Array& local, const CallSite& site) {
  OpScope scope = scope_of(plan, site);
  const Layout layout = checked_layout(plan, site);
  const TensorImpl& piece = usable(local, site);
  scope.add_operand(piece);
  if (&piece.rank() != &plan.mesh.rank()) refuse_meshes(plan.mesh, piece.mesh, site);
  Array x = reinterpret(piece, plan.mesh, layout, checked_piece(plan.mesh, layout, piece.layout.extent, site), site);
  record(*x, {&local, reduction_of(layout) == Reduction::sum ? 0 : always, nullptr, bit(0)}, from_local_backward, site);
  const void* on_host = if_on_host(*x);
  return created_from_piece(scope, std::move(x), on_host, site);
}

// Over memory that somebody else owns. Replicas are compared when they are used, since it may be a buffer for a result.
[[gnu::noinline]] inline Array borrowed(const DeviceMesh& mesh, const Layout& layout, const Box& box, std::byte* data,
                                        Access access, const CallSite& site) {
  OpScope scope(mesh.rank(), site);
  Array x = new_array(mesh, layout, box, mesh.rank().empty_storage(access), data);
  x->exposed_by = site;
  x->is_newly_exposed = true;
  return created_from_piece(scope, std::move(x), nullptr, site);
}

[[gnu::noinline]] inline Array make_borrowed(const TensorSpec& plan, const Foreign& piece, Access access,
                                             const Ref<ViewedMemory>& owner, const CallSite& site) {
  const Layout layout = checked_layout(plan, site);
  const Box box = checked_piece(plan.mesh, layout, piece.shape.at, site);
  auto* data = const_cast<std::byte*>(piece.bytes(plan.mesh, site));  // `access` guards it
  Array x = borrowed(plan.mesh, layout, box, data, access, site);
  if (owner) x->storage->external_owner = Ref<Erased>::share(*owner);
  x->lent_view = owner.get();
  return x;
}

// `y` has x's value, or this rank's piece of it. Without `gradient`, none flows back.
[[gnu::noinline]] inline Array with_value_of(Array y, const Array& x, const GradFn* gradient, const CallSite& site) {
  OpScope scope(y->rank(), site);
  scope.add_operand(*x);
  scope.finish(*y);
  if (gradient != nullptr) record(*y, {&x}, *gradient, site);
  return y;
}

[[gnu::noinline]] inline Array piece_as_local(const Array& x, const CallSite& site) {
  const TensorImpl& node = usable(x, site);
  const Layout layout = local_layout(node.layout.dtype, node.box);
  return with_value_of(reinterpret(node, node.rank().alone(), layout, whole_box(layout), site), x, &to_local_backward,
                       site);
}

[[gnu::noinline]] inline Array make_clone(const Array& x, const CallSite& site) {
  const Traced traced = operation_span(site);
  const TensorImpl& node = usable_strided(x, site);
  return with_value_of(duplicate(node, node.mesh, node.layout, node.box, site), x, &redistribute_backward, site);
}

[[gnu::noinline]] inline TensorImpl& exposed(const Array& x, const CallSite& site) {
  TensorImpl& node = usable(x, site);
  prepare_write(node, site);
  node.storage->access = Access::exposed;
  // So that a rank which changes nothing still agrees with those that have not called.
  if (node.exposed_by.operation == nullptr && has_replicas(node.layout) && node.rank().queue().is_host()) {
    node.digest_when_exposed = digest_of(node);
  }
  node.exposed_by = site;
  node.is_newly_exposed = true;
  return node;
}

inline Layout replicated_over(const Layout& x, const DeviceMesh& mesh) {
  return with_shape(mesh.grid().layout, x.dtype, extents_of(x));
}

// Copies of x's mesh have joined into y's, and may have been given different pieces. They are compared where y has
// replicas; if it has none, each copy gives only its own part.
TYPESHARD_COLD inline void add_data_of_copies(OpScope& scope, const TensorImpl& y) {
  if (y.rank().queue().is_host() && scope.wants_data(y.layout)) scope.add_data(y);
}

// Onto `target`, or x's own mesh if that is null.
[[gnu::noinline]] inline AsyncWork start_move(const Array& x, const DeviceMesh* target, Packed placements,
                                              Combine combine, Overlap overlap, const CallSite& site) {
  OpScope scope(described(x, site).rank(), site);
  const DeviceMesh& source = enter_source(x, site);
  const DeviceMesh& mesh = target != nullptr ? *target : source;
  if (&mesh.rank() != &source.rank()) refuse_meshes(source, mesh, site);
  const Layout to = mesh.rank().as_held(
      with_placements(target != nullptr ? replicated_over(x->layout, mesh) : x->layout, placements));
  // Copies of a smaller mesh that join into a larger one claim to hold the same tensor.
  if (mesh.rank().checks() && mesh.size() > source.size()) verify_sizes(mesh, to, site);
  AsyncWork work(*x, {mesh, to, combine, 0, true}, nullptr, overlap, site);
  if (mesh.size() > source.size()) add_data_of_copies(scope, *work.result());
  scope.finish(*work.result());
  record(*work.result(), {&x}, redistribute_backward, site);
  return work;
}

[[gnu::noinline]] inline Array move_now(const Array& x, const DeviceMesh* target, Packed placements, Combine combine,
                                        const CallSite& site) {
  Traced traced = operation_span(site);
  Array y = start_move(x, target, placements, combine, Overlap::none, site).wait(site);
  trace_result(traced, y.get());
  return y;
}

TYPESHARD_COLD inline bool has_same_ranks(const DeviceMesh& a, const DeviceMesh& b) {
  for (int axis = 0; axis < max_axes; ++axis) {
    if (a.grid().layout.size[axis] != b.grid().layout.size[axis]) return false;
  }
  return a.order() == b.order();
}

[[gnu::noinline]] inline void move_into(const Array& out, const Array& x, Combine combine, const CallSite& site) {
  const Traced traced = operation_span(site);
  const OpScope scope(described(x, site).rank(), site);
  const DeviceMesh& mesh = enter_source(x, site);
  TensorImpl& target = usable_strided(out, site);
  // Views that differ only in their splitting rules have the same ranks in the same places.
  if (&target.rank() != &mesh.rank() || (&target.mesh != &mesh && !has_same_ranks(target.mesh, mesh))) {
    refuse_meshes(target.mesh, mesh, site);
  }
  require(rules::same_tensor(target.layout, x->layout), mesh, site);
  if (&target == x.get()) return;
  prepare_write(target, site);
  if (target.strides == nullptr || follows_strides(*x, target.layout)) {
    move_to(*x, {target.mesh, target.layout, combine}, site, &out);
  } else {
    const Copy all = copy_between(target.box, target.box, nullptr, target.strides);
    copy(*move_to(*x, {target.mesh, target.layout, combine}, site), target, all);
  }
  scope.finish(target);
  target.is_overwritten = true;
  note_written(target);
  if (Tape* tape = recorder(mesh)) tape->overwritten(target, x, site);
}

// `host` has room for the whole tensor.
[[gnu::noinline]] inline void gather_whole(const Array& x, void* host, Combine combine, const CallSite& site) {
  const Traced traced = operation_span(site);
  const OpScope* outer = described(x, site).rank().op_scope();
  OpScope scope(x->rank(), site);
  // As part of another operation, such as `sample`, it compares that one's arguments too.
  if (outer != nullptr) scope.add_lineage(outer->lineage());
  const DeviceMesh& mesh = enter_source(x, site);
  const Layout whole = with_placements(x->layout, {});
  Queue& queue = mesh.rank().queue();
  auto* bytes = static_cast<std::byte*>(host);
  if (queue.is_host()) {
    const Array out(new TensorImpl(mesh, whole, whole_box(whole), {}, bytes));
    move_to(*x, {mesh, whole, combine}, site, &out);
  } else {
    const Array gathered = move_to(*x, {mesh, whole, combine}, site);
    queue.download(gathered->data, bytes, gathered->bytes());
  }
}

}  // namespace typeshard::detail
