// Sums, maxima and minima: of two values, and over the threads of a block.
#pragma once

#include <concepts>
#include <cub/block/block_reduce.cuh>
#include <type_traits>

#include "typeshard/core/device.hpp"
#include "typeshard/cuda/threads.hpp"

namespace typeshard::detail::gpu {

// Unsigned arithmetic wraps where signed would be undefined.
template <Element V>
__device__ __forceinline__ auto wrapping(V x) {
  if constexpr (Integer<V>) {
    return static_cast<std::make_unsigned_t<V>>(x);
  } else {
    return x;
  }
}

template <Reduction Op, Element T>
inline constexpr Wide<T> identity = Op == Reduction::sum ? Wide<T>{} : (Op == Reduction::max ? lowest<T> : highest<T>);

// NaN wins, as in PyTorch.
template <Reduction Op>
struct Fold {
  template <Element V>
  __device__ __forceinline__ V operator()(V a, V b) const {
    if constexpr (Op == Reduction::sum) {
      return static_cast<V>(wrapping(a) + wrapping(b));
    } else {
      if constexpr (Floating<V>) {
        if (__builtin_isnan(a)) return a;
      }
      return (Op == Reduction::max ? a > b : a < b) ? a : b;
    }
  }
};

using Add = Fold<Reduction::sum>;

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

// The fold of term(x[i]) over a row, by a whole block. The term of `padding` must change nothing.
template <int Threads, Reduction Op, Element T, class Term>
__device__ __forceinline__ Wide<T> fold_row(const T* x, Index length, Wide<T> padding, Term term) {
  constexpr int w = lanes_for<T>;
  const Fold<Op> fold;
  Wide<T> total = identity<Op, T>;
  for (Index i = Index{threadIdx.x} * w; i < length; i += Index{Threads} * w) {
    const auto pack = load<w>(x + i, length - i, padding);
    Wide<T> part = term(pack.at[0]);
    TYPESHARD_EACH_LANE
    for (int lane = 1; lane < w; ++lane) part = fold(part, term(pack.at[lane]));
    total = fold(total, part);
  }
  return across_block<Threads>(total, fold);
}

template <int Threads, Reduction Op, Element T>
__device__ __forceinline__ Wide<T> fold_row(const T* x, Index length) {
  return fold_row<Threads, Op>(x, length, identity<Op, T>, [](Wide<T> value) { return value; });
}

// One block a row: a single warp if the rows are short. The two kernels differ only in their number of threads.
template <class... Parameters, class... Arguments>
void run_rows(cudaStream_t stream, void (*short_rows)(Parameters...), void (*long_rows)(Parameters...), Index rows,
              Index length, const Arguments&... arguments) {
  const bool is_short = length <= 512;
  run_blocks(stream, is_short ? short_rows : long_rows, grid_of(rows), is_short ? warp_threads : block_threads,
             arguments...);
}

}  // namespace typeshard::detail::gpu
