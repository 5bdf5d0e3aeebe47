// Stands in for CUB's device-wide radix sort of 32-bit keys and values.
#pragma once

#include <cuda_runtime.h>

namespace doubles {

struct PairSort {
  const unsigned* keys;
  unsigned* sorted_keys;
  const int* values;
  int* sorted_values;
  int count, begin_bit, end_bit;
};

cudaError_t sort_pairs(void* room, std::size_t& bytes, const PairSort& sort, cudaStream_t stream);

}  // namespace doubles

namespace cub {

struct DeviceRadixSort {
  // Without `room`, only says how many bytes that must have.
  static cudaError_t SortPairs(void* room, std::size_t& bytes, const unsigned* keys, unsigned* sorted_keys,
                               const int* values, int* sorted_values, int count, int begin_bit, int end_bit,
                               cudaStream_t stream) {
    return doubles::sort_pairs(room, bytes, {keys, sorted_keys, values, sorted_values, count, begin_bit, end_bit},
                               stream);
  }
};

}  // namespace cub
