// Grouped products, and FC1 -> scaled SwiGLU -> FC2 made of them, on the pieces that one rank holds.
#pragma once

#include <concepts>
#include <numeric>
#include <utility>

#include "typeshard/ops/swiglu_cpu.hpp"

namespace typeshard::detail {

// An uninitialised rank-local matrix.
[[gnu::noinline]] inline Array local_matrix(Rank& rank, DType dtype, Index rows, Index length, const CallSite& site) {
  const Layout layout{dtype, 2, 0, {rows, length}};
  if (!is_within_limit(layout.extent, 2)) refuse(rank.index(), site, rule::too_large, {});
  return allocate(rank.alone(), layout, whole_box(layout), site);
}

inline Index token_count(const TensorImpl& x) { return product(x.box.extent, 0, x.box.dims - 1); }

// A piece of weights, read as [groups, out, in], and its three products with `counts` rows for each group.
// Operands are read as matrices, whatever their layouts; results are rank-local.
template <Device D, class Gemm, Element X, class W>
struct GroupedProducts {
  // Whether a few outputs at a time cost no more than all at once.
  static constexpr bool takes_tiles = std::same_as<D, Cpu>;
  static constexpr ExpertGemm reproducible_gemm = nullptr;

  const TensorImpl& weights;
  Index out, in;
  Counts counts;
  const CallSite& site;

  Array forward(const TensorImpl& x) const {
    return product<Transpose::nt>(rows(), 0, out, in, x, weights.as<const W>());
  }
  Array input_gradient(const TensorImpl& dy) const {
    return product<Transpose::nn>(rows(), 0, in, out, dy, weights.as<const W>());
  }
  Array weight_gradient(const TensorImpl& dy, const TensorImpl& x) const {
    return product<Transpose::tn>(std::ssize(counts) * out, out, in, 0, dy, x.as<const X>());
  }

  // y [rows, outputs.extent] from x [rows, in], by those rows of one group's weight.
  void forward(Index group, Range outputs, Index rows, const X* x, X* y) const {
    const W* w = weights.as<const W>() + (group * out + outputs.offset) * in;
    Gemm::template run<D, Transpose::nt>(weights.rank(), Product<X, W>{rows, outputs.extent, in, x, w, nullptr, y},
                                         site);
  }

  Index rows() const { return std::accumulate(counts.begin(), counts.end(), Index{0}); }
  Array matrix(Index rows, Index length) const { return local_matrix(weights.rank(), dtype_of<X>, rows, length, site); }

 private:
  template <Transpose How, class B>
  Array product(Index rows, Index m, Index n, Index k, const TensorImpl& a, const B* b) const {
    Array c = matrix(rows, n);
    grouped_gemm<D, How, Gemm>(weights.rank(), Product<X, B>{m, n, k, a.as<const X>(), b, nullptr, c->as<X>()}, counts,
                               site);
    return c;
  }
};

// The SwiGLU of rows of `features` pairs, in blocks of `block` gates and `block` up values, or, for 0, in two halves.
// A `scale` may be an empty handle.
template <Device D, Floating X>
struct ScaledSwiGlu {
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
    run_kernel<D>(pairs.rank().queue(), Glu<X>{rows, features, run(), gate, gate + run(), 2 * features,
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
    run_kernel<D>(rank.queue(),
                  GluGradient<X>{rows, features, run(), pairs.as<const X>(), scales_of(scale), g.as<const X>(),
                                 d_pairs->as<X>(), scale ? d_scale->as<Wide<X>>() : nullptr});
    return {std::move(d_pairs), std::move(d_scale)};
  }
};

struct MlpSizes {
  Index in, features, out;
  // As for ScaledSwiGlu.
  Index block;
};

// Of this rank's piece of FC2: [groups, out, features] if `lead` is 1, or as rules::MlpWeights says.
inline MlpSizes mlp_sizes(const TensorImpl& x, const TensorImpl& fc2, int lead, Index block = 0) {
  const Box& box = fc2.box;
  return {x.box.extent[x.box.dims - 1], product(box.extent, lead + 1, box.dims), box.extent[lead],
          box.dims == lead + 3 ? box.extent[lead + 2] : block};
}

// Those that were not asked for are empty.
struct MlpGradients {
  Array x, fc1, fc2, scale;
};

template <Device D, class Gemm, Floating X, class W>
class FusedMlp {
 public:
  FusedMlp(const TensorImpl& fc1, const TensorImpl& fc2, const MlpSizes& sizes, Counts counts, const CallSite& site)
      : fc1_{fc1, 2 * sizes.features, sizes.in, counts, site},
        fc2_{fc2, sizes.out, sizes.features, counts, site},
        swiglu_{sizes.features, sizes.block} {}

