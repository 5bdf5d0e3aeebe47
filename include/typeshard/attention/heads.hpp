// Views one axis of a mesh as two, so that any number of ranks can share whole attention heads.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/tensor/redistribute.hpp"

namespace typeshard {

/// The two axes that an attention layer makes of its own. The first splits the KV heads. Ranks along the second hold
/// the same KV heads, and split their query heads.
struct kv_axis : Axis<"kv"> {};
struct group_axis : Axis<"group"> {};

namespace detail {

// The size of `group_axis` that leaves the most loaded rank the fewest heads' weights; of equals, the one with fewest
// replicas.
constexpr Index kv_replicas(Index ranks, Index kv_heads, Index group) {
  Index best = 1;
  Index least = INT64_MAX;
  for (Index replicas = 1; replicas <= ranks; ++replicas) {
    if (ranks % replicas != 0) continue;
    // A query head has its part of Q and of the output; a KV head has K and V.
    const Index load = ceil_div(kv_heads, ranks / replicas) * (ceil_div(group, replicas) + 1);
    if (load < least) best = replicas;
    least = min(least, load);
  }
  return best;
}

// The same for an axis with a rule of its own, where a rank's load counts relative to its share.
inline Index kv_replicas(const SplitRule& split, Index ranks, Index kv_heads, Index group) {
  const auto heads = [](const SplitRule& rule, Index all, Index parts, Index index) {
    return rule.start(all, parts, index + 1) - rule.start(all, parts, index);
  };
  Index best = 1;
  double least = __builtin_inf();
  for (Index replicas = 1; replicas <= ranks; ++replicas) {
    if (ranks % replicas != 0) continue;
    const Ref<SplitRule> by_kv = split.factor(replicas, ranks / replicas);
    const Ref<SplitRule> by_group = split.factor(1, replicas);
    double most = 0;
    for (Index rank = 0; rank < ranks; ++rank) {
      const auto load = static_cast<double>(heads(*by_kv, kv_heads, ranks / replicas, rank / replicas) *
                                            (heads(*by_group, group, replicas, rank % replicas) + 1));
      const auto share = static_cast<double>(split.share(rank));
      if (load > 0) most = share > 0 ? __builtin_fmax(most, load / share) : __builtin_inf();
    }
    if (most < least) best = replicas;
    least = __builtin_fmin(least, most);
  }
  return best;
}

// `mesh` with `axis` as the two axes of `declared` from there on.
TYPESHARD_COLD inline const DeviceMesh& head_view(const DeviceMesh& mesh, const Grid& declared, int axis,
                                                  Index kv_heads, Index group, Index head_dim, const CallSite& site) {
  mesh.rank().require_current(site);
  const Layout& given = mesh.grid().layout;
  const Index ranks = given.size[axis];
  const Ref<SplitRule> split =
      split_of(given, axis) != nullptr ? split_of(given, axis)->in_units_of(head_dim) : Ref<SplitRule>();
  Grid grid = declared;
  for (int a = 0; a < given.axes; ++a) grid.layout.size[a > axis ? a + 1 : a] = given.size[a];
  grid.layout.size[axis + 1] =
      split ? kv_replicas(*split, ranks, kv_heads, group) : kv_replicas(ranks, kv_heads, group);
  grid.layout.size[axis] /= grid.layout.size[axis + 1];
  return view_as(split ? view_with(mesh, axis, split) : mesh, declared, grid, site);
}

// The same piece on another view, which may mark it Partial.
[[gnu::noinline]] inline Released on_view(const base::Handle& x, const MeshHandle& view, Packed placements,
                                          Combine combine, const CallSite& site) {
  return Released{move_now(array_of(x), &device_mesh_of(view), placements, combine, site).release()};
}

// Mesh M with axis number At as two.
template <AnyMesh M, int At, class Axes = std::make_index_sequence<to_size(MeshTraits<M>::grid.layout.axes + 1)>>
struct HeadView;

template <AnyMesh M, int At, std::size_t... N>
struct HeadView<M, At, std::index_sequence<N...>> {
  template <int A>
  using axis = std::conditional_t<
      A == At, kv_axis,
      std::conditional_t<A == At + 1, group_axis, typename MeshTraits<M>::template axis<(A > At ? A - 1 : A)>>>;
  using type = Mesh<typename M::device_type, axis<static_cast<int>(N)>...>;

  static type of(const M& mesh, Index kv_heads, Index group, Index head_dim, const CallSite& site) {
    return type(head_view(device_mesh_of(mesh), MeshTraits<type>::grid, At, kv_heads, group, head_dim, site));
  }

  // x is Replicate on the axis, and so is the result on both.
  template <AnyTensor X>
  static auto enter(const X& x, const type& view, const CallSite& site) {
    using Result = typename Build<typename X::element_type, type, Carried<X, type, true>>::type;
    return Result(on_view(x, view, packed<Carried<X, type, true>>, nullptr, site));
  }

  // x is Partial on both axes, and so is the result on the one.
  template <AnyTensor X>
  static auto leave(const X& x, const M& mesh, const CallSite& site) {
    using Result = typename Build<typename X::element_type, M, Carried<X, M, false>>::type;
    constexpr Combine combine = combine_for<X>();
    return Result(on_view(x, mesh, packed<Carried<X, M, false>>, combine, site));
  }

 private:
  static constexpr Layout carried(const Layout& x, const Layout& grid, bool is_entering) {
    Layout layout = with_shape(grid, x.dtype, extents_of(x));
    for (int a = 0; a < layout.axes; ++a) layout.placement[a] = x.placement[a <= At ? a : a + (is_entering ? -1 : 1)];
    return layout;
  }

  template <class X, class To, bool IsEntering>
  struct Carried {
    static constexpr InferResult outcome = carried(Traits<X>::declared, MeshTraits<To>::grid.layout, IsEntering);
  };
};

}  // namespace detail
}  // namespace typeshard
