// The GPU's kernels that reduce a dimension to one value. None uses atomics, so results repeat.
#pragma once

#include "typeshard/backend/cuda/fold.hpp"
#include "typeshard/backend/cuda/queue.hpp"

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

// Runs start at multiples of 16 bytes.
__device__ inline Index run_of(Index length, Index chunks) { return ceil_div(ceil_div(length, chunks), 8) * 8; }

// For an `inner` of 1. A block folds one run of a row.
template <int Threads, Reduction Op, Element Out, Element T>
__global__ void reduce_rows_kernel(Pass pass, Out* out, const T* x, Wide<T> divisor) {
  const Index run = run_of(pass.length, pass.chunks);
  for (Index block = blockIdx.x; block < pass.outer * pass.chunks; block += gridDim.x) {
    const Index first = min(block % pass.chunks * run, pass.length);
    const Wide<T> total =
        RowReader<Threads, T>(x + block / pass.chunks * pass.length + first, min(run, pass.length - first))
            .template fold<Op>();
    if (threadIdx.x == 0) out[block] = narrow<Out>(divided(total, divisor));
  }
}

template <Reduction Op, Element V, int W>
__device__ __forceinline__ void fold_lanes(Pack<V, W>& total, const Pack<V, W>& term) {
  TYPESHARD_EACH_LANE
  for (int lane = 0; lane < W; ++lane) total.at[lane] = Fold<Op>{}(total.at[lane], term.at[lane]);
}

// A thread folds a few columns. Chunks interleave, so that neighbouring threads read neighbouring memory.
template <Reduction Op, Element Out, Element T>
__global__ void reduce_columns_kernel(Pass pass, Out* out, const T* x, Wide<T> divisor) {
  constexpr int w = lanes_for<Out, T>;
  // Summing in blocks keeps the error of a long sum small.
  constexpr Index block = 64;
  constexpr int depth = 2 * tile_packs / Stored<w, T>::count;
  const Index per_row = ceil_div(pass.inner, w);
  for (Index item = first_item(); item < pass.outer * pass.chunks * per_row; item += item_step()) {
    const Index row = item / per_row;
    const Index column = item % per_row * w;
    const T* top = x + row / pass.chunks * pass.length * pass.inner + column;
    const auto nothing = load<w>(top, 0, identity<Op, T>);
    auto total = nothing;
    for (Index i = row % pass.chunks; i < pass.length;) {
      auto part = nothing;
      for (const Index end = min(i + block * pass.chunks, pass.length); i < end; i += depth * pass.chunks) {
        Stored<w, T> held[depth];
        TYPESHARD_EACH_LANE
        for (int p = 0; p < depth; ++p) {
          if (i + p * pass.chunks < end)
            held[p] = read<w>(top + (i + p * pass.chunks) * pass.inner, pass.inner - column);
        }
        TYPESHARD_EACH_LANE
        for (int p = 0; p < depth; ++p) {
          if (i + p * pass.chunks < end) fold_lanes<Op>(part, held[p].widened());
        }
      }
      fold_lanes<Op>(total, part);
    }
    TYPESHARD_EACH_LANE
    for (int lane = 0; lane < w; ++lane) total.at[lane] = divided(total.at[lane], divisor);
    store(out + row * pass.inner + column, pass.inner - column, total);
  }
}

// Few long reductions are cut into enough chunks to fill a GPU. The cut depends on the sizes alone.
inline Pass pass_over(Index outer, Index length, Index inner) {
  const Index wanted = inner == 1 ? 2048 / outer : (Index{1} << 19) / (outer * inner);
  return {outer, length, inner, max(1, min(wanted, length / (inner == 1 ? 8192 : 64)))};
}

template <Reduction Op, Element Out, Element T>
void run_pass(cudaStream_t stream, const Pass& pass, Out* out, const T* x, Wide<T> divisor) {
  const Index rows = pass.outer * pass.chunks;
  if (pass.inner == 1) {
    run_readers<T>(
        stream, [](auto threads) { return reduce_rows_kernel<decltype(threads)::value, Op, Out, T>; }, rows,
        pass.length / pass.chunks, pass, out, x, divisor);
  } else {
    run_items(stream, reduce_columns_kernel<Op, Out, T>, rows * ceil_div(pass.inner, lanes_for<Out, T>), pass, out, x,
              divisor);
  }
}

template <Reduction Op, Element T>
void reduce(Queue& queue, Index outer, Index length, Index inner, T* out, const T* x, Wide<T> divisor) {
  if (outer == 0 || inner == 0) return;
  if constexpr (AnyComplex<T>) {
    using Real = RealPart<T>;
    if (inner > 1)
      return reduce<Op>(queue, outer, length, 2 * inner, reinterpret_cast<Real*>(out), reinterpret_cast<const Real*>(x),
                        1);
  }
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

}  // namespace typeshard::detail::gpu
