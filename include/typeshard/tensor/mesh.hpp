// The typed mesh, and views of it.
#pragma once

#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "typeshard/runtime/launch.hpp"
#include "typeshard/runtime/rank.hpp"
#include "typeshard/tensor/infer.hpp"

namespace typeshard {
namespace detail {

// A braced list of axis sizes, or a container of them.
class Sizes {
 public:
  template <AnySize... S>
  Sizes(S... sizes) {
    (add(static_cast<Index>(sizes)), ...);
  }
  template <class Container>
    requires requires(const Container& sizes) { Index{} + *sizes.begin(); }
  Sizes(const Container& sizes) {
    for (const auto size : sizes) add(static_cast<Index>(size));
  }

  Grid applied_to(const Grid& declared, int rank, const CallSite& site) const {
    return sized_grid(declared, at_, count_, rank, site);
  }

 private:
  void add(Index size) {
    if (count_ < max_axes) at_[count_] = size;
    ++count_;
  }

  Index at_[max_axes] = {};
  int count_ = 0;
};

// Whether a mesh type can be made without a list of sizes.
template <AnyMesh M>
constexpr Status require_static_sizes() {
  const Layout& layout = MeshTraits<M>::grid.layout;
  if (!MeshTraits<M>::status.ok()) return already_refused;
  for (int a = 0; a < layout.axes; ++a) {
    if (layout.size[a] == dyn) return {rule::axis_sizes_needed, {{Label::axis, a}}};
  }
  return {};
}

inline Ref<SplitRule> shared_split(const Layout& layout, int axis) {
  SplitRule* split = split_of(layout, axis);
  return split != nullptr ? Ref<SplitRule>::share(*split) : Ref<SplitRule>();
}

inline const DeviceMesh& derive_view(const DeviceMesh& mesh, Grid grid, const SplitRules::List& kept, const int* axes) {
  const Ref<SplitRules> splits = SplitRules::of(kept);
  grid.layout.splits = splits.get();
  return mesh.rank().derive(mesh, grid, axes);
}

TYPESHARD_COLD inline const DeviceMesh& view_along(const DeviceMesh& mesh, Grid grid, const int* axes,
                                                   const CallSite& site) {
  mesh.rank().require_current(site);
  SplitRules::List kept;
  for (int a = 0; a < grid.layout.axes; ++a) {
    grid.layout.size[a] = mesh.grid().layout.size[axes[a]];
    kept[a] = shared_split(mesh.grid().layout, axes[a]);
  }
  return derive_view(mesh, grid, kept, axes);
}

TYPESHARD_COLD inline const DeviceMesh& view_with(const DeviceMesh& mesh, int axis, const Ref<SplitRule>& split) {
  SplitRules::List kept;
  for (int a = 0; a < max_axes; ++a) kept[a] = a == axis ? split : shared_split(mesh.grid().layout, a);
  return derive_view(mesh, mesh.grid(), kept, nullptr);
}

// The rule of the axis of `from` of which `axis` of `to` is a factor, if there is one.
inline Ref<SplitRule> inherited_split(const Layout& from, const Layout& to, int axis) {
  const Index stride = product(to.size, axis + 1, to.axes);
  for (int a = 0; a < from.axes && to.size[axis] > 1; ++a) {
    const Index inner = product(from.size, a + 1, from.axes);
    if (stride % inner != 0 || from.size[a] * inner % (to.size[axis] * stride) != 0) continue;
    if (const SplitRule* split = split_of(from, a)) return split->factor(stride / inner, to.size[axis]);
  }
  return {};
}

// `grid` is `declared` with every size known. An axis of a static size keeps the default rule, on which types rely.
TYPESHARD_COLD inline const DeviceMesh& view_as(const DeviceMesh& mesh, const Grid& declared, const Grid& grid,
                                                const CallSite& site) {
  mesh.rank().require_current(site);
  require(rules::rank_count(group_size(grid.layout, ~Mask{0}), mesh.size()), mesh, site);
  SplitRules::List kept;
  for (int a = 0; a < grid.layout.axes; ++a) {
    if (declared.layout.size[a] == dyn) kept[a] = inherited_split(mesh.grid().layout, grid.layout, a);
  }
  return derive_view(mesh, grid, kept, nullptr);
}

// The part of a mesh that does not depend on its type. A mesh is never empty, so it has no moves.
class MeshHandle {
 public:
  explicit MeshHandle(const DeviceMesh& mesh) : owner_(Ref<Rank>::share(mesh.rank())), mesh_(&mesh) {}
  [[gnu::noinline]] MeshHandle(const MeshHandle&) = default;
  MeshHandle& operator=(const MeshHandle&) = default;
  ~MeshHandle() = default;

  /// This rank's number in this mesh, row-major over its axes.
  int rank() const { return static_cast<int>(mesh_->index()); }

  /// Whether the launch has `LaunchOptions::reproducible`.
  bool is_reproducible() const { return owner_->reproducible() != nullptr; }

  /// This rank's totals since the launch began, over all views of the mesh.
  Traffic traffic() const { return owner_->traffic(); }
  MemoryUse memory() const { return owner_->memory(); }

  /// Takes this rank's tensor memory from `allocator` from now on, with no pool in between; null restores the pool.
  void set_allocator(std::shared_ptr<Allocator> allocator, SourceLocation where = {}) const {
    owner_->require_current({"set_allocator", where});
    owner_->set_allocator(std::move(allocator));
  }

