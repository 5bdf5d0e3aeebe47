// Carries a gradient back to another view of the ranks, or between a tensor and its pieces.
//
// The copies of a smaller view, down to single ranks, may have done the same work or each their own. So their
// gradients are summed where they meet, after dividing by the number of copies that hold the same term.
#pragma once

#include <utility>

#include "typeshard/autograd/sums.hpp"
#include "typeshard/runtime/entry.hpp"

namespace typeshard::detail::autograd {

struct Crossed {
  Array value;
  Index copies;
};

inline Index copies_of(const Arrangement& mesh) { return static_cast<Index>(mesh.order().size()) / mesh.size(); }

// `terms` lies on a larger mesh now, where it is Partial over the copies that it came from.
inline Crossed joined(const Sums& sums, Array terms, Index copies, const Site& site) {
  const Index remaining = lesser(copies, copies_of(terms->mesh));
  const double share = static_cast<double>(remaining) / static_cast<double>(copies);
  if (remaining != copies) terms = sums.calculus(terms->layout.dtype).scale(terms, share, site);
  return {std::move(terms), remaining};
}

// The gradient g of a redistribution's result, on the mesh of its source.
inline Crossed back_to_view(const Sums& sums, const Step& step, const Array& g, Index copies) {
  const Arrangement& mesh = step.edges[0].source->mesh;
  const Layout whole = whole_layout(step.edges[0].layout);
  if (mesh.size() > g->mesh.size() && g->mesh.lies_within(mesh)) {
    const Layout terms = summed_on(g->layout, always);
    return joined(sums, alias(*sums.moved(g, terms, step), mesh, summed_on(whole, always), whole_box(whole)), copies,
                  step.site);
  }
  copies *= greater(g->mesh.size() / mesh.size(), 1);
  // Terms stay terms if they lie on the same groups of ranks in both views.
  const Index terms = group_size(g->layout, partial_axes(g->layout));
  for (Mask axes = 1; terms > 1 && axes < bit(whole.axes); ++axes) {
    if (group_size(whole, axes) != terms) continue;
    const Layout layout = summed_on(whole, axes);
    if (mesh.rank().schedules().find(g->mesh, g->layout, mesh, layout).count() > 0) continue;
    return {alias(*g, mesh, layout, own_box(mesh, layout)), copies};
  }
  return {move_to(*g, sums.request(mesh, whole, purpose_of(step)), step.site), copies};
}

// The gradient g of `to_local(x)`, as that of x.
inline Crossed back_to_tensor(const Sums& sums, const Step& step, const Array& g, Index copies) {
  const Arrangement& mesh = step.edges[0].source->mesh;
  const Layout& x = step.edges[0].layout;
  if (reduction_of(x) != Reduction::sum) {
    fail_on(mesh.rank().index(), step.site,
            "typeshard: a term of Partial<Max> or Partial<Min> has no gradient; reduce it before to_local", "");
  }
  Array terms = alias(*g, mesh, dual_of(x), own_box(mesh, x));
  // Terms of a sum have one gradient only if they went on linearly.
  if (mesh.rank().checks()) verify_replicas(*terms, step.site);
  return joined(sums, std::move(terms), copies, step.site);
}

// The gradient g of `from_local(piece)`, as that of the piece.
inline Crossed back_to_piece(const Step& step, const Array& g, Index copies) {
  const Layout& piece = step.edges[0].layout;
  const Mask replicas = axes_of(step.layout, Placement::Kind::replicate) & ~partial_axes(g->layout);
  return {alias(*g, step.edges[0].source->mesh, piece, whole_box(piece)), copies * group_size(g->layout, replicas)};
}

}  // namespace typeshard::detail::autograd
