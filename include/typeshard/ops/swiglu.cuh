// The GPU's kernel for SwiGLU's gradient.
#pragma once

#include "typeshard/backend/cuda/kernels.hpp"
#include "typeshard/ops/swiglu.hpp"

namespace typeshard::detail {
namespace gpu {

inline constexpr int glu_gradient_threads = 64;

// A block takes a row, since the scale's gradient is a sum over it. No pack crosses from one run of gates to the next.
template <Floating T>
__global__ void glu_gradient_kernel(GluGradient<T> p, Index packs_per_run, Index packs_per_row) {
  constexpr int w = lanes_for<T>;
  for (Index row = blockIdx.x; row < p.rows; row += gridDim.x) {
    const Wide<T> scale = p.scale != nullptr ? p.scale[row] : 1;
    Wide<T> dot = 0;
    for (Index pack = threadIdx.x; pack < packs_per_row; pack += glu_gradient_threads) {
      const Index run = packs_per_run < packs_per_row ? pack / packs_per_run : 0;
      const Index within = (pack - run * packs_per_run) * w;
      const Index first = row * p.features + run * p.block;
      const Index at = 2 * first + within;
      const Index left = p.block - within;
      auto gates = load<w>(p.pairs + at, left);
      auto ups = load<w>(p.pairs + at + p.block, left);
      const auto dy = load<w>(p.g + first + within, left);
      TYPESHARD_EACH_LANE
      for (int i = 0; i < w; ++i) dot += GatedSilu::backward(dy.at[i], gates.at[i], ups.at[i], scale);
      store(p.d_pairs + at, left, gates);
      store(p.d_pairs + at + p.block, left, ups);
    }
    if (p.d_scale == nullptr) continue;
    dot = across_block<glu_gradient_threads>(dot, Add{});
    if (threadIdx.x == 0) p.d_scale[row] = dot;
  }
}

}  // namespace gpu

template <Floating T>
void launch_kernel(Cuda /*device*/, Queue& queue, const GluGradient<T>& p) {
  const Index per_run = ceil_div(p.block, gpu::lanes_for<T>);
  gpu::run_blocks(gpu::stream_of(queue), gpu::glu_gradient_kernel<T>, gpu::grid_of(p.rows), gpu::glu_gradient_threads,
                  p, per_run, p.features > 0 ? p.features / p.block * per_run : 0);
}

}  // namespace typeshard::detail
