// Carries a gradient back to another view of the ranks, or between a tensor and its pieces. The copies of a smaller
// view, down to single ranks, may each hold their own part of it, or the same part again, which must count once.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/autograd/node.hpp"
#include "typeshard/autograd/sums.hpp"
#include "typeshard/runtime/entry.hpp"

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

struct CrossMeshGrad {
  Array value;
  const ReplicaSet* replica_set;
};

// `terms` is Partial over the smaller copies that it came from, of which `repeats` held the same.
inline Array counted_once(const Sums& sums, const Array& terms, Index repeats, const CallSite& site) {
  return repeats == 1 ? terms : sums.kernels(terms->layout.dtype).scale(terms, 1 / static_cast<double>(repeats), site);
}

// The gradient g of a redistribution's result, on the mesh of its source.
inline CrossMeshGrad back_to_view(const Sums& sums, ReplicaSets& replica_sets, const GradNode& node, const Array& g,
                                  const ReplicaSet* given) {
  const DeviceMesh& mesh = node.edges[0].source->mesh;
  const Layout whole = whole_layout(node.edges[0].layout);
  const auto [replica_set, within] = replica_sets.copies(given, mesh);
  // Counting once what may differ takes the mean.
  if (within < mesh.size() ||
      (replica_sets.spans_losses(mesh) && g->mesh.size() < mesh.size() && g->mesh.lies_within(mesh))) {
    if (!g->mesh.lies_within(mesh)) {
      fail_on(mesh.rank().index(), node.site,
              "typeshard: the copies of the target mesh did different work, and their gradients cannot meet on the "
              "source mesh; move the tensor through a mesh that contains both");
    }
    const Array own = sums.moved(g, summed_on(g->layout, always), node);
    const Array terms = alias(*own, mesh, summed_on(whole, always), whole_box(whole));
    return {counted_once(sums, terms, within / g->mesh.size(), node.site), replica_set};
  }
  // Terms stay terms if they lie on the same groups of ranks in both views.
  const Index terms = group_size(g->layout, partial_axes(g->layout));
  for (Mask axes = 1; terms > 1 && axes < bit(whole.axes); ++axes) {
    if (group_size(whole, axes) != terms) continue;
    const Layout layout = summed_on(whole, axes);
    if (mesh.rank().schedules().find(g->mesh, g->layout, mesh, layout).count() > 0) continue;
    return {alias(*g, mesh, layout, own_box(mesh, layout)), replica_set};
  }
  return {move_to(*g, sums.request(mesh, whole, purpose_of(node)), node.site), replica_set};
}

// The gradient g of `to_local(x)`, as that of x.
inline CrossMeshGrad back_to_tensor(const Sums& sums, ReplicaSets& replica_sets, const GradNode& node, const Array& g,
                                    const ReplicaSet* given) {
  const DeviceMesh& mesh = node.edges[0].source->mesh;
  const Layout& x = node.edges[0].layout;
  if (reduction_of(x) != Reduction::sum) {
    fail_on(mesh.rank().index(), node.site,
            "typeshard: a term of Partial<Max> or Partial<Min> has no gradient; reduce it before to_local");
  }
  const auto [replica_set, within] = replica_sets.copies(given, mesh);
  // Replicas that all did the same work each have the whole gradient already.
  const Mask replicas = axes_of(x, Placement::Kind::replicate);
  const bool is_whole = within == group_size(x, replicas) &&
                        replica_sets.alike(given, mesh, ~replicas & (bit(x.axes) - 1)) == given &&
                        !replica_sets.spans_losses(mesh);
  const Array terms = alias(*g, mesh, is_whole ? whole_layout(x) : dual_of(x), own_box(mesh, x));
  // Terms of a sum have one gradient only if they went on linearly.
  if (mesh.rank().checks()) verify_replicas(*terms, node.site);
  if (group_size(x, partial_axes(x)) > 1 && mesh.rank().queue().is_host()) {
    OpScope scope(mesh.rank(), node.site);
    scope.add_data({&mesh, partial_axes(x)}, digest_of(*terms), node.site);
    mesh.rank().log().merge(node.edges[0].source->gradient_lineage, scope.lineage());
  }
  return {counted_once(sums, terms, is_whole ? 1 : within, node.site), replica_set};
}

// The gradient g of `from_local(piece)`, as that of the piece.
inline CrossMeshGrad back_to_piece(ReplicaSets& replica_sets, const GradNode& node, const Array& g,
                                   const ReplicaSet* given) {
  const Layout& piece = node.edges[0].layout;
  const Mask differing = shard_axes(node.layout) | partial_axes(node.layout) | partial_axes(g->layout);
  return {alias(*g, node.edges[0].source->mesh, piece, whole_box(piece)),
          replica_sets.alike(given, node.mesh, differing)};
}

}  // namespace typeshard::detail::autograd
