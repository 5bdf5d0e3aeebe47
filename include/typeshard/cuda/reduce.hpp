// Kernels that reduce a dimension to one value, or to its largest few. None uses atomics, so results repeat.
#pragma once

#include "typeshard/core/kernel_arguments.hpp"
#include "typeshard/cuda/fold.hpp"
#include "typeshard/cuda/queue.hpp"

namespace typeshard::detail::gpu {

// One pass over x [outer, length, inner], which leaves [outer, chunks, inner].
struct Pass {
  Index outer, length, inner, chunks;
};

template <Element V>
__device__ __forceinline__ V divided(V total, [[maybe_unused]] V divisor) {
  if constexpr (Floating<V>) total /= divisor;
  return total;
}

// For an `inner` of 1. A block folds one run of a row.
template <int Threads, Reduction Op, Element Out, Element T>
__global__ void reduce_rows_kernel(Pass pass, Out* out, const T* x, Wide<T> divisor) {
  const Index run = ceil_div(ceil_div(pass.length, pass.chunks), 8) * 8;
  for (Index block = blockIdx.x; block < pass.outer * pass.chunks; block += gridDim.x) {
    const Index first = lesser(block % pass.chunks * run, pass.length);
    const Wide<T> total =
        fold_row<Threads, Op>(x + block / pass.chunks * pass.length + first, lesser(run, pass.length - first));
    if (threadIdx.x == 0) out[block] = narrow<Out>(divided(total, divisor));
  }
}

// A thread folds a few columns. Chunks interleave, so that neighbouring threads read neighbouring memory.
template <Reduction Op, Element Out, Element T>
__global__ void reduce_columns_kernel(Pass pass, Out* out, const T* x, Wide<T> divisor) {
  constexpr int w = lanes_for<Out, T>;
  // Summing in stretches keeps the error of a long sum small.
  constexpr Index stretch = 64;
  const Fold<Op> fold;
  const Index per_row = ceil_div(pass.inner, w);
  for (Index item = first_item(); item < pass.outer * pass.chunks * per_row; item += item_step()) {
    const Index row = item / per_row;
    const Index column = item % per_row * w;
    const T* top = x + row / pass.chunks * pass.length * pass.inner + column;
    auto total = load<w>(top, 0, identity<Op, T>);
    for (Index i = row % pass.chunks; i < pass.length;) {
      auto part = load<w>(top, 0, identity<Op, T>);
      for (const Index end = lesser(i + stretch * pass.chunks, pass.length); i < end; i += pass.chunks) {
        const auto pack = load<w>(top + i * pass.inner, pass.inner - column);
        TYPESHARD_EACH_LANE
        for (int lane = 0; lane < w; ++lane) part.at[lane] = fold(part.at[lane], pack.at[lane]);
      }
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) total.at[lane] = fold(total.at[lane], part.at[lane]);
    }
    TYPESHARD_EACH_LANE
    for (int lane = 0; lane < w; ++lane) total.at[lane] = divided(total.at[lane], divisor);
    store(out + row * pass.inner + column, pass.inner - column, total);
  }
}

// Few long reductions are cut into enough chunks to fill a GPU. The cut depends on the sizes alone.
inline Pass pass_over(Index outer, Index length, Index inner) {
  const Index wanted = inner == 1 ? 2048 / outer : (Index{1} << 19) / (outer * inner);
  return {outer, length, inner, greater(1, lesser(wanted, length / (inner == 1 ? 4096 : 32)))};
}

template <Reduction Op, Element Out, Element T>
void run_pass(cudaStream_t stream, const Pass& pass, Out* out, const T* x, Wide<T> divisor) {
  const Index rows = pass.outer * pass.chunks;
  if (pass.inner == 1) {
    run_rows(stream, reduce_rows_kernel<warp_threads, Op, Out, T>, reduce_rows_kernel<block_threads, Op, Out, T>, rows,
             pass.length / pass.chunks, pass, out, x, divisor);
  } else {
    run_items(stream, reduce_columns_kernel<Op, Out, T>, rows * ceil_div(pass.inner, lanes_for<Out, T>), pass, out, x,
              divisor);
  }
}

