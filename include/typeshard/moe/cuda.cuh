// The GPU's kernels for grouped MLPs and for dispatch.
#pragma once

#include <concepts>
#include <cstddef>
#include <cub/device/device_radix_sort.cuh>

#include "typeshard/backend/cuda/elementwise.hpp"
#include "typeshard/backend/cuda/workspace.hpp"
#include "typeshard/moe/arguments.hpp"

namespace typeshard::detail::gpu {

template <class Step>
__global__ void step_kernel(Index count, Step step) {
  for (Index i = first_item(); i < count; i += item_step()) step(i);
}

// A row's features cut into packs, none of which crosses from one block of gates to the next.
struct PairPacks {
  Index block, per_block, per_row;

  struct Place {
    Index feature, gate, left;
  };

  template <int W>
  __device__ __forceinline__ Place at(Index pack) const {
    const Index run = per_block < per_row ? pack / per_block : 0;
    const Index within = (pack - run * per_block) * W;
    return Place{run * block + within, 2 * run * block + within, block - within};
  }
};

inline PairPacks pair_packs(Index features, Index block, int lanes) {
  const Index per_block = ceil_div(block, lanes);
  return PairPacks{block, per_block, features > 0 ? features / block * per_block : 0};
}

template <Floating T>
__global__ void glu_kernel(Glu<T> p, PairPacks packs) {
  constexpr int w = lanes_for<T>;
  for (Index item = first_item(); item < p.rows * packs.per_row; item += item_step()) {
    const Index row = item / packs.per_row;
    const PairPacks::Place place = packs.at<w>(item - row * packs.per_row);
    auto values = load<w>(p.gate + row * p.stride + place.gate, place.left);
    const auto up = load<w>(p.up + row * p.stride + place.gate, place.left);
    const Wide<T> scale = p.scale != nullptr ? p.scale[row] : 1;
    TYPESHARD_EACH_LANE
    for (int i = 0; i < w; ++i) values.at[i] = UnaryFunction<Unary::silu>{}(values.at[i]) * up.at[i] * scale;
    store(p.out + row * p.out_stride + place.feature, place.left, values);
  }
}

inline constexpr int glu_gradient_threads = 64;

// A block takes a row, since the scale's gradient is a sum over it.
template <Floating T>
__global__ void glu_gradient_kernel(GluGradient<T> p, PairPacks packs) {
  constexpr int w = lanes_for<T>;
  for (Index row = blockIdx.x; row < p.rows; row += gridDim.x) {
    const Wide<T> scale = p.scale != nullptr ? p.scale[row] : 1;
    Wide<T> dot = 0;
    for (Index pack = threadIdx.x; pack < packs.per_row; pack += glu_gradient_threads) {
      const PairPacks::Place place = packs.at<w>(pack);
      const Index at = 2 * row * p.features + place.gate;
      auto gates = load<w>(p.pairs + at, place.left);
      auto ups = load<w>(p.pairs + at + p.block, place.left);
      const auto g = load<w>(p.g + row * p.features + place.feature, place.left);
      TYPESHARD_EACH_LANE
      for (int i = 0; i < w; ++i) {
        const Wide<T> gate = gates.at[i];
        const Wide<T> open = sigmoid_of(gate);
        const Wide<T> passed = g.at[i] * open;
        dot += passed * gate * ups.at[i];
        gates.at[i] = passed * scale * ups.at[i] * (1 + gate * (1 - open));
        ups.at[i] = passed * scale * gate;
      }
      store(p.d_pairs + at, place.left, gates);
      store(p.d_pairs + at + p.block, place.left, ups);
    }
    if (p.d_scale == nullptr) continue;
    dot = across_block<glu_gradient_threads>(dot, Add{});
    if (threadIdx.x == 0) p.d_scale[row] = dot;
  }
}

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

struct ExpertKernels {
  // cuBLASLt has no SwiGLU epilogue, so FC1's output is written whole, and one launch gates all groups.
  static constexpr Index tile_rows = 0;
  static constexpr Index tile_features = 0;

  template <class Step>
  static void each(Queue& queue, Index count, const Step& step) {
    run_items(stream_of(queue), step_kernel<Step>, count, count, step);
  }

  template <Floating T>
  static void glu(Queue& queue, const Glu<T>& p) {
    const PairPacks packs = pair_packs(p.features, p.block, lanes_for<T>);
    run_items(stream_of(queue), glu_kernel<T>, p.rows * packs.per_row, p, packs);
  }

  template <Floating T>
  static void glu_gradient(Queue& queue, const GluGradient<T>& p) {
    run_blocks(stream_of(queue), glu_gradient_kernel<T>, grid_of(p.rows), glu_gradient_threads, p,
               pair_packs(p.features, p.block, lanes_for<T>));
  }

  template <Floating T>
  static void sum_rows(Queue& queue, const RowSum<T>& p) {
    const Index per_row = ceil_div(p.length, lanes_for<T>);
    run_items(stream_of(queue), sum_rows_kernel<T>, p.rows * per_row, p, per_row);
  }

  // The sorted keys, and then CUB's own. These two are templates so that only a program that sorts compiles CUB's
  // kernels.
  template <std::same_as<SlotSort> Sort>
  static Index sort_scratch_bytes(const Sort& p) {
    return p.count == 0 ? 0 : keys_bytes(p) + static_cast<Index>(radix_sort(p, nullptr, 0, nullptr, nullptr));
  }

  template <std::same_as<SlotSort> Sort>
  static void sort(Queue& queue, const Sort& p, std::byte* workspace) {
    auto* sorted = reinterpret_cast<unsigned*>(workspace);
    if (p.count > 0) {
      each(queue, p.count, NumberSlots{p.places});
      radix_sort(p, workspace + keys_bytes(p), radix_sort(p, nullptr, 0, nullptr, nullptr), sorted, stream_of(queue));
    }
    each(queue, p.count + p.bins, FinishSort{p, sorted});
  }

 private:
  static Index keys_bytes(const SlotSort& p) { return room_for(p.count * Index{sizeof(Slot)}); }

  // Sorts the numbers in `places` into `slots`, by no more bits than the keys have. Without `room`, returns its size.
  template <std::same_as<SlotSort> Sort>
  static std::size_t radix_sort(const Sort& p, void* room, std::size_t bytes, unsigned* sorted, cudaStream_t stream) {
    int bits = 1;
    while (p.bins >> bits != 0) ++bits;
    // CUB chooses among kernels, which may not be loaded yet.
    await_peer_launches();
    check(cub::DeviceRadixSort::SortPairs(room, bytes, reinterpret_cast<const unsigned*>(p.keys), sorted,
                                          static_cast<const Slot*>(p.places), p.slots, static_cast<int>(p.count), 0,
                                          bits, stream),
          "sorting tokens");
    return bytes;
  }
};

}  // namespace typeshard::detail::gpu
