// Which ranks repeat this one's work. The copies of a smaller view, down to single ranks, may each hold their own part
// of a gradient, or the same part again, which must count once where they meet.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/autograd/node.hpp"

namespace typeshard::detail::autograd {

// A set of the launch's ranks: those whose copy of a term's mesh holds the same term as ours. Equal sets are one
// object, and null stands for all ranks, which is how a backward pass starts.
struct ReplicaSet : Counted {
  explicit ReplicaSet(std::size_t ranks) : has(ranks) {}

  FixedArray<bool> has;
  Ref<ReplicaSet> next;
};

// Each result takes time in proportion to the launch, once.
class ReplicaSets {
 public:
  struct Result {
    const ReplicaSet* replica_set;
    // How many ranks of our copy of the mesh were in the set that was given.
    Index within;
  };

  // Each copy of the loss's mesh has a loss of its own.
  void start_from(const DeviceMesh& loss) { loss_ = &loss; }
  bool spans_losses(const DeviceMesh& mesh) const { return !mesh.lies_within(*loss_); }

  // Those of `replica_set` that lie where we do along these axes of `mesh`.
  const ReplicaSet* alike(const ReplicaSet* replica_set, const DeviceMesh& mesh, Mask axes) {
    return ask(replica_set, mesh, axes).replica_set;
  }

  // The copies of `mesh` that `replica_set` touches.
  Result copies(const ReplicaSet* replica_set, const DeviceMesh& mesh) {
    return replica_set == nullptr ? Result{nullptr, mesh.size()} : ask(replica_set, mesh, whole_copies);
  }

 private:
  static constexpr Mask whole_copies = bit(max_axes);

  struct Cached : Counted {
    const ReplicaSet* given = nullptr;
    const DeviceMesh* mesh = nullptr;
    Mask axes = 0;
    Result result{};
    Ref<Cached> next;
  };

  Result ask(const ReplicaSet* given, const DeviceMesh& mesh, Mask axes) {
    for (const Cached* known = cache_.get(); known != nullptr; known = known->next.get()) {
      if (known->given == given && known->mesh == &mesh && known->axes == axes) return known->result;
    }
    const Layout& grid = mesh.grid().layout;
    const std::size_t ranks = mesh.order().size();
    const Index own_copy = mesh.copy_of_rank(mesh.rank().index());
    const Index own_place = index_in_group(grid, axes, mesh.coordinate());
    Ref<ReplicaSet> replica_set(new ReplicaSet(ranks));
    const FixedArray<bool> touched(ranks);
    Index within = 0;
    for (const int rank : mesh.order()) {
      if (given != nullptr && !given->has[to_size(rank)]) continue;
      touched[to_size(mesh.copy_of_rank(rank))] = true;
      within += mesh.copy_of_rank(rank) == own_copy ? 1 : 0;
      replica_set->has[to_size(rank)] = index_in_group(grid, axes, mesh.coordinate_of_rank(rank)) == own_place;
    }
    for (const int rank : mesh.order()) {
      if (axes == whole_copies) replica_set->has[to_size(rank)] = touched[to_size(mesh.copy_of_rank(rank))];
    }
    const Result result{interned(std::move(replica_set)), within};
    cache_ = Ref<Cached>(new Cached{{}, given, &mesh, axes, result, std::move(cache_)});
    return result;
  }

  const ReplicaSet* interned(Ref<ReplicaSet> replica_set) {
    bool is_all = true;
    for (const bool member : replica_set->has) is_all = is_all && member;
    if (is_all) return nullptr;
    for (const ReplicaSet* old = replica_sets_.get(); old != nullptr; old = old->next.get()) {
      if (__builtin_memcmp(old->has.begin(), replica_set->has.begin(), replica_set->has.size()) == 0) return old;
    }
    replica_set->next = std::move(replica_sets_);
    replica_sets_ = std::move(replica_set);
    return replica_sets_.get();
  }

  const DeviceMesh* loss_ = nullptr;
  Ref<ReplicaSet> replica_sets_;
  Ref<Cached> cache_;
};

}  // namespace typeshard::detail::autograd
