// Applies a function to the matching elements of operands: a lean kernel for aligned rows, and one for any strides.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "typeshard/backend/cuda/queue.hpp"
#include "typeshard/core/kernel.hpp"

namespace typeshard::detail::gpu {

// Lanes past the end repeat an element, so that a functor sees only values that it was given.
template <int W, Element T>
__device__ __forceinline__ Pack<Wide<T>, W> fetch(const Input<T>& input, Index at, Index stride, Index left) {
  if (input.data != nullptr && stride == 1) return read<W>(input.data + at, left).widened();
  const Wide<T> first = input.data != nullptr ? widen(input.data[at]) : input.value;
  Pack<Wide<T>, W> pack;
  TYPESHARD_EACH_LANE
  for (int i = 0; i < W; ++i) {
    pack.at[i] = input.data == nullptr || stride == 0 || i >= left ? first : widen(input.data[at + i * stride]);
  }
  return pack;
}

template <int W, class Function, class... V>
__device__ __forceinline__ auto mapped(const Function& function, const Pack<V, W>&... in) {
  Pack<decltype(function(in.at[0]...)), W> results;
  TYPESHARD_EACH_LANE
  for (int i = 0; i < W; ++i) results.at[i] = function(in.at[i]...);
  return results;
}

template <std::size_t... K, class Function, int N, Element Out, Element... In>
__device__ __forceinline__ void map_packs(std::index_sequence<K...> /*operands*/, const Function& function,
                                          const Loops<N>& loops, const Packs& packs, Out* out, const Input<In>&... in) {
  constexpr int w = lanes_for<Out, In...>;
  const auto& strides = loops.stride[packs.outer_dims];
  for (Index pack = first_item(); pack < packs.count; pack += item_step()) {
    const Index row = packs.row_of(pack);
    const Index first = (pack - row * packs.per_row) * w;
    const Index left = packs.length - first;
    const Offsets<N> offsets = locate(loops, packs.outer_dims, row);
    store(out + row * packs.length + first, left,
          mapped<w>(function, fetch<w>(in, offsets.at[K] + first * strides[K], strides[K], left)...));
  }
}

template <class Function, int N, Element Out, Element... In>
__global__ void map_kernel(Function function, const __grid_constant__ Loops<N> loops, Packs packs, Out* out,
                           Input<In>... in) {
  map_packs(std::index_sequence_for<In...>{}, function, loops, packs, out, in...);
}

// The packs that a thread of the lean kernel takes, a block apart, so that enough loads are in flight.
inline constexpr unsigned map_depth = 2;

// A matrix of whole packs, which 32 bits can count.
struct EvenPacks {
  unsigned per_row, count;

  __device__ __forceinline__ static unsigned own(unsigned turn) {
    return (blockIdx.x * map_depth + turn) * blockDim.x + threadIdx.x;
  }
};

// A scalar, or dense rows that start at multiples of 16 bytes.
template <Element T>
struct EvenInput {
  Input<T> input;
  Index row_stride;

  bool fits(Index stride) const {
    return input.data == nullptr || (stride == 1 && is_aligned(input.data, 16) && row_stride % lanes_for<T> == 0);
  }
};

// One thread's packs of an operand, on their way from memory.
template <int W, Element T>
class Fetched {
 public:
  __device__ __forceinline__ Fetched(const EvenInput<T>& from, const EvenPacks& packs) : input_(from.input) {
    if (input_.data == nullptr) return;
    TYPESHARD_EACH_LANE
    for (unsigned turn = 0; turn < map_depth; ++turn) {
      const unsigned pack = EvenPacks::own(turn) < packs.count ? EvenPacks::own(turn) : 0;
      const unsigned row = packs.per_row < packs.count ? pack / packs.per_row : 0;
      held_[turn].read(input_.data + row * from.row_stride + Index{pack - row * packs.per_row} * W);
    }
  }

  __device__ __forceinline__ Pack<Wide<T>, W> operator[](unsigned turn) const {
    return input_.data != nullptr ? held_[turn].widened() : load<W>(input_.data, 0, input_.value);
  }

