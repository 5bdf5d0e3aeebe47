// The product with a quantised weight in a dry run, with the workspace of the device that it stands for.
#pragma once

#include "typeshard/backend/dry/kernels.hpp"
#include "typeshard/quant/product.hpp"

namespace typeshard::detail {

template <Floating X>
void quantized_mm(Dry /*device*/, Rank& rank, const quant::Product<X>& p, const CallSite& site) {
  dry::DryQueue& queue = dry::queue_of(rank.queue());
  if (queue.hardware().is_gpu && p.m > gpu::few_rows) return quant::multiply_decoded<Dry>(rank, p, site);
  const cpu::PanelPlan plan(p);
  const Workspace workspace(rank, queue.hardware().is_gpu ? 0 : plan.bytes + plan.rows * plan.row_bytes, site);
  const auto m = static_cast<double>(p.m), n = static_cast<double>(p.n), k = static_cast<double>(p.k);
  queue.compute(2 * m * n * k, m * (k + n) * sizeof(X) + n * static_cast<double>(p.b.panel_bytes) / quant::panel_rows);
}

}  // namespace typeshard::detail
