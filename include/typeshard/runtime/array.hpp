// A tensor without its type: the handle that all code below the typed front works on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "typeshard/core/element.hpp"
#include "typeshard/core/ref.hpp"
#include "typeshard/layout/box.hpp"
#include "typeshard/layout/view.hpp"
#include "typeshard/runtime/rank.hpp"
#include "typeshard/sharding/errors.hpp"

namespace typeshard::detail {

// Tells the grad nodes that saved an array's value that it has been written since.
struct VersionGuard : Counted {
  bool is_modified = false;
};

// What the copies of one handle share.
struct TensorImpl : Counted {
  TensorImpl(const DeviceMesh& on, const Layout& type, const Box& piece, Ref<Storage> memory, std::byte* first)
      : mesh(on), layout(type), box(piece), storage(std::move(memory)), data(first) {}

  // Without storage, an array may have outlived its rank.
  static void dispose(TensorImpl* node) noexcept {
    Memory* home = node->storage && node->storage->home.is_kept_here() ? &node->storage->home : nullptr;
    node->~TensorImpl();
    if (home != nullptr) return home->spare_nodes().give(node);
    ::operator delete(node);
  }

  Rank& rank() const { return mesh.rank(); }
  Index element_size() const { return size_of(layout.dtype); }
  Index bytes() const { return box.count * element_size(); }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  const DeviceMesh& mesh;
  Layout layout;
  Box box;
  Ref<Storage> storage;
  std::byte* data;
  // Numbers the rank's arrays.
  Index serial = rank().count_array();
  // Counts the writes.
  Index version = 0;
  Ref<VersionGuard> version_guard;
  // The grad node that receives its gradient, if it is tracked.
  Ref<Erased> origin;
  bool is_gradient = false;
  // By redistribute_into.
  bool is_overwritten = false;
  // From freeze() until requires_grad().
  bool is_frozen = false;
  bool runs_check = true;
  // Since an optimizer last compared its replicas.
  bool is_newly_exposed = false;
  // The `HeldHandle` that lists of parameters share, while there is one.
  Counted* held = nullptr;

  Lineage lineage;
  // The call that gave its user a pointer to write through at any time, if one has.
  CallSite exposed_by{};
  // Of the replicated data that `lineage` stands for; 0 for borrowed memory, which has only its contents to go by.
  Digest digest_when_exposed = 0;
  bool is_watched() const { return exposed_by.operation != nullptr && runs_check; }
  // Once a view has been asked for. It is one of the holders of `storage`.
  Ref<ViewedMemory> views;

  // A parameter under FSDP has no memory between its uses. For each, it is gathered from one version of its shard.
  const TensorImpl* shard = nullptr;
  // If it borrows a view of another tensor. Its storage keeps this alive.
  const ViewedMemory* lent_view = nullptr;
  // If it borrows memory that is not dense, which only redistribution reads and writes. Its storage owns them.
  const Strides* strides = nullptr;

