// The GPU measures a row's exponentials in one pass over it, where the formula takes two.
#pragma once

#include "typeshard/backend/cuda/kernels.hpp"
#include "typeshard/ops/softmax.hpp"

namespace typeshard::detail::gpu {

// A thread rescales its sum whenever its peak rises.
template <int Threads, Floating T>
__device__ __forceinline__ Exponentials<Wide<T>> exponentials_of(const Row<Threads>& row, const T* x) {
  using V = Wide<T>;
  RowReader<Threads, T> reader(x, row.length);
  Exponentials<V> own{lowest<T>, 0};
  reader.each_tile([&] {
    const V peak = reader.fold_tile(own.peak, Higher{}, Identity{});
    const V shift = shift_for(peak);
    const V sum = reader.fold_tile(0, Add{}, [shift](V value) { return math::exp_for<T>(value - shift); });
    own.sum = own.sum * math::exp_for<T>(own.peak - shift) + sum;
    own.peak = peak;
  });
  const V peak = across_block<Threads>(own.peak, Higher{});
  return {peak, across_block<Threads>(own.sum * math::exp_for<T>(own.peak - shift_for(peak)), Add{})};
}

}  // namespace typeshard::detail::gpu