  // `pairs`, if given, receives FC1's output, which is all that the gradient needs besides the operands.
  [[gnu::noinline]] Array forward(const TensorImpl& x, const Array& scale, Array* pairs) const {
    // cuBLASLt has no SwiGLU epilogue, so a GPU writes FC1's output whole, and one launch gates all groups.
    if constexpr (decltype(fc1_)::takes_tiles) {
      if (pairs == nullptr) return forward_in_tiles(x, scale);
    }
    Array whole = fc1_.forward(x);
    Array y = fc2_.forward(*swiglu_.forward(*whole, scale, fc1_.site));
    if (pairs != nullptr) *pairs = std::move(whole);
    return y;
  }

  // x is operand 0, and FC1 and FC2 are operands `fc1` and the next.
  [[gnu::noinline]] MlpGradients backward(const BackwardContext& grad, int fc1, const TensorImpl& x, const Array& scale,
                                          const TensorImpl& pairs, const TensorImpl& dy) const {
    MlpGradients d;
    if (grad.needs_gradient(fc1 + 1)) d.fc2 = fc2_.weight_gradient(dy, *swiglu_.forward(pairs, scale, fc1_.site));
    auto [d_pairs, d_scale] = swiglu_.backward(pairs, scale, *fc2_.input_gradient(dy), fc1_.site);
    d.scale = std::move(d_scale);
    if (grad.needs_gradient(fc1)) d.fc1 = fc1_.weight_gradient(*d_pairs, x);
    if (grad.needs_gradient(0)) d.x = fc1_.input_gradient(*d_pairs);
    return d;
  }

 private:
  // FC1 is computed a tile of this many rows and pairs at a time, which the second-level cache holds.
  static constexpr Index tile_rows = 384, tile_features = 64;

  Array forward_in_tiles(const TensorImpl& x, const Array& scale) const {
    const Index features = swiglu_.features;
    Index height = 0;
    for (const Index count : fc1_.counts) height = max(height, min(count, tile_rows));
    // A tile of fewer rows is wider, since a GEMM prefetches its weights only within one call.
    const Index block = max(swiglu_.block, 1);
    const Index width = min(features, ceil_div(tile_rows / max(height, 1) * tile_features, block) * block);
    Array y = fc2_.matrix(fc2_.rows(), fc2_.out);
    const Array tile = fc1_.matrix(height, 2 * width);
    const Array gated = fc1_.matrix(height, features);
    for (Index group = 0, row = 0; group < std::ssize(fc1_.counts); ++group) {
      const Index count = fc1_.counts[to_size(group)];
      for (Index end = row + count, rows = 0; row < end; row += rows) {
        // Of equal heights, since each pass reads the group's weights again.
        rows = min(ceil_div(count, ceil_div(count, height)), end - row);
        for (Index f = 0; f < features; f += width) {
          gate_tile(group, {f, min(width, features - f)}, rows, x.as<const X>() + row * fc1_.in,
                    swiglu_.scales_of(scale, row), *tile, *gated);
        }
        fc2_.forward(group, {0, fc2_.out}, rows, gated->as<const X>(), y->as<X>() + row * fc2_.out);
      }
    }
    return y;
  }

  // Fills columns `part` of `gated`.
  void gate_tile(Index group, Range part, Index rows, const X* x, const Wide<X>* scale, const TensorImpl& tile,
                 const TensorImpl& gated) const {
    const Index features = swiglu_.features;
    const Index width = part.extent;
    X* gate = tile.as<X>();
    Glu<X> glu{rows, width, width, gate, gate + rows * width, width, scale, gated.as<X>() + part.offset, features};
    if (swiglu_.block == 0) {
      fc1_.forward(group, part, rows, x, gate);
      fc1_.forward(group, {features + part.offset, width}, rows, x, gate + rows * width);
    } else {
      fc1_.forward(group, {2 * part.offset, 2 * width}, rows, x, gate);
      glu.block = swiglu_.block;
      glu.up = gate + swiglu_.block;
      glu.stride = 2 * width;
    }
    run_kernel<D>(tile.rank().queue(), glu);
  }

  GroupedProducts<D, Gemm, X, W> fc1_, fc2_;
  ScaledSwiGlu<D, X> swiglu_;
};

}  // namespace typeshard::detail
