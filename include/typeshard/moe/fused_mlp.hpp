// FC1 -> scaled SwiGLU -> FC2 for groups of rows, on the pieces that one rank holds, and its gradient.
#pragma once

#include <utility>

#include "typeshard/moe/arguments.hpp"
#include "typeshard/moe/grouped_products.hpp"

namespace typeshard::detail::compute {

// The SwiGLU of rows of `features` pairs, in blocks of `block` gates and `block` up values, or, for 0, in two halves.
// A `scale` may be an empty handle.
template <Device D, Floating X>
struct Gating {
  Index features;
  Index block;

  Index run() const { return block > 0 ? block : features; }

  static const Wide<X>* scales_of(const Array& scale, Index first = 0) {
    return scale ? scale->as<const Wide<X>>() + first : nullptr;
  }

  Array forward(const TensorImpl& pairs, const Array& scale, const CallSite& site) const {
    const Index rows = pairs.box.extent[0];
    Array out = local_matrix(pairs.rank(), dtype_of<X>, rows, features, site);
    if (out->box.count == 0) return out;
    const X* gate = pairs.as<const X>();
    Kernels<D>::Experts::glu(pairs.rank().queue(), Glu<X>{rows, features, run(), gate, gate + run(), 2 * features,
                                                          scales_of(scale), out->as<X>(), features});
    return out;
  }

  // The gradients of the pairs and of the scale.
  std::pair<Array, Array> backward(const TensorImpl& pairs, const Array& scale, const TensorImpl& g,
                                   const CallSite& site) const {
    Rank& rank = pairs.rank();
    const Index rows = pairs.box.extent[0];
    Array d_pairs = local_matrix(rank, dtype_of<X>, rows, 2 * features, site);
    Array d_scale = scale ? local_matrix(rank, dtype_of<Wide<X>>, rows, 1, site) : Array();
    Kernels<D>::Experts::glu_gradient(
        rank.queue(), GluGradient<X>{rows, features, run(), pairs.as<const X>(), scales_of(scale), g.as<const X>(),
                                     d_pairs->as<X>(), scale ? d_scale->as<Wide<X>>() : nullptr});
    return {std::move(d_pairs), std::move(d_scale)};
  }
};

struct MlpSizes {
  Index in, features, out;
  // As for Gating.
  Index block;
};

// Those that were not asked for are empty.
struct MlpGradients {
  Array x, fc1, fc2, scale;
};

template <class Products>
class FusedMlp {
  using D = typename Products::device_type;
  using X = typename Products::element_type;
  using Tiles = typename Kernels<D>::Experts;

 public:
  FusedMlp(const TensorImpl& fc1, const TensorImpl& fc2, const MlpSizes& sizes, Counts counts, const CallSite& site)
      : fc1_({fc1, 2 * sizes.features, sizes.in}, counts, site),
        fc2_({fc2, sizes.out, sizes.features}, counts, site),
        gating_{sizes.features, sizes.block},
        site_(site) {}

  // `pairs`, if given, receives FC1's output, which is all that the gradient needs besides the operands.
  [[gnu::noinline]] Array forward(const TensorImpl& x, const Array& scale, Array* pairs) const {
    if constexpr (Tiles::tile_rows > 0) {
      if (pairs == nullptr) return forward_in_tiles(x, scale);
    }
    Array whole = fc1_.forward(x);
    Array y = fc2_.forward(*gating_.forward(*whole, scale, site_));
    if (pairs != nullptr) *pairs = std::move(whole);
    return y;
  }

  // Uses 0, 1 and 2 of the pass are x, FC1 and FC2.
  [[gnu::noinline]] MlpGradients backward(const BackwardContext& pass, const TensorImpl& x, const Array& scale,
                                          const TensorImpl& pairs, const TensorImpl& dy) const {
    MlpGradients d;
    if (pass.wants(2)) d.fc2 = fc2_.weight_gradient(dy, *gating_.forward(pairs, scale, site_));
    auto [d_pairs, d_scale] = gating_.backward(pairs, scale, *fc2_.input_gradient(dy), site_);
    d.scale = std::move(d_scale);
    if (pass.wants(1)) d.fc1 = fc1_.weight_gradient(*d_pairs, x);
    if (pass.wants(0)) d.x = fc1_.input_gradient(*d_pairs);
    return d;
  }

 private:
  Array forward_in_tiles(const TensorImpl& x, const Array& scale) const {
    const GroupWeights& down = fc2_.weights();
    const Index features = gating_.features;
    Index height = 0;
    fc1_.each_group([&](Index /*group*/, Index /*first*/, Index rows) { height = max(height, rows); });
    height = min(height, Tiles::tile_rows);
    // A lower tile is wider, since a product fetches its weights ahead only within itself.
    const Index block = max(gating_.block, 1);
    const Index width =
        min(features, ceil_div(Tiles::tile_rows / max(height, 1) * Tiles::tile_features, block) * block);

    Array y = fc2_.matrix(fc2_.rows(), down.out);
    const Array tile = fc1_.matrix(height, 2 * width);
    const Array gated = fc1_.matrix(height, features);
    fc1_.each_group([&](Index group, Index first, Index count) {
      if (count == 0) return;
      // Of equal heights, since each pass reads the group's weights again.
      const Index step = ceil_div(count, ceil_div(count, height));
      for (Index row = first; row < first + count; row += step) {
        const Index rows = min(step, first + count - row);
        const X* in = x.as<const X>() + row * fc1_.weights().in;
        for (Index f = 0; f < features; f += width) {
          gate_tile(group, {f, min(width, features - f)}, rows, in, gating_.scales_of(scale, row), *tile, *gated);
        }
        Products::forward(down, group, {0, down.out}, rows, gated->as<const X>(), y->as<X>() + row * down.out, site_);
      }
    });
    return y;
  }

  // Fills columns `part` of `gated`.
  void gate_tile(Index group, Range part, Index rows, const X* x, const Wide<X>* scale, const TensorImpl& tile,
                 const TensorImpl& gated) const {
    const GroupWeights& w = fc1_.weights();
    const Index features = gating_.features;
    const Index width = part.extent;
    X* gate = tile.as<X>();
    Glu<X> glu{rows, width, width, gate, gate + rows * width, width, scale, gated.as<X>() + part.offset, features};
    if (gating_.block == 0) {
      Products::forward(w, group, part, rows, x, gate, site_);
      Products::forward(w, group, {features + part.offset, width}, rows, x, gate + rows * width, site_);
    } else {
      Products::forward(w, group, {2 * part.offset, 2 * width}, rows, x, gate, site_);
      glu.block = gating_.block;
      glu.up = gate + gating_.block;
      glu.stride = 2 * width;
    }
    Tiles::glu(tile.rank().queue(), glu);
  }

  GroupedProducts<Products> fc1_;
  GroupedProducts<Products> fc2_;
  Gating<D, X> gating_;
  const CallSite& site_;
};

}  // namespace typeshard::detail::compute
