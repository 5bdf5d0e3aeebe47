// MXFP8 in a dry run, with the workspace of the device that it stands for.
#pragma once

#include <cstddef>

#include "typeshard/backend/dry/queue.hpp"
#include "typeshard/quant/cpu.hpp"
#include "typeshard/quant/cuda_workspace.hpp"

namespace typeshard::detail {

template <>
struct mx::BlockKernels<Dry> {
  template <Quantizable T>
  static void quantize(Queue& queue, const Quantization<T>& p) {
    dry::accounts(queue).stream(p.rows * p.blocks(), bytes_moved<T>);
  }

  template <Quantizable T>
  static void dequantize(Queue& queue, const Dequantization<T>& p) {
    dry::accounts(queue).stream(p.rows * p.blocks, bytes_moved<T>);
  }

  template <Quantizable X>
  static Index product_scratch_bytes(Queue& queue, const Product<X>& p) {
    if (dry::accounts(queue).hardware().is_gpu) return gpu::BlockTiling(p.m, p.n, p.blocks).bytes;
    return BlockKernels<Cpu>::product_scratch_bytes(queue, p);
  }

  template <Quantizable X>
  static void product(Queue& queue, const Product<X>& p, std::byte* /*workspace*/) {
    const auto m = static_cast<double>(p.m);
    const auto n = static_cast<double>(p.n);
    const auto blocks = static_cast<double>(p.blocks);
    dry::accounts(queue).compute(2 * m * n * blocks * block_values, (m + n) * blocks * block_bytes + m * n * sizeof(X));
  }

 private:
  template <Quantizable T>
  static constexpr Index bytes_moved = block_bytes + block_values * Index{sizeof(T)};
};

}  // namespace typeshard::detail
