// One row, as a functor of `for_each_row` sees it on a GPU: every thread of a block calls the functor for it.
#pragma once

#include "typeshard/backend/cuda/fold.hpp"
#include "typeshard/backend/cuda/map.hpp"

namespace typeshard::detail::gpu {

// backend/cpu/row.hpp says what the members do. Every thread gets the result of a reduction.
template <int Threads>
struct Row {
  static constexpr int threads = Threads;

  Index index;
  Index length;

  __device__ __forceinline__ Index start() const { return index * length; }
  __device__ __forceinline__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ __forceinline__ static void sync() { __syncthreads(); }

  template <Reduction Op, Element V>
  __device__ __forceinline__ static V all_reduce(Fold<Op> op, V value) {
    return across_block<Threads>(value, op);
  }

  template <class Function, Element Out, class... In>
  __device__ __forceinline__ void map(const Function& function, Out* out, const In&... in) const {
    map_inputs(function, out, input_of(in)...);
  }

  template <Reduction Op, Element T>
  __device__ __forceinline__ Wide<T> reduce(Fold<Op> /*op*/, const T* x) const {
    return RowReader<Threads, T>(x, length).template fold<Op>();
  }

  template <Reduction Op, class Term, Floating T, Element... Others>
  __device__ __forceinline__ Wide<T> reduce(Fold<Op> op, const Term& term, const T* x, Input<Others>... others) const {
    constexpr int w = lanes_for<T, Others...>;
    Wide<T> total = identity<Op, T>;
    for (Index i = Index{thread()} * w; i < length; i += Index{Threads} * w) {
      const auto terms = mapped<w>(term, read<w>(x + i, length - i).widened(), fetch<w>(others, i, 1, length - i)...);
      auto part = static_cast<Wide<T>>(terms.at[0]);
      TYPESHARD_EACH_LANE
      for (int lane = 1; lane < w; ++lane) {
        if (lane < length - i) part = op(part, static_cast<Wide<T>>(terms.at[lane]));
      }
      total = op(total, part);
    }
    return across_block<Threads>(total, op);
  }

 private:
  template <class Function, Element Out, Element... In>
  __device__ __forceinline__ void map_inputs(const Function& function, Out* out, const Input<In>&... in) const {
    constexpr int w = lanes_for<Out, In...>;
    for (Index i = Index{thread()} * w; i < length; i += Index{Threads} * w) {
      store(out + i, length - i, mapped<w>(function, fetch<w>(in, i, 1, length - i)...));
    }
  }
};

template <int Threads, class Function, class... Pointers>
__global__ void each_row_kernel(Function function, Index rows, Index length, Pointers... data) {
  for (Index row = blockIdx.x; row < rows; row += gridDim.x) function(Row<Threads>{row, length}, data...);
}

}  // namespace typeshard::detail::gpu
