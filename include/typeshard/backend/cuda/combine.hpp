// Kernels that reduce the terms received from a group, and that cast around NCCL's fp32 sums.
#pragma once

#include <cstddef>
#include <span>

#include "typeshard/backend/cuda/fold.hpp"

namespace typeshard::detail::gpu {

// Terms are [parts, count], and are reduced in order. 16-bit ones are summed in fp32 and rounded once.
template <Element T>
__global__ void combine_kernel(Reduction reduction, Index parts, Index count, T* out, const T* terms) {
  constexpr int w = lanes_for<T>;
  for (Index i = first_item() * w; i < count; i += item_step() * w) {
    auto total = load<w>(terms + i, count - i);
    for (Index part = 1; part < parts; ++part) {
      const auto term = load<w>(terms + part * count + i, count - i);
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) {
        Wide<T>& value = total.at[lane];
        if (reduction == Reduction::sum) value = Add{}(value, term.at[lane]);
        if (reduction == Reduction::max) value = Fold<Reduction::max>{}(value, term.at[lane]);
        if (reduction == Reduction::min) value = Fold<Reduction::min>{}(value, term.at[lane]);
      }
    }
    store(out + i, count - i, total);
  }
}

inline void combine_terms(cudaStream_t stream, DType type, Reduction reduction, Index parts, Index count,
                          std::byte* out, const std::byte* terms) {
  if (count == 0) return;
  if (is_complex(type)) count *= 2;
  visit_dtype(part_type(type), [&]<class T>(T /*element*/) {
    run_items(stream, combine_kernel<T>, ceil_div(count, lanes_for<T>), reduction, parts, count,
              reinterpret_cast<T*>(out), reinterpret_cast<const T*>(terms));
  });
}

struct WidenedBox {
  Copy loops;
  Packs packs;
};

inline constexpr int widened_boxes = 8;

template <Half T>
__global__ void widen_kernel(const __grid_constant__ Pack<WidenedBox, widened_boxes> boxes, const T* from, float* to) {
  constexpr int w = lanes_for<T>;
  const WidenedBox& box = boxes.at[blockIdx.y];
  for (Index pack = first_item(); pack < box.packs.count; pack += item_step()) {
    const Index row = box.packs.row_of(pack);
    const Index i = (pack - row * box.packs.per_row) * w;
    const Offsets<2> offsets = locate(box.loops, box.packs.outer_dims, row);
    store(to + offsets.at[1] + i, box.packs.length - i, load<w>(from + offsets.at[0] + i, box.packs.length - i));
  }
}

template <Half T>
void widen_as(cudaStream_t stream, std::span<const Copy> boxes, const std::byte* from, std::byte* to) {
  while (!boxes.empty()) {
    Pack<WidenedBox, widened_boxes> some{};
    Index longest = 0;
    unsigned count = 0;
    for (; count < widened_boxes && count < boxes.size(); ++count) {
      const Copy& box = boxes[count];
      // Not one expression, on which nvcc 13.0 crashes.
      Packs packs{box.dims, 1, 1, box.size()};
      if (has_dense_rows(box)) packs = packs_of(box, lanes_for<T>);
      some.at[count].loops = box;
      some.at[count].packs = packs;
      longest = max(longest, packs.count);
    }
    run_blocks(stream, widen_kernel<T>, dim3(grid_of(ceil_div(longest, block_threads)), count), threads_for(longest),
               some, reinterpret_cast<const T*>(from), reinterpret_cast<float*>(to));
    boxes = boxes.subspan(count);
  }
}

// Copies boxes of bf16 or f16 to floats.
inline void widen_terms(cudaStream_t stream, DType type, std::span<const Copy> boxes, const std::byte* from,
                        std::byte* to) {
  if (type == DType::bf16) widen_as<bf16>(stream, boxes, from, to);
  if (type == DType::f16) widen_as<f16>(stream, boxes, from, to);
}

template <Half T>
__global__ void narrow_kernel(Index count, T* out, const float* sums) {
  constexpr int w = lanes_for<T>;
  for (Index i = first_item() * w; i < count; i += item_step() * w)
    store(out + i, count - i, load<w>(sums + i, count - i));
}

template <Half T>
void narrow_as(cudaStream_t stream, Index count, std::byte* out, const std::byte* sums) {
  run_items(stream, narrow_kernel<T>, ceil_div(count, lanes_for<T>), count, reinterpret_cast<T*>(out),
            reinterpret_cast<const float*>(sums));
}

inline void narrow_sums(cudaStream_t stream, DType type, Index count, std::byte* out, const std::byte* sums) {
  if (type == DType::bf16) narrow_as<bf16>(stream, count, out, sums);
  if (type == DType::f16) narrow_as<f16>(stream, count, out, sums);
}

}  // namespace typeshard::detail::gpu