struct Better {
  template <class V>
  __device__ __forceinline__ Candidate<V> operator()(const Candidate<V>& a, const Candidate<V>& b) const {
    return b.beats(a) ? b : a;
  }
};

// Calls put(place, candidate) on one thread for the best k of get(0) to get(length - 1), in order. Each thread offers
// the best of its share, and only the one that wins a round looks through its share again.
template <int Threads, class V, class Get, class Put>
__device__ __forceinline__ void select_best(Index length, Index k, Get get, Put put) {
  Candidate<V> offer{V{}, -1};
  Candidate<V> winner = offer;
  for (Index place = 0; place < k; ++place) {
    if (place == 0 || (winner.index >= 0 && winner.index == offer.index)) {
      offer = {V{}, -1};
      for (Index i = threadIdx.x; i < length; i += Threads) {
        const Candidate<V> candidate = get(i);
        if (candidate.beats(offer) && (place == 0 || winner.beats(candidate))) offer = candidate;
      }
    }
    winner = across_block<Threads>(offer, Better{});
    if (threadIdx.x == 0) put(place, winner);
  }
}

template <int Threads, Element T>
__global__ void best_of_rows_kernel(Rows rows, Index k, Candidate<Wide<T>>* out, const T* x) {
  using Entry = Candidate<Wide<T>>;
  for (Index row = blockIdx.x; row < rows.count; row += gridDim.x) {
    select_best<Threads, Wide<T>>(
        rows.length, k, [&](Index i) { return Entry{widen(x[row * rows.length + i]), rows.offset + i}; },
        [&](Index place, const Entry& best) { out[row * k + place] = best; });
  }
}

template <int Threads, Element T>
__global__ void best_of_parts_kernel(Index rows, Index k, Parts<Candidate<Wide<T>>> parts, T* values, Index* indices) {
  for (Index row = blockIdx.x; row < rows; row += gridDim.x) {
    select_best<Threads, Wide<T>>(
        parts.count * k, k, [&](Index i) { return parts.data[(i / k * rows + row) * k + i % k]; },
        [&](Index place, const Candidate<Wide<T>>& best) {
          values[row * k + place] = narrow<T>(best.value);
          indices[row * k + place] = best.index;
        });
  }
}

struct ReduceKernels {
  // Reduces x [outer, length, inner] along its middle, and divides by `divisor`.
  template <Reduction Op, Element T>
  static void reduce(Queue& queue, Index outer, Index length, Index inner, T* out, const T* x, Wide<T> divisor) {
    if (outer == 0 || inner == 0) return;
    cudaStream_t stream = stream_of(queue);
    Pass pass = pass_over(outer, length, inner);
    if (pass.chunks == 1) {
      run_pass<Op>(stream, pass, out, x, divisor);
      return;
    }
    // Each pass leaves at most 2^19 values, and far fewer than the one before, so all fit side by side.
    auto* partial = reinterpret_cast<Wide<T>*>(device_of(queue).workspace());
    run_pass<Op>(stream, pass, partial, x, 1);
    for (pass = pass_over(outer, pass.chunks, inner); pass.chunks > 1; pass = pass_over(outer, pass.chunks, inner)) {
      Wide<T>* next = partial + outer * pass.length * inner;
      run_pass<Op>(stream, pass, next, partial, 1);
      partial = next;
    }
    run_pass<Op>(stream, pass, out, partial, divisor);
  }

  // The best k of each row, in order, with their indices in the whole row.
  template <Element T>
  static void best_of_rows(Queue& queue, const Rows& rows, Index k, Candidate<Wide<T>>* out, const T* x) {
    run_rows(stream_of(queue), best_of_rows_kernel<warp_threads, T>, best_of_rows_kernel<block_threads, T>, rows.count,
             rows.length, rows, k, out, x);
  }

  // Merges candidates [parts, rows, k].
  template <Element T>
  static void best_of_parts(Queue& queue, Index rows, Index k, const Parts<Candidate<Wide<T>>>& parts,
                            Candidate<Wide<T>>* /*merged*/, T* values, Index* indices) {
    run_rows(stream_of(queue), best_of_parts_kernel<warp_threads, T>, best_of_parts_kernel<block_threads, T>, rows,
             parts.count * k, rows, k, parts, values, indices);
  }
};

}  // namespace typeshard::detail::gpu