  bool is_away() const {
    return shard != nullptr ? !storage || shard->version != version : lent_view != nullptr && lent_view->is_stale;
  }
};

using Array = Ref<TensorImpl>;

[[noreturn]] TYPESHARD_COLD inline void fail_as_empty(const CallSite& site) {
  fail(site, {"an empty tensor handle was used: it was never assigned, or has been moved from"});
}

[[noreturn]] TYPESHARD_COLD inline void fail_as_away(const TensorImpl& x, const CallSite& site) {
  fail_on(x.rank().index(), site,
          x.shard == nullptr
              ? "typeshard: the view that this tensor borrows is stale: its owner has been written since, and had to "
                "leave memory that other tensors share; borrow it again"
              : "typeshard: fully_shard has split this parameter; use it while a Gathered of its layer is in scope, "
                "one that began after the last optimizer step or load, and inside any function given to recompute");
}

// The way in for every handle that a user passes: to ask about it, and to use its data.
[[gnu::noinline]] inline TensorImpl& described(const Array& array, const CallSite& site) {
  if (!array) fail_as_empty(site);
  array->rank().require_current(site);
  return *array;
}

// For code that follows `strides`.
inline TensorImpl& usable_strided(const Array& array, const CallSite& site) {
  if (described(array, site).is_away()) fail_as_away(*array, site);
  return *array;
}

[[gnu::noinline]] inline TensorImpl& usable(const Array& array, const CallSite& site) {
  if (usable_strided(array, site).strides == nullptr) return *array;
  fail_on(array->rank().index(), site,
          "typeshard: the tensor borrows strided memory, which can only be redistributed or gathered; clone it first",
          "");
}

[[noreturn]] TYPESHARD_COLD inline void refuse_meshes(const DeviceMesh& a, const DeviceMesh& b, const CallSite& site) {
  fail_on(a.rank().index(), site, rule::different_meshes.text,
          join({"mesh ", a.describe(), "; other mesh ", b.describe(),
                &a.rank() == &b.rank() ? "" : ", of another launch"}));
}

[[gnu::noinline]] inline Ref<Storage> make_storage(Rank& rank, Index bytes, const CallSite& site) {
  return rank.make_storage(bytes, site);
}

inline Array new_array(const DeviceMesh& mesh, const Layout& layout, const Box& box, Ref<Storage> storage,
                       std::byte* data) {
  void* room = mesh.rank().spare_nodes().take(sizeof(TensorImpl));
  return Array(new (room) TensorImpl(mesh, layout, box, std::move(storage), data));
}

// Uninitialised.
[[gnu::noinline]] inline Array allocate(const DeviceMesh& mesh, const Layout& layout, const Box& box,
                                        const CallSite& site) {
  Ref<Storage> storage = mesh.rank().make_storage(box.count * size_of(layout.dtype), site);
  std::byte* data = storage->block.data;
  return new_array(mesh, layout, box, std::move(storage), data);
}

// An output that gets its memory later, from `materialize` or `share_memory`.
[[gnu::noinline]] inline Array unallocated(const DeviceMesh& mesh, const Layout& layout, const Box& box) {
  return new_array(mesh, layout, box, {}, nullptr);
}

[[gnu::noinline]] inline void materialize(TensorImpl& x, const CallSite& site) {
  x.storage = x.rank().make_storage(x.bytes(), site);
  x.data = x.storage->block.data;
}

[[gnu::noinline]] inline Box own_box(const DeviceMesh& mesh, const Layout& layout) {
  return box_of(layout, mesh.coordinate());
}

inline Array allocate(const DeviceMesh& mesh, const Layout& layout, const CallSite& site) {
  return allocate(mesh, layout, own_box(mesh, layout), site);
}

[[gnu::noinline]] inline Array allocate_flat(const DeviceMesh& mesh, DType type, Index count, const CallSite& site) {
  const Layout flat{type, 1, 0, {count}};
  return allocate(mesh, flat, whole_box(flat), site);
}

// Part of x's memory under another layout, for the length of one operation.
[[gnu::noinline]] inline Array alias(const TensorImpl& x, const DeviceMesh& mesh, const Layout& layout, const Box& box,
                                     Index first = 0) {
  Array part = new_array(mesh, layout, box, x.storage, x.data + first * x.element_size());
  if (x.is_watched()) part->exposed_by = x.exposed_by;
  return part;
}

inline void label(const TensorImpl& x, Holding kind) { x.rank().queue().label(x.data, kind); }

inline void copy(const TensorImpl& from, const TensorImpl& to, const Copy& loops) {
  from.rank().queue().copy(loops, from.element_size(), from.data, to.data);
}

[[gnu::noinline]] inline Array duplicate(const TensorImpl& x, const DeviceMesh& mesh, const Layout& layout,
                                         const Box& box, const CallSite& site) {
  Array result = allocate(mesh, layout, box, site);
  copy(x, *result, x.strides != nullptr ? copy_between(x.box, x.box, x.strides) : dense_copy(box.count));
  return result;
}

// x's piece in dense memory, for the length of one operation.
inline Array contiguous(const Array& x, const CallSite& site) {
  if (usable_strided(x, site).strides == nullptr) return x;
  return duplicate(*x, x->mesh, x->layout, x->box, site);
}

// x's piece as a separate value. The memory is shared until either side asks to write it.
inline Array reinterpret(const TensorImpl& x, const DeviceMesh& mesh, const Layout& layout, const Box& box,
                         const CallSite& site) {
  return x.storage->access == Access::ours ? alias(x, mesh, layout, box) : duplicate(x, mesh, layout, box, site);
}

// The same for an output that has no memory yet.
[[gnu::noinline]] inline void share_memory(TensorImpl& out, const TensorImpl& x, const CallSite& site) {
  if (x.storage->access == Access::ours) {
    out.storage = x.storage;
    out.data = x.data;
  } else {
    materialize(out, site);
    copy(x, out, dense_copy(out.box.count));
  }
}

// x's piece for later, safe from writes through a pointer that its user holds.
inline Array snapshot(const TensorImpl& x, const CallSite& site) {
  return x.is_watched() || x.strides != nullptr ? duplicate(x, x.mesh, x.layout, x.box, site)
                                                : alias(x, x.mesh, x.layout, x.box);
}

// Makes x the only tensor that a write to its memory changes.
[[gnu::noinline]] inline void prepare_write(TensorImpl& x, const CallSite& site) {
  if (x.shard != nullptr) {
    fail_on(x.rank().index(), site,
            "typeshard: a gathered parameter is a copy, so a write to it would be lost; write it before fully_shard");
  }
  if (x.storage->access == Access::read_only) {
    fail_on(x.rank().index(), site, "typeshard: the tensor borrows const memory; borrow a mutable view, or clone it");
  }
  x.rank().transport().wait(x.storage->reader);
  ++x.version;
  if (x.version_guard) std::exchange(x.version_guard, {})->is_modified = true;
  if (x.storage->access != Access::ours || !x.storage->is_shared(x.views ? 2 : 1)) return;
  const Array own = duplicate(x, x.mesh, x.layout, x.box, site);
  if (x.views) std::exchange(x.views, {})->is_stale = true;
  x.storage = own->storage;
  x.data = own->data;
}

[[gnu::noinline]] inline Ref<ViewedMemory> viewed_memory(TensorImpl& x) {
  struct Held final : ViewedMemory {
    explicit Held(Ref<Storage> memory) : storage(std::move(memory)) {}
    Ref<Storage> storage;
  };
  if (!x.views) x.views = Ref<ViewedMemory>(new Held(x.storage));
  return x.views;
}

// The encoding of the value that a reduction ignores.
constexpr std::uint64_t identity_bits(DType type, Reduction reduction) {
  if (reduction == Reduction::sum) return 0;
  return reduction == Reduction::max ? number_type(type).lowest : number_type(type).highest;
}

inline void fill_identity(const TensorImpl& x, Reduction reduction) {
  x.rank().queue().fill(x.data, x.box.count, x.element_size(), identity_bits(x.layout.dtype, reduction));
}

}  // namespace typeshard::detail
