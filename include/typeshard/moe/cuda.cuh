// The GPU's kernels for dispatching tokens to experts.
#pragma once

#include <concepts>
#include <cstddef>
#include <cub/device/device_radix_sort.cuh>

#include "typeshard/backend/cuda/kernels.hpp"
#include "typeshard/moe/arguments.hpp"
#include "typeshard/runtime/rank.hpp"

namespace typeshard::detail {
namespace gpu {

template <Floating T>
__global__ void sum_rows_kernel(RowSum<T> p, Index per_row) {
  constexpr int w = lanes_for<T>;
  for (Index item = first_item(); item < p.rows * per_row; item += item_step()) {
    const Index row = item / per_row;
    const Index first = (item - row * per_row) * w;
    Pack<Wide<T>, w> sum{};
    for (Index j = 0; j < p.width; ++j) {
      const Slot index = p.indices[row * p.width + j];
      if (index == no_slot) continue;
      const auto value = load<w>(p.source + index * p.length + first, p.length - first);
      TYPESHARD_EACH_LANE
      for (int i = 0; i < w; ++i) sum.at[i] += value.at[i];
    }
    store(p.out + row * p.length + first, p.length - first, sum);
  }
}

struct Iota {
  __device__ void operator()(Index i, Slot* out) const { out[i] = static_cast<Slot>(i); }
};

// For each destination, and then for each bin, once the keys and the slots have been sorted.
struct FinishSort {
  SlotSort p;
  const unsigned* sorted;

  __device__ Index lower_bound(Index bin) const {
    Index low = 0;
    for (Index high = p.count; low < high;) {
      const Index middle = (low + high) / 2;
      if (sorted[middle] < bin) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  __device__ void operator()(Index i) const {
    if (i < p.count) {
      p.destinations[p.slots[i]] = sorted[i] < p.bins ? static_cast<Slot>(i) : no_slot;
      p.rows[i] = static_cast<Slot>(p.slots[i] / p.width);
    } else {
      p.counts[i - p.count] = static_cast<Slot>(lower_bound(i - p.count + 1) - lower_bound(i - p.count));
    }
  }
};

// Sorts the indices in `destinations` into `slots`, by no more bits than the keys have. Without `workspace`, returns
// its size.
template <std::same_as<SlotSort> Sort>
std::size_t radix_sort(const Sort& p, void* workspace, std::size_t bytes, unsigned* sorted, cudaStream_t stream) {
  int bits = 1;
  while (p.bins >> bits != 0) ++bits;
  // CUB chooses among kernels, which may not be loaded yet.
  await_peer_launches();
  check(cub::DeviceRadixSort::SortPairs(workspace, bytes, reinterpret_cast<const unsigned*>(p.keys), sorted,
                                        static_cast<const Slot*>(p.destinations), p.slots, static_cast<int>(p.count), 0,
                                        bits, stream),
        "sorting tokens");
  return bytes;
}

}  // namespace gpu

template <Floating T>
void launch_kernel(Cuda /*device*/, Queue& queue, const RowSum<T>& p) {
  const Index per_row = ceil_div(p.length, gpu::lanes_for<T>);
  gpu::run_items(gpu::stream_of(queue), gpu::sum_rows_kernel<T>, p.rows * per_row, p, per_row);
}

// A template, so that only a program that sorts compiles CUB's kernels. The workspace holds the sorted keys, then
// CUB's.
template <std::same_as<SlotSort> Sort>
void stable_sort(Cuda /*device*/, Rank& rank, const Sort& p, const CallSite& site) {
  const Index keys_bytes = gpu::room_for(p.count * Index{sizeof(Slot)});
  const std::size_t cub_bytes = p.count == 0 ? 0 : gpu::radix_sort(p, nullptr, 0, nullptr, nullptr);
  const Workspace workspace(rank, keys_bytes + static_cast<Index>(cub_bytes), site);
  auto* sorted = reinterpret_cast<unsigned*>(workspace.data());
  if (p.count > 0) {
    Kernels<Cuda>::for_each(rank.queue(), gpu::Iota{}, p.count, p.destinations);
    gpu::radix_sort(p, workspace.data() + keys_bytes, cub_bytes, sorted, gpu::stream_of(rank.queue()));
  }
  Kernels<Cuda>::for_each(rank.queue(), gpu::FinishSort{p, sorted}, p.count + p.bins);
}

}  // namespace typeshard::detail
