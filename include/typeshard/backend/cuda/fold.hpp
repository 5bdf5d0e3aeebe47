// Sums, maxima and minima over the threads of a block.
#pragma once

#include <concepts>
#include <cub/block/block_reduce.cuh>
#include <type_traits>

#include "typeshard/backend/cuda/packs.hpp"
#include "typeshard/core/math.hpp"

namespace typeshard::detail::gpu {

// NaN stays out of a peak, and shows in the sum.
struct Higher {
  template <Floating V>
  __device__ __forceinline__ V operator()(V a, V b) const {
    return std::fmax(a, b);
  }
};

// What to subtract from scores whose largest is `peak`: -inf less -inf would be NaN.
template <Floating V>
__device__ __forceinline__ V shift_for(V peak) {
  return peak == lowest<V> ? 0 : peak;
}

// The 16-byte loads that a thread needs in flight to keep memory busy.
inline constexpr int tile_packs = 4;

// Every thread of the block calls this, and gets the result. The order of the fold is fixed.
template <int Threads, class V, class Operation>
__device__ __forceinline__ V across_block(V value, Operation operation) {
  using Reduce = cub::BlockReduce<V, Threads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ V shared;
  const V total = Reduce(storage).Reduce(value, operation);
  if (threadIdx.x == 0) shared = total;
  __syncthreads();
  const V result = shared;
  // The next call reuses both.
  __syncthreads();
  return result;
}

// A row, as a whole block reads it: in tiles, of which each thread holds a few packs in registers. A row of one tile
// is read once, however many passes go over it.
template <int Threads, Element T, int W = lanes_for<T>>
class RowReader {
 public:
  __device__ __forceinline__ RowReader(const T* x, Index length) : x_(x), length_(length) {}

  // Calls visit() with each tile in hand.
  template <class Visit>
  __device__ __forceinline__ void each_tile(Visit visit) {
    for (Index start = 0; start < length_; start += tile) {
      if (start != start_) take(start);
      visit();
    }
  }

  // Calls visit(place in the row, elements left, values) on this thread's packs of the tile in hand.
  template <class Visit>
  __device__ __forceinline__ void each_pack(Visit visit) const {
    TYPESHARD_EACH_LANE
    for (int p = 0; p < tile_packs; ++p) {
      if (place(p) < size_) visit(start_ + place(p), size_ - place(p), held_[p].widened());
    }
  }

  // Of term(value) over this thread's share of the tile in hand.
  template <class Operation, class Term>
  __device__ __forceinline__ Wide<T> fold_tile(Wide<T> total, Operation operation, Term term) const {
    each_pack([&](Index /*at*/, int left, const Pack<Wide<T>, W>& pack) {
      Wide<T> part = term(pack.at[0]);
      TYPESHARD_EACH_LANE
      for (int lane = 1; lane < W; ++lane) {
        const Wide<T> next = operation(part, term(pack.at[lane]));
        part = lane < left ? next : part;
      }
      total = operation(total, part);
    });
    return total;
  }

  // Over the row. Every thread of the block calls this, and gets the result.
  template <Reduction Op>
  __device__ __forceinline__ Wide<T> fold() {
    Wide<T> total = identity<Op, T>;
    each_tile([&] { total = Fold<Op>{}(total, fold_tile(identity<Op, T>, Fold<Op>{}, Identity{})); });
    return across_block<Threads>(total, Fold<Op>{});
  }

 private:
  static constexpr int tile = Threads * tile_packs * W;

  __device__ __forceinline__ static int place(int p) { return (p * Threads + static_cast<int>(threadIdx.x)) * W; }

  __device__ __forceinline__ void take(Index start) {
    start_ = start;
    size_ = static_cast<int>(min(length_ - start, tile));
    TYPESHARD_EACH_LANE
    for (int p = 0; p < tile_packs; ++p) {
      if (place(p) < size_) held_[p] = read<W>(x_ + start + place(p), size_ - place(p));
    }
  }

  const T* x_;
  Index length_;
  Index start_ = -1;
  int size_ = 0;
  Stored<W, T> held_[tile_packs];
};

// One block a row, of the size that suits a RowReader of T. `kernel_for` takes that size as a std::integral_constant.
template <Element T, class KernelFor, class... Arguments>
void run_readers(cudaStream_t stream, KernelFor kernel_for, Index rows, Index length, const Arguments&... arguments) {
  const auto run = [&](auto threads) { run_blocks(stream, kernel_for(threads), grid_of(rows), threads, arguments...); };
  if (length <= warp_threads * tile_packs * lanes_for<T>) {
    run(std::integral_constant<int, warp_threads>{});
  } else {
    run(std::integral_constant<int, block_threads>{});
  }
}

}  // namespace typeshard::detail::gpu
