// The GPU's kernels for dispatching tokens to experts.
#pragma once

#include <concepts>
#include <cstddef>
#include <cub/device/device_radix_sort.cuh>

#include "typeshard/backend/cuda/kernels.hpp"
#include "typeshard/moe/arguments.hpp"

namespace typeshard::detail {
namespace gpu {

template <Floating T>
__global__ void sum_rows_kernel(RowSum<T> p, Index per_row) {
  constexpr int w = lanes_for<T>;
  for (Index item = first_item(); item < p.rows * per_row; item += item_step()) {
    const Index row = item / per_row;
    const Index first = (item - row * per_row) * w;
    Pack<Wide<T>, w> sum{};
    for (Index j = 0; j < p.terms; ++j) {
      const Slot place = p.places[row * p.terms + j];
      if (place == no_slot) continue;
      const auto term = load<w>(p.source + place * p.length + first, p.length - first);
      TYPESHARD_EACH_LANE
      for (int i = 0; i < w; ++i) sum.at[i] += term.at[i];
    }
    store(p.out + row * p.length + first, p.length - first, sum);
  }
}

struct NumberSlots {
  Slot* out;

  __device__ void operator()(Index i) const { out[i] = static_cast<Slot>(i); }
};

// For each place, and then for each bin, once the keys and the slots have been sorted.
struct FinishSort {
  SlotSort p;
  const unsigned* sorted;

  __device__ Index start_of(Index bin) const {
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
      p.places[p.slots[i]] = sorted[i] < p.bins ? static_cast<Slot>(i) : no_slot;
      p.rows[i] = static_cast<Slot>(p.slots[i] / p.width);
    } else {
      p.counts[i - p.count] = static_cast<Slot>(start_of(i - p.count + 1) - start_of(i - p.count));
    }
  }
};

}  // namespace gpu

template <Floating T>
void launch_kernel(Cuda /*device*/, Queue& queue, const RowSum<T>& p) {
  const Index per_row = ceil_div(p.length, gpu::lanes_for<T>);
  gpu::run_items(gpu::stream_of(queue), gpu::sum_rows_kernel<T>, p.rows * per_row, p, per_row);
}

template <>
struct SlotSorter<Cuda> {
  // The sorted keys, and then CUB's own. These two are templates so that only a program that sorts compiles CUB's
  // kernels.
  template <std::same_as<SlotSort> Sort>
  static Index workspace_bytes(const Sort& p) {
    return p.count == 0 ? 0 : keys_bytes(p) + static_cast<Index>(radix_sort(p, nullptr, 0, nullptr, nullptr));
  }

  template <std::same_as<SlotSort> Sort>
  static void run(Queue& queue, const Sort& p, std::byte* workspace) {
    auto* sorted = reinterpret_cast<unsigned*>(workspace);
    if (p.count > 0) {
      Kernels<Cuda>::for_each(queue, gpu::NumberSlots{p.places}, p.count);
      radix_sort(p, workspace + keys_bytes(p), radix_sort(p, nullptr, 0, nullptr, nullptr), sorted,
                 gpu::stream_of(queue));
    }
    Kernels<Cuda>::for_each(queue, gpu::FinishSort{p, sorted}, p.count + p.bins);
  }

 private:
  static Index keys_bytes(const SlotSort& p) { return gpu::room_for(p.count * Index{sizeof(Slot)}); }

  // Sorts the numbers in `places` into `slots`, by no more bits than the keys have. Without `room`, returns its size.
  template <std::same_as<SlotSort> Sort>
  static std::size_t radix_sort(const Sort& p, void* room, std::size_t bytes, unsigned* sorted, cudaStream_t stream) {
    int bits = 1;
    while (p.bins >> bits != 0) ++bits;
    // CUB chooses among kernels, which may not be loaded yet.
    gpu::await_peer_launches();
    gpu::check(cub::DeviceRadixSort::SortPairs(room, bytes, reinterpret_cast<const unsigned*>(p.keys), sorted,
                                               static_cast<const Slot*>(p.places), p.slots, static_cast<int>(p.count),
                                               0, bits, stream),
               "sorting tokens");
    return bytes;
  }
};

}  // namespace typeshard::detail
