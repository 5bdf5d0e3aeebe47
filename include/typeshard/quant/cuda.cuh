// The GPU's product with a quantised weight.
#pragma once

#include "typeshard/backend/cuda/kernels.hpp"
#include "typeshard/quant/product.hpp"

namespace typeshard::detail {
namespace gpu {

inline constexpr int panel_threads = 128;

// A block takes a panel. Each 16 of its threads read the same words of its 16 rows, which lie together, and decode a
// group once for all the rows of a.
template <Floating X>
__global__ void panel_dots_kernel(const __grid_constant__ quant::Product<X> p) {
  constexpr int lanes = quant::panel_rows, slices = panel_threads / lanes;
  __shared__ float parts[slices][few_rows][lanes];
  const int lane = static_cast<int>(threadIdx.x) % lanes, slice = static_cast<int>(threadIdx.x) / lanes;
  for (Index panel = p.first_row / lanes + blockIdx.x; panel * lanes < p.first_row + p.n; panel += gridDim.x) {
    float sums[few_rows] = {};
    for (Index g = slice; g < p.b.groups; g += slices) {
      float values[quant::group_values];
      quant::decode_group(p.b, panel * lanes + lane, g, values);
      const quant::GroupColumns at = p.b.places[g];
      TYPESHARD_EACH_LANE
      for (int row = 0; row < few_rows; ++row) {
        if (row >= p.m) break;
        TYPESHARD_EACH_LANE
        for (int i = 0; i < quant::group_values; ++i) {
          if (i >= at.begin && i < at.end)
            sums[row] += values[i] * static_cast<float>(p.a[row * p.k + at.column + i - at.begin]);
        }
      }
    }
    TYPESHARD_EACH_LANE
    for (int row = 0; row < few_rows; ++row) parts[slice][row][lane] = sums[row];
    __syncthreads();
    // There are as many slices as rows, and each finishes one.
    static_assert(slices == few_rows);
    if (const Index column = panel * lanes + lane - p.first_row; slice < p.m && column >= 0 && column < p.n) {
      float sum = 0;
      for (const auto& part : parts) sum += part[slice][lane];
      p.c[slice * p.stride + column] = narrow<X>(p.bias != nullptr ? sum + p.bias[column] : sum);
    }
    __syncthreads();
  }
}

}  // namespace gpu

template <Floating X>
void quantized_mm(Cuda /*device*/, Rank& rank, const quant::Product<X>& p, const CallSite& site) {
  if (p.m > gpu::few_rows) return quant::multiply_decoded<Cuda>(rank, p, site);
  gpu::run_blocks(gpu::stream_of(rank.queue()), gpu::panel_dots_kernel<X>,
                  gpu::grid_of(ceil_div(p.n, quant::panel_rows)), gpu::panel_threads, p);
}

}  // namespace typeshard::detail
