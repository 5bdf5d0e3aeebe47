// MXFP8 in a dry run, with the workspace of the device that it stands for.
#pragma once

#include "typeshard/backend/dry/kernels.hpp"
#include "typeshard/quant/mxfp8/cpu.hpp"
#include "typeshard/quant/mxfp8/cuda_workspace.hpp"

namespace typeshard::detail {

template <mx::Quantizable X>
void scaled_mm(Dry /*device*/, Rank& rank, const mx::Product<X>& p, const CallSite& site) {
  dry::DryQueue& queue = dry::queue_of(rank.queue());
  if (!queue.hardware().is_gpu) return decoded_mm<Dry>(rank, p, site);
  const Workspace workspace(rank, gpu::BlockTiling(p.m, p.n, p.blocks).bytes, site);
  const auto m = static_cast<double>(p.m);
  const auto n = static_cast<double>(p.n);
  const auto blocks = static_cast<double>(p.blocks);
  queue.compute(2 * m * n * blocks * mx::block_values, (m + n) * blocks * mx::block_bytes + m * n * sizeof(X));
}

}  // namespace typeshard::detail
