// The CPU's product of two operands that have been rounded to MXFP8.
#pragma once

#include "typeshard/quant/mxfp8/cpu_codec.hpp"
#include "typeshard/runtime/context.hpp"

namespace typeshard::detail {

// Some rows of each at a time are decoded for the fp32 GEMM, and with few rows of a, no more of b than the cache holds.
template <Device D, mx::Quantizable X>
void decoded_mm(Rank& rank, const mx::Product<X>& p, const CallSite& site) {
  const Index k = p.blocks * mx::block_values, height = ceil_div(p.m, ceil_div(p.m, 768));
  const Index width = min(p.n, (p.m <= 16 ? 16 : 128) * cpu::team_size());
  const Workspace workspace(rank, ((height + width) * k + height * width) * Index{sizeof(float)}, site);
  float *a = reinterpret_cast<float*>(workspace.data()), *b = a + height * k, *sums = b + width * k;
  for (Index i = 0; i < p.m; i += height) {
    const Index rows = min(height, p.m - i);
    run_kernel<D>(rank.queue(), mx::Dequantization<float>{rows * p.blocks, p.a + i * p.blocks, a});
    for (Index j = 0; j < p.n; j += width) {
      const Index columns = min(width, p.n - j);
      run_kernel<D>(rank.queue(), mx::Dequantization<float>{columns * p.blocks, p.b + j * p.blocks, b});
      gemm<D, Transpose::nt>(rank, Product<float, float>{rows, columns, k, a, b, nullptr, sums}, site);
      if constexpr (holds_data<D>)
        cpu::copy_block(cpu::best_isa(), rows, columns, static_cast<const float*>(sums), columns,
                        p.c + i * p.stride + j, p.stride);
    }
  }
}

template <mx::Quantizable X>
void scaled_mm(Cpu /*device*/, Rank& rank, const mx::Product<X>& p, const CallSite& site) {
  decoded_mm<Cpu>(rank, p, site);
}

}  // namespace typeshard::detail
