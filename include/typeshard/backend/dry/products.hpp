// Matrix products in a dry run, with the workspace and the element types of the device that it stands for.
#pragma once

#include <cstddef>

#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/backend/cuda/workspace.hpp"
#include "typeshard/backend/dry/queue.hpp"

namespace typeshard::detail::dry {

struct ProductKernels {
  static constexpr bool takes_narrow_bias = true;
  static constexpr bool multiplies_halves = true;

  // Whether the backward pass turns 16-bit operands into fp32 after all, as the CPU's does.
  static bool widens_halves(Queue& queue) { return !accounts(queue).hardware().is_gpu; }

  // None: only `product` has the queue that says which device is meant, so it takes the workspace itself.
  template <Transpose B, Element X, Element W>
  static Index product_scratch_bytes(const Product<X, W>& /*p*/) {
    return 0;
  }

  template <Transpose B, Element X, Element W>
  static void product(Queue& queue, const Product<X, W>& p, std::byte* /*workspace*/) {
    if (p.m == 0 || p.n == 0) return;
    DryQueue& dry = accounts(queue);
    dry.use_workspace(dry.hardware().is_gpu ? gpu::product_workspace<B>(p) : Kernels<Cpu>::product_scratch_bytes<B>(p));
    const auto m = static_cast<double>(p.m);
    const auto n = static_cast<double>(p.n);
    const auto k = static_cast<double>(p.k);
    dry.compute(2 * m * n * k, m * (k + (p.accumulate ? 2 * n : n)) * sizeof(X) + n * k * sizeof(W));
  }
};

}  // namespace typeshard::detail::dry
