// Stands in for CUB's block-wide reduction, and promises no more than its documentation does.
#pragma once

#include <cuda_runtime.h>

namespace doubles {
void require_block_of(unsigned threads);
}

namespace cub {

template <class T, int Threads>
class BlockReduce {
 public:
  struct TempStorage {
    T values[Threads];
  };

  explicit BlockReduce(TempStorage& storage) : storage_(storage) {}

  // Only thread 0 gets the result, and the storage may be reused only after a further __syncthreads().
  template <class Operation>
  T Reduce(T input, Operation operation) {
    doubles::require_block_of(Threads);
    storage_.values[threadIdx.x] = input;
    __syncthreads();
    if (threadIdx.x != 0) {
      std::memset(static_cast<void*>(&input), 0xff, sizeof input);
      return input;
    }
    for (int step = 1; step < Threads; step *= 2) {
      for (int i = 0; i + step < Threads; i += 2 * step) {
        storage_.values[i] = operation(storage_.values[i], storage_.values[i + step]);
      }
    }
    return storage_.values[0];
  }

 private:
  TempStorage& storage_;
};

}  // namespace cub
