// The GPU's kernels for MXFP8.
#pragma once

#include <cstdint>

#include "typeshard/backend/cuda/blas.hpp"
#include "typeshard/backend/cuda/map.hpp"
#include "typeshard/backend/cuda/options.hpp"
#include "typeshard/quant/mxfp8/block.hpp"
#include "typeshard/quant/mxfp8/cuda_workspace.hpp"
#include "typeshard/runtime/rank.hpp"

namespace typeshard::detail {
namespace gpu {

// A thread decodes this many values at a time, which fill 16 bytes as bf16.
inline constexpr int block_part = 8;
inline constexpr int parts_in_block = mx::block_values / block_part;

// Part `part` of a block's values, without their scale, and too small by `half_factor`.
__device__ __forceinline__ Pack<float, block_part> decode_part(const mx::Block& block, Index part) {
  // Blocks are not aligned, so this reads the words around the part. The last holds the byte that follows it,
  // and lies in the allocation, since all memory for blocks is a whole number of words.
  const std::uint8_t* first = block.values + part * block_part;
  const auto skipped = static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(first) % 4);
  const auto* around = reinterpret_cast<const std::uint32_t*>(first - skipped);
  const std::uint32_t words[] = {around[0], around[1], around[2]};
  Pack<float, block_part> values;
  TYPESHARD_EACH_LANE
  for (int i = 0; i < 2; ++i) {
    const auto four = static_cast<std::uint32_t>((std::uint64_t{words[i + 1]} << 32U | words[i]) >> (8 * skipped));
    TYPESHARD_EACH_LANE
    for (int odd = 0; odd < 2; ++odd) {
      // Two values become two f16. Adding one to a magnitude carries into the exponent's top bit only for NaN.
      const std::uint32_t two = odd != 0 ? four >> 8U : four;
      const std::uint32_t magnitudes = (two & 0x007f007fU) << 7U;
      const std::uint32_t halves =
          magnitudes | ((two << 8U) & 0x80008000U) | ((magnitudes + 0x00800080U) & 0x40004000U);
      f16 low;
      f16 high;
      low.bits = static_cast<std::uint16_t>(halves);
      high.bits = static_cast<std::uint16_t>(halves >> 16U);
      values.at[4 * i + odd] = widen(low);
      values.at[4 * i + odd + 2] = widen(high);
    }
  }
  return values;
}

template <mx::Quantizable T>
__device__ __forceinline__ Pack<float, mx::block_values> load_block(const mx::Quantization<T>& p, Index row,
                                                                    Index first) {
  if (!p.is_transposed) return load<mx::block_values>(p.x + row * p.length + first, p.length - first);
  Pack<float, mx::block_values> x;
  TYPESHARD_EACH_LANE
  for (int i = 0; i < mx::block_values; ++i)
    x.at[i] = first + i < p.length ? widen(p.x[(first + i) * p.rows + row]) : 0;
  return x;
}

// A thread encodes a block, and adjacent threads take blocks of adjacent values. The bytes go out through shared
// memory, so that stores are coalesced too.
template <mx::Quantizable T>
__global__ void quantize_kernel(mx::Quantization<T> p) {
  __shared__ mx::Block staged[block_threads];
  __shared__ Index destinations[block_threads];
  const Index blocks = p.blocks();
  const Index count = p.rows * blocks;
  for (Index start = Index{blockIdx.x} * blockDim.x; start < count; start += item_step()) {
    if (const Index item = start + threadIdx.x; item < count) {
      const Index row = p.is_transposed ? item % p.rows : item / blocks;
      const Index b = p.is_transposed ? item / p.rows : item % blocks;
      const Pack<float, mx::block_values> x = load_block(p, row, b * mx::block_values);
      std::uint32_t amax = 0;
      TYPESHARD_EACH_LANE
      for (const float value : x.at) {
        const std::uint32_t magnitude = bits_of(value) & 0x7fffffffU;
        amax = magnitude > amax ? magnitude : amax;
      }
      const std::uint32_t scale = mx::scale_for(amax, p.rule);
      const bool is_nan = scale == mx::nan_scale;
      const float inverse = is_nan ? 0 : mx::inverse_scale(scale);
      mx::Block& block = staged[threadIdx.x];
      TYPESHARD_EACH_LANE
      for (int i = 0; i < mx::block_values; ++i) {
        block.values[i] = static_cast<std::uint8_t>(is_nan ? mx::nan_value : mx::encode_value(x.at[i] * inverse));
      }
      block.scale = static_cast<std::uint8_t>(scale);
      destinations[threadIdx.x] = row * blocks + b;
    }
    __syncthreads();
    constexpr auto size = static_cast<unsigned>(sizeof(mx::Block));
    const auto bytes = static_cast<unsigned>(min(blockDim.x, count - start)) * size;
    for (unsigned i = threadIdx.x; i < bytes; i += blockDim.x) {
      reinterpret_cast<std::uint8_t*>(p.out + destinations[i / size])[i % size] =
          reinterpret_cast<std::uint8_t*>(staged)[i];
    }
    __syncthreads();
  }
}

template <mx::Quantizable T>
__global__ void dequantize_kernel(mx::Dequantization<T> p) {
  for (Index item = first_item(); item < p.blocks * parts_in_block; item += item_step()) {
    const mx::Block& block = p.x[item / parts_in_block];
    Pack<float, block_part> values = decode_part(block, item % parts_in_block);
    const float scale = mx::scale_value(block.scale);
    TYPESHARD_EACH_LANE
    for (float& value : values.at) value = value * mx::half_factor * scale;
    store(p.out + item * block_part, block_part, values);
  }
}

// Rounds dense sums [rows, columns] into rows of c that lie `stride` apart.
template <mx::Quantizable X>
__global__ void store_tile_kernel(Index rows, Index columns, const float* sums, X* c, Index stride) {
  for (Index item = first_item(); item < rows * columns; item += item_step()) {
    c[item / columns * stride + item % columns] = narrow<X>(sums[item]);
  }
}

}  // namespace gpu

