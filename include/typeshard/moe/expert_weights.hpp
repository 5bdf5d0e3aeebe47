// The weights of SwiGLU experts, which a shared expert and routed ones hold alike, and their shapes.
#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

#include "typeshard/moe/grouped.hpp"

namespace typeshard::op {

/// Mesh. Declaring a `SharedExpert` or `RoutedExperts` on these axes.
template <class Pairs, Index Ffn, class... Axes>
struct expert_layer {
  template <AnyMesh M>
  static constexpr InferResult infer() {
    const InferResult axes = op::axes<Axes...>::template infer<M>();
    return axes.ok() ? rules::whole_blocks(Ffn, Pairs::block) : axes;
  }
};

}  // namespace typeshard::op

namespace typeshard::detail {

// The shapes of an MLP's weights, after the `Lead` extents that count experts.
template <PairLayout Pairs, Index Hidden, Index Ffn, Index... Lead>
struct MlpShapes {
  static constexpr Index blocks = Ffn == dyn ? dyn : Ffn / Pairs::block;
  static constexpr int feature_dim = sizeof...(Lead);
  using gate_up = Shape<Lead..., blocks, 2, Pairs::block, Hidden>;
  using down = Shape<Lead..., Hidden, blocks, Pairs::block>;
  // A checkpoint of one layout then has nothing for a layer of the other to misread.
  static constexpr const char* gate_up_name = "gate_up_interleaved.weight";
};

template <Index Hidden, Index Ffn, Index... Lead>
struct MlpShapes<Halves, Hidden, Ffn, Lead...> {
  static constexpr int feature_dim = sizeof...(Lead) + 1;
  using gate_up = Shape<Lead..., 2, Ffn, Hidden>;
  using down = Shape<Lead..., Hidden, Ffn>;
  static constexpr const char* gate_up_name = "gate_up.weight";
};

// The same at run time, from sizes [experts, hidden, ffn] or [hidden, ffn].
struct MlpExtents {
  Extents gate_up, down;

  constexpr MlpExtents(const Extents& sizes, Index block) : gate_up(sizes), down(sizes) {
    const int lead = sizes.dims - 2;
    const Index hidden = sizes.at[lead];
    const Index ffn = sizes.at[lead + 1];
    gate_up.dims = lead;
    if (block > 0) {
      gate_up.at[gate_up.dims++] = down.at[lead + 1] = ffn / block;
      down.at[down.dims++] = block;
    }
    for (const Index extent : {Index{2}, block > 0 ? block : ffn, hidden}) gate_up.at[gate_up.dims++] = extent;
  }
};

// If the layer is invalid it raises one compile error, and its parameters raise none.
template <class Inferred, LayerElement T, AnyShape S, AnyMesh M, class... P>
using ExpertParameter = WeightLike<
    T, std::conditional_t<Inferred::ok, TensorOn<BiasElement<T>, S, M, P...>, RefusedTensor<BiasElement<T>, M>>>;

// `Quantized` is a precision of its own, from <typeshard/quantized_experts.hpp>, and goes with no other.
template <class T, class Precision>
concept TakesPrecision = Element<T> || (AnyPrecision<T> && std::same_as<Precision, FullPrecision>);
template <LayerElement T, AnyPrecision Precision>
using PrecisionWith = std::conditional_t<Element<T>, Precision, T>;

// How many of `down`'s dimensions are features.
template <PairLayout Pairs>
inline constexpr int down_inputs = Pairs::block > 0 ? 2 : 1;

// For sizes [experts, hidden, ffn] or [hidden, ffn].
inline MlpExtents checked_mlp(const DeviceMesh& mesh, const Extents& sizes, Index block, const CallSite& site) {
  require(rules::whole_blocks(sizes.at[sizes.dims - 1], block), mesh, site);
  return MlpExtents(sizes, block);
}

template <class Shapes, PairLayout Pairs, AnyShape Sizes, AnyWeight GateUp, AnyWeight Down>
struct ExpertWeights {
  using pairs_type = Pairs;
  using sizes_type = Sizes;
  using gate_up_type = GateUp;
  using down_type = Down;
  using mesh_type = typename GateUp::mesh_type;

  GateUp gate_up;
  Down down;

  ExpertWeights() = default;
  ExpertWeights(GateUp first, Down second) : gate_up(std::move(first)), down(std::move(second)) {}

  /// Zeros, to be loaded.
  ExpertWeights(const mesh_type& mesh, const Sizes& sizes, SourceLocation where = {}) {
    if constexpr (!Traits<GateUp>::is_refused) {
      const MlpExtents shapes = checked_mlp(device_mesh_of(mesh), extents_of(sizes), Pairs::block, {"a layer", where});
      gate_up = zeros_of<GateUp>(mesh, shapes.gate_up, where);
      down = zeros_of<Down>(mesh, shapes.down, where, down_inputs<Pairs>);
    }
  }

  /// Xavier-normal weights, with the same values on any mesh.
  ExpertWeights(const mesh_type& mesh, const Sizes& sizes, Key key, SourceLocation where = {}) {
    if constexpr (!Traits<GateUp>::is_refused) {
      const Extents& given = extents_of(sizes);
      const MlpExtents shapes = checked_mlp(device_mesh_of(mesh), given, Pairs::block, {"a layer", where});
      gate_up = xavier_normal<GateUp>(mesh, shapes.gate_up, fans_of(given), key.fold(0), where);
      down = xavier_normal<Down>(mesh, shapes.down, fans_of(given), key.fold(1), where);
    }
  }

  void parameters(auto& list) const {
    list.add(Shapes::gate_up_name, gate_up);
    list.add("down.weight", down);
  }
};

}  // namespace typeshard::detail
