// The orders in which a fused FC1 holds its gates and up projections, and the shapes that spell them.
#pragma once

#include <concepts>

#include "typeshard/layout/shape.hpp"

namespace typeshard {

/// All the gates, and then all the up projections: [2, F, hidden].
struct Halves {
  static constexpr Index block = 0;
};

/// `Block` gates, their up projections, and so on: [F / Block, 2, Block, hidden].
template <Index Block = 32>
  requires(Block > 0)
struct Interleaved {
  static constexpr Index block = Block;
};

/// How an MLP runs: as one operation, or as FC1, `scaled_swiglu` and FC2. Neither ever falls back on the other.
struct Fused {};
struct Unfused {};

namespace detail {

template <class P>
concept PairLayout = std::same_as<P, Halves> || std::same_as<P, Interleaved<P::block>>;

template <class P>
concept MlpPath = std::same_as<P, Fused> || std::same_as<P, Unfused>;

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

}  // namespace detail
}  // namespace typeshard