 private:
  Input<T> input_;
  Stored<W, T> held_[map_depth];
};

template <int W, class Function, Element Out, Element... In>
__device__ __forceinline__ void store_fetched(const Function& function, unsigned count, Out* out,
                                              const Fetched<W, In>&... in) {
  TYPESHARD_EACH_LANE
  for (unsigned turn = 0; turn < map_depth; ++turn) {
    if (EvenPacks::own(turn) >= count) return;
    Stored<W, Out> stored;
    stored.set(narrowed<Out>(mapped<W>(function, in[turn]...)));
    stored.write(out + Index{EvenPacks::own(turn)} * W);
  }
}

template <class Function, Element Out, Element... In>
__global__ void even_map_kernel(Function function, EvenPacks packs, Out* out, EvenInput<In>... in) {
  constexpr int w = lanes_for<Out, In...>;
  store_fetched<w>(function, packs.count, out, Fetched<w, In>(in, packs)...);
}

// False if the operands do not suit the lean kernel.
template <std::size_t... K, class Function, int N, Element Out, Element... In>
bool try_even_map(std::index_sequence<K...> /*operands*/, cudaStream_t stream, const Function& function,
                  const Loops<N>& loops, const Packs& packs, Out* out, const Input<In>&... in) {
  if (loops.dims > 2 || packs.length % lanes_for<Out, In...> != 0 || packs.count > INT32_MAX || !is_aligned(out, 16)) {
    return false;
  }
  const Index rows = packs.outer_dims;
  if (!((loops.offset[K] == 0 && EvenInput<In>{in, rows * loops.stride[0][K]}.fits(loops.stride[rows][K])) && ...))
    return false;
  const auto blocks = static_cast<unsigned>(ceil_div(packs.count, Index{block_threads} * map_depth));
  run_blocks(stream, even_map_kernel<Function, Out, In...>, blocks, threads_for(packs.count), function,
             EvenPacks{static_cast<unsigned>(packs.per_row), static_cast<unsigned>(packs.count)}, out,
             EvenInput<In>{in, rows * loops.stride[0][K]}...);
  return true;
}

// The result is dense, and `loops` has the operands' strides.
template <class Function, Element Out, Element... In>
void map(Queue& queue, Function function, const std::type_identity_t<Loops<sizeof...(In)>>& loops, Out* out,
         Input<In>... in) {
  const Packs packs = packs_of(loops, lanes_for<Out, In...>);
  if (try_even_map(std::index_sequence_for<In...>{}, stream_of(queue), function, loops, packs, out, in...)) return;
  run_items(stream_of(queue), map_kernel<Function, sizeof...(In), Out, In...>, packs.count, function, loops, packs, out,
            in...);
}

template <int W, class Function, Element Out, Element... In>
__device__ __forceinline__ void map_pack(Function function, Index global, Index stride, Index left, Out* out,
                                         const Pack<In, W>&... in) {
  if constexpr (sizeof...(In) == 0) {
    // Such a functor is bound by arithmetic, and too long to unroll.
    for (Index i = 0; i < min(W, left); ++i) out[i] = narrow<Out>(function(global + i * stride));
  } else {
    Pack<decltype(function(global, in.at[0]...)), W> results{};
    TYPESHARD_EACH_LANE
    for (int i = 0; i < W; ++i) {
      if (i < left) results.at[i] = function(global + i * stride, in.at[i]...);
    }
    store(out, left, results);
  }
}

// In `positions`, buffer 0 is the whole tensor and buffer 1 our piece.
template <int W, class Function, Element Out, Element... In>
__global__ void map_indexed_kernel(Function function, const __grid_constant__ Copy positions, Packs packs, Out* out,
                                   const In*... in) {
  const Index stride = positions.stride[packs.outer_dims][0];
  for (Index pack = first_item(); pack < packs.count; pack += item_step()) {
    const Index row = packs.row_of(pack);
    const Index first = (pack - row * packs.per_row) * W;
    const Offsets<2> offsets = locate(positions, packs.outer_dims, row);
    const Index local = offsets.at[1] + first;
    const Index left = packs.length - first;
    map_pack<W>(function, offsets.at[0] + first * stride, stride, left, out + local, load<W>(in + local, left)...);
  }
}

}  // namespace typeshard::detail::gpu