  /// Whether these are the same ranks, arranged and splitting alike.
  friend bool operator==(const MeshHandle& a, const MeshHandle& b) { return a.mesh_ == b.mesh_; }

 private:
  friend const DeviceMesh& device_mesh_of(const MeshHandle& handle) { return *handle.mesh_; }
  // Throws unless this is the rank's own thread.
  friend Rank& current_rank(const MeshHandle& mesh, const CallSite& site) {
    mesh.owner_->require_current(site);
    return *mesh.owner_;
  }

  Ref<Rank> owner_;
  const DeviceMesh* mesh_;
};

}  // namespace detail

namespace op {

/// Mesh.
struct mesh {
  template <AnyMesh M>
  static constexpr InferResult infer() {
    return MeshTraits<M>::status;
  }
};

/// Mesh. Naming each of these axes of it, as `submesh` and `mesh.size` do.
template <class... Axes>
struct axes {
  template <AnyMesh M>
  static constexpr InferResult infer() {
    return detail::declare<M, On<Axes, Replicate>...>(DType::f32, Extents{}, false);
  }
};

/// New mesh, mesh. Without, or with, a list of sizes.
template <bool WithSizes = true>
struct refactor {
  template <AnyMesh To, AnyMesh From>
  static constexpr InferResult infer() {
    const Layout& before = MeshTraits<From>::grid.layout;
    const Layout& after = MeshTraits<To>::grid.layout;
    if (!MeshTraits<From>::status.ok() || !MeshTraits<To>::status.ok()) return Status{already_refused};
    if (const Status status = require_static_sizes<To>(); !WithSizes && !status.ok()) return status;
    return rules::rank_count(product(after.size, 0, after.axes), product(before.size, 0, before.axes));
  }
};

}  // namespace op

/// One rank's handle on an ordered set of ranks of device `D`, arranged along 1 to 5 axes. Cheap to copy.
template <class D, detail::AnyAxis... Axes>
class Mesh : public detail::MeshHandle {
  using Checked = decltype(detail::Reason<detail::Infer<op::mesh, Mesh>>::raise());

 public:
  // A mesh with no device has been refused, and gives no second error.
  using device_type = std::conditional_t<detail::Device<D>, D, Cpu>;
  using MeshHandle::MeshHandle;

  /// The number of ranks.
  Index size() const { return device_mesh_of(*this).size(); }

  /// The number of ranks along an axis.
  template <detail::AnyAxis A>
  auto size(A /*axis*/) const {
    detail::Reason<detail::Infer<op::axes<A>, Mesh>>::raise();
    return Index{device_mesh_of(*this).grid().layout.size[index_of<A>]};
  }

  /// This rank's position along an axis.
  template <detail::AnyAxis A>
  auto coordinate(A /*axis*/) const {
    detail::Reason<detail::Infer<op::axes<A>, Mesh>>::raise();
    return Index{device_mesh_of(*this).coordinate().at[index_of<A>]};
  }

 private:
  template <detail::AnyAxis A>
  static constexpr Index index_of = detail::max(detail::MeshTraits<Mesh>::template index_of<A>(), 0);
};

/// The ranks that differ from this one only along `Kept`, with those axes in the order given. No communication.
template <detail::AnyAxis... Kept, detail::AnyMesh M>
auto submesh(const M& mesh, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::axes<Kept...>, M>;
  if constexpr (Inferred::ok) {
    using Result = Mesh<typename M::device_type, Kept...>;
    const int axes[] = {detail::MeshTraits<M>::template index_of<Kept>()...};
    return Result(detail::view_along(device_mesh_of(mesh), detail::MeshTraits<Result>::grid, axes, {"submesh", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return mesh;
  }
}

/// The same ranks in the same order along other axes, whose sizes are listed: 8 as 4 x 2. No communication.
template <detail::AnyAxis... Axes, detail::AnyMesh M>
auto refactor(const M& mesh, const detail::Sizes& sizes, detail::SourceLocation where = {}) {
  using Result = Mesh<typename M::device_type, Axes...>;
  detail::Reason<detail::Infer<op::refactor<true>, Result, M>>::raise();
  const detail::CallSite site{"refactor", where};
  const detail::DeviceMesh& ranks = device_mesh_of(mesh);
  const detail::Grid& declared = detail::MeshTraits<Result>::grid;
  return Result(detail::view_as(ranks, declared, sizes.applied_to(declared, ranks.rank().index(), site), site));
}

/// The same, for axes of static sizes.
template <detail::AnyAxis... Axes, detail::AnyMesh M>
auto refactor(const M& mesh, detail::SourceLocation where = {}) {
  using Result = Mesh<typename M::device_type, Axes...>;
  detail::Reason<detail::Infer<op::refactor<false>, Result, M>>::raise();
  const detail::Grid& grid = detail::MeshTraits<Result>::grid;
  return Result(detail::view_as(device_mesh_of(mesh), grid, grid, {"refactor", where}));
}

/// `(dp: 2, tp: 3) of ranks 0, 1, 2, 3, 4, 5`
template <detail::AnyMesh M>
std::string to_string(const M& mesh) {
  return device_mesh_of(mesh).describe();
}

template <class Chars, detail::AnyMesh M>
std::basic_ostream<char, Chars>& operator<<(std::basic_ostream<char, Chars>& out, const M& mesh) {
  return out << to_string(mesh);
}

}  // namespace typeshard
