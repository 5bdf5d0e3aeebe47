// How our kernels are launched, and how their threads divide the work.
#pragma once

#include "typeshard/backend/cuda/api.hpp"
#include "typeshard/core/loops.hpp"

namespace typeshard::detail::gpu {

inline constexpr int warp_threads = 32;
inline constexpr int block_threads = 256;

// Whole warps, and no more of them than the work needs.
inline int threads_for(Index items) {
  return static_cast<int>(min(ceil_div(items, warp_threads) * warp_threads, block_threads));
}

// Kernels stride over their work, so a grid may be smaller than it.
inline unsigned grid_of(Index blocks) { return static_cast<unsigned>(min(blocks, Index{1} << 20)); }

template <class... Parameters, class... Arguments>
void run_blocks(cudaStream_t stream, void (*kernel)(Parameters...), dim3 grid, int threads,
                const Arguments&... arguments) {
  if (grid.x == 0) return;
  await_peer_launches_to_load(reinterpret_cast<const void*>(kernel));
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = dim3(static_cast<unsigned>(threads));
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

// For a kernel that goes from first_item() in steps of item_step().
template <class... Parameters, class... Arguments>
void run_items(cudaStream_t stream, void (*kernel)(Parameters...), Index items, const Arguments&... arguments) {
  run_blocks(stream, kernel, grid_of(ceil_div(items, block_threads)), threads_for(items), arguments...);
}

__device__ inline Index first_item() { return Index{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline Index item_step() { return Index{gridDim.x} * blockDim.x; }

template <int N>
struct Offsets {
  Index at[to_size(N)];
};

// Where iteration i of the outermost `dims` loops lies in each buffer.
template <int N>
__device__ __forceinline__ Offsets<N> locate(const Loops<N>& loops, int dims, Index i) {
  Offsets<N> offsets;
  for (int b = 0; b < N; ++b) offsets.at[b] = loops.offset[b];
  for (int d = dims - 1; d >= 0; --d) {
    const Index outer = d > 0 ? i / loops.count[d] : 0;
    for (int b = 0; b < N; ++b) offsets.at[b] += (i - outer * loops.count[d]) * loops.stride[d][b];
    i = outer;
  }
  return offsets;
}

// The innermost loop cut into packs of some lanes, each of which is one thread's work.
struct Packs {
  int outer_dims;
  Index length;
  Index per_row;
  Index count;

  __device__ Index row_of(Index pack) const { return outer_dims > 0 ? pack / per_row : 0; }
};

template <int N>
Packs packs_of(const Loops<N>& loops, int lanes) {
  const Index length = loops.dims > 0 ? loops.count[loops.dims - 1] : 1;
  const Index per_row = ceil_div(length, lanes);
  return {loops.dims > 0 ? loops.dims - 1 : 0, length, per_row, length > 0 ? loops.size() / length * per_row : 0};
}

}  // namespace typeshard::detail::gpu