template <mx::Quantizable T>
void launch_kernel(Cuda /*device*/, Queue& queue, const mx::Quantization<T>& p) {
  gpu::run_items(gpu::stream_of(queue), gpu::quantize_kernel<T>, p.rows * p.blocks(), p);
}

template <mx::Quantizable T>
void launch_kernel(Cuda /*device*/, Queue& queue, const mx::Dequantization<T>& p) {
  gpu::run_items(gpu::stream_of(queue), gpu::dequantize_kernel<T>, p.blocks * gpu::parts_in_block, p);
}

// bf16 holds the decoded values exactly, so they go through the tensor cores, a tile of each operand at a time.
template <mx::Quantizable X>
void scaled_mm(Cuda device, Rank& rank, const mx::Product<X>& p, const CallSite& site) {
  Queue& queue = rank.queue();
  const gpu::BlockTiling tiling(p.m, p.n, p.blocks);
  const Workspace workspace(rank, tiling.bytes, site);
  auto* a = reinterpret_cast<bf16*>(workspace.data());
  auto* b = reinterpret_cast<bf16*>(workspace.data() + tiling.b);
  auto* sums = reinterpret_cast<float*>(workspace.data() + tiling.sums);
  for (Index i = 0; i < p.m; i += tiling.rows) {
    const Index rows = min(tiling.rows, p.m - i);
    launch_kernel(device, queue, mx::Dequantization<bf16>{rows * p.blocks, p.a + i * p.blocks, a});
    for (Index j = 0; j < p.n; j += tiling.columns) {
      const Index columns = min(tiling.columns, p.n - j);
      launch_kernel(device, queue, mx::Dequantization<bf16>{columns * p.blocks, p.b + j * p.blocks, b});
      gpu::Blas::of(gpu::device_of(queue))
          .multiply({rows, columns, p.blocks * mx::block_values, Transpose::nt, DType::bf16, DType::f32, a, b, nullptr,
                     sums});
      gpu::run_items(gpu::stream_of(queue), gpu::store_tile_kernel<X>, rows * columns, rows, columns, sums,
                     p.c + i * p.stride + j, p.stride);
    }
  }
}

}  // namespace typeshard::detail
