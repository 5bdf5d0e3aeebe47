// The GPU's optimizer kernels. One launch serves many tensors, since a model has hundreds of small ones.
#pragma once

#include "typeshard/backend/cuda/fold.hpp"
#include "typeshard/backend/cuda/options.hpp"
#include "typeshard/backend/cuda/queue.hpp"
#include "typeshard/train/optim/arguments.hpp"

namespace typeshard::detail {
namespace gpu {

// Fits the 4 KiB of parameters that every GPU takes.
template <class Piece>
struct TensorBatch {
  static constexpr int capacity = 32;

  Piece pieces[capacity];
  // Piece i has the blocks from `starts[i]` up to `starts[i + 1]`.
  unsigned starts[capacity + 1];
};

// A thread's part of its block's piece: `lanes` elements from `first`, then from every `step` further on.
struct ThreadShare {
  int piece;
  Index first, step;
};

template <class Piece>
__device__ __forceinline__ ThreadShare share_in(const TensorBatch<Piece>& batch, int lanes) {
  int piece = 0;
  while (blockIdx.x >= batch.starts[piece + 1]) ++piece;
  const Index block = blockIdx.x - batch.starts[piece];
  const Index blocks = batch.starts[piece + 1] - batch.starts[piece];
  return ThreadShare{piece, (block * block_threads + threadIdx.x) * lanes, blocks * block_threads * lanes};
}

// Calls launch(batch, blocks). The cut depends on the sizes alone, so sums repeat.
template <class Piece, class Launch>
void for_each_batch(std::span<const Piece> pieces, Launch launch) {
  constexpr Index elements_per_block = 8192;
  constexpr Index most_blocks = 8192;
  for (std::size_t next = 0; next < pieces.size();) {
    TensorBatch<Piece> batch{};
    int size = 0;
    for (; size < TensorBatch<Piece>::capacity && next < pieces.size(); ++size, ++next) {
      const Index blocks = min(ceil_div(pieces[next].count, elements_per_block), most_blocks);
      batch.pieces[size] = pieces[next];
      batch.starts[size + 1] = batch.starts[size] + static_cast<unsigned>(blocks);
    }
    if (batch.starts[size] > 0) launch(batch, batch.starts[size]);
  }
}

// In double, where the square of no float overflows.
template <Floating T>
__global__ void squares_kernel(const __grid_constant__ TensorBatch<Elements> batch, double* sums) {
  constexpr int w = lanes_for<T>;
  const ThreadShare share = share_in(batch, w);
  const Elements piece = batch.pieces[share.piece];
  double sum = 0;
  for (Index i = share.first; i < piece.count; i += share.step) {
    const auto pack = load<w>(static_cast<const T*>(piece.data) + i, piece.count - i);
    TYPESHARD_EACH_LANE
    for (int lane = 0; lane < w; ++lane) sum += static_cast<double>(pack.at[lane]) * static_cast<double>(pack.at[lane]);
  }
  sum = across_block<block_threads>(sum, Add{});
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

template <int Threads>
__global__ void add_sums_kernel(const double* sums, Index count, double* total) {
  const double sum = RowReader<Threads, double>(sums, count).template fold<Reduction::sum>();
  if (threadIdx.x == 0) *total += sum;
}

template <Floating T, class Rule>
__global__ void update_kernel(const __grid_constant__ TensorBatch<Update<Rule>> batch) {
  constexpr int w = lanes_for<T>;
  using V = Wide<T>;
  const ThreadShare share = share_in(batch, w);
  const Update<Rule> piece = batch.pieces[share.piece];
  auto* weights = static_cast<T*>(piece.weight);
  auto* masters = Half<T> ? static_cast<V*>(piece.master) : nullptr;
  auto* firsts = static_cast<V*>(piece.first);
  auto* seconds = static_cast<V*>(piece.second);
  for (Index i = share.first; i < piece.count; i += share.step) {
    const Index left = piece.count - i;
    auto weight = load<w>(weights + i, left);
    if (masters != nullptr) {
      const auto master = load<w>(masters + i, left);
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) {
        if (widen(narrow<T>(master.at[lane])) == weight.at[lane]) weight.at[lane] = master.at[lane];
      }
    }
    if (piece.gradient != nullptr) {
      const auto gradient = load<w>(static_cast<const T*>(piece.gradient) + i, left);
      Pack<V, w> first{};
      Pack<V, w> second{};
      if (firsts != nullptr) first = load<w>(firsts + i, left);
      if (seconds != nullptr) second = load<w>(seconds + i, left);
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) {
        piece.rule.apply(weight.at[lane], gradient.at[lane] * V(piece.rule.scale), first.at[lane], second.at[lane]);
      }
      if (firsts != nullptr) store(firsts + i, left, first);
      if (seconds != nullptr) store(seconds + i, left, second);
      store(weights + i, left, weight);
    }
    if (masters != nullptr) store(masters + i, left, weight);
  }
}

}  // namespace gpu

template <>
struct OptimizerKernels<Cuda> {
  template <Floating T>
  static void add_squares(Queue& queue, std::span<const Elements> pieces, double* total) {
    gpu::for_each_batch(pieces, [&](const gpu::TensorBatch<Elements>& batch, unsigned blocks) {
      auto* sums = reinterpret_cast<double*>(gpu::device_of(queue).workspace());
      cudaStream_t stream = gpu::stream_of(queue);
      gpu::run_blocks(stream, gpu::squares_kernel<T>, blocks, gpu::block_threads, batch, sums);
      gpu::run_blocks(stream, gpu::add_sums_kernel<gpu::block_threads>, 1, gpu::block_threads, sums, Index{blocks},
                      total);
    });
  }

  template <Floating T, class Rule>
  static void update(Queue& queue, std::span<const Update<Rule>> pieces) {
    gpu::for_each_batch(pieces, [&](const gpu::TensorBatch<Update<Rule>>& batch, unsigned blocks) {
      gpu::run_blocks(gpu::stream_of(queue), gpu::update_kernel<T, Rule>, blocks, gpu::block_threads, batch);
    });
  }
};

}  // namespace typeshard::detail
