// Carries a gradient back to another view of the ranks, or between a tensor and its pieces.
#pragma once

#include "typeshard/autograd/replica_sets.hpp"
#include "typeshard/autograd/sums.hpp"
#include "typeshard/runtime/entry.hpp"

namespace typeshard::detail::autograd {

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
