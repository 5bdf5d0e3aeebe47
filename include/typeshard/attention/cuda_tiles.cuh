// The kernels that attention runs between its matrix products, and the one that takes their place in decoding.
#pragma once

#include <cmath>

#include "typeshard/attention/cuda_workspace.hpp"
#include "typeshard/backend/cuda/fold.hpp"

namespace typeshard::detail::gpu::attention {

// A matrix for each sequence and KV head: `rows` vectors from row `first` on, of which each token has `group`.
template <class T>
struct HeadMatrices {
  Heads<T> heads;
  Index group, first, rows, length;

  __device__ T* row(Index sequence, Index head, Index r) const {
    return heads.at(sequence, (first + r) / group, head) + (first + r) % group * length;
  }
};

// Writes or adds to all of `to`. What `from` lacks of it counts as zeros.
template <Floating To, Floating From>
__global__ void copy_matrices_kernel(Index matrices, Index heads, HeadMatrices<To> to, HeadMatrices<const From> from,
                                     bool adds) {
  constexpr int w = lanes_for<To, From>;
  const Index packs = ceil_div(to.length, w);
  for (Index item = first_item(); item < matrices * to.rows * packs; item += item_step()) {
    const Index at = item % packs * w;
    const Index r = item / packs % to.rows;
    const Index matrix = item / packs / to.rows;
    Pack<Wide<From>, w> pack{};
    if (r < from.rows && at < from.length)
      pack = load<w>(from.row(matrix / heads, matrix % heads, r) + at, from.length - at);
    To* target = to.row(matrix / heads, matrix % heads, r) + at;
    if (adds) {
      const auto earlier = load<w>(target, to.length - at);
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) pack.at[lane] += earlier.at[lane];
    }
    store(target, to.length - at, pack);
  }
}

// Dense scores [batch x heads, rows, keys] of some rows of queries and some keys. Keys past the last are padding. The
// kernels number the rows of all heads consecutively.
struct ScoreTile {
  AttentionSizes sizes;
  Index first_row, rows, first_key, keys;

  TYPESHARD_HOST_DEVICE Index all_rows() const { return sizes.batch * sizes.heads * rows; }
  __device__ Index position_of(Index row) const { return sizes.query_at[(first_row + row % rows) / sizes.group]; }
  __device__ Index row_index(Index row) const {
    return sizes.row_index(row / rows / sizes.heads, row / rows % sizes.heads, first_row + row % rows);
  }
  __device__ bool is_visible(Index key, Index position) const {
    return first_key + key < sizes.keys && sizes.key_at[first_key + key] <= position;
  }
};

template <int W, Floating V>
__device__ __forceinline__ Pack<V, W> masked_scores(const ScoreTile& tile, const V* row, Index key, Index position) {
  Pack<V, W> scores = load<W>(row + key, W);
  TYPESHARD_EACH_LANE
  for (int lane = 0; lane < W; ++lane) {
    scores.at[lane] =
        tile.is_visible(key + lane, position) ? scores.at[lane] * static_cast<V>(tile.sizes.scale) : lowest<V>;
  }
  return scores;
}

// A warp turns a row of scores into exp(score - max). It reads `wide` and writes `narrow`, which may be the same
// memory.
template <Floating T>
__global__ void softmax_kernel(ScoreTile tile, Exponentials<Wide<T>>* stats, TileBuffer<T> scores) {
  using V = Wide<T>;
  constexpr int w = lanes_for<T>;
  constexpr Index step = Index{warp_threads} * w;
  for (Index row = blockIdx.x; row < tile.all_rows(); row += gridDim.x) {
    const Index position = tile.position_of(row);
    V row_max = lowest<V>;
    for (Index key = Index{threadIdx.x} * w; key < tile.keys; key += step) {
      const auto pack = masked_scores<w>(tile, scores.wide + row * tile.keys, key, position);
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) row_max = Higher{}(row_max, pack.at[lane]);
    }
    row_max = across_block<warp_threads>(row_max, Higher{});
    V sum = 0;
    for (Index key = Index{threadIdx.x} * w; key < tile.keys; key += step) {
      auto pack = masked_scores<w>(tile, scores.wide + row * tile.keys, key, position);
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) sum += pack.at[lane] = math::exp_for<T>(pack.at[lane] - shift_for(row_max));
      store(scores.narrow + row * tile.keys + key, w, pack);
    }
    sum = across_block<warp_threads>(sum, Add{});
    if (threadIdx.x == 0) stats[row] = Exponentials<V>{row_max, sum};
  }
}

// Split-KV decoding: a block takes one row over one split of the keys, which it reads in place and in their own type.
// Neighbouring blocks have the same keys, so those come from memory once.
template <Floating T, Floating K>
__global__ void split_kv_kernel(ScoreTile tile, const T* q, Heads<const K> k, Heads<const K> v,
                                Splits<Wide<T>> splits) {
  using V = Wide<T>;
  constexpr int w = lanes_for<T, K>;
  __shared__ V weights[split_keys];
  const AttentionSizes& n = tile.sizes;
  for (Index item = blockIdx.x; item < splits.count * tile.all_rows(); item += gridDim.x) {
    const Index row = item % tile.all_rows();
    const Index first = item / tile.all_rows() * split_keys;
    const Index sequence = row / tile.rows / n.heads;
    const Index head = row / tile.rows % n.heads;
    V score = lowest<V>;
    if (tile.is_visible(first + threadIdx.x, tile.position_of(row))) {
      const T* query = q + tile.row_index(row) * n.head_dim;
      const K* key = k.at(sequence, first + threadIdx.x, head);
      score = 0;
      for (Index d = 0; d < n.head_dim; d += w) {
        const auto a = load<w>(query + d, n.head_dim - d);
        const auto b = load<w>(key + d, n.head_dim - d);
        TYPESHARD_EACH_LANE
        for (int lane = 0; lane < w; ++lane) score += a.at[lane] * b.at[lane];
      }
      score *= static_cast<V>(n.scale);
    }
    const V row_max = across_block<split_keys>(score, Higher{});
    const V weight = math::exp_for<T>(score - shift_for(row_max));
    weights[threadIdx.x] = weight;
    // Its barriers also publish the weights.
    const V total = across_block<split_keys>(weight, Add{});
    if (threadIdx.x == 0) splits.stats[item] = Exponentials<V>{row_max, total};
    const int count = static_cast<int>(min(split_keys, n.keys - first));
    for (Index d = threadIdx.x; d < n.value_dim; d += split_keys) {
      const K* values = v.at(sequence, first, head) + d;
      V sum = 0;
      for (int j = 0; j < count; ++j) sum += weights[j] * widen(values[j * v.token_stride]);
      splits.sums[item * splits.length + d] = sum;
    }
    __syncthreads();
  }
}

// A warp combines a row's splits. The output for earlier keys counts as one more, whose max is its log-sum-exp.
template <Floating T>
__global__ void combine_splits_kernel(ScoreTile tile, Splits<Wide<T>> splits, AttentionOutput<T> result) {
  using V = Wide<T>;
  const Index rows = tile.all_rows();
  const Index length = tile.sizes.value_dim;
  for (Index row = blockIdx.x; row < rows; row += gridDim.x) {
    const Index index = tile.row_index(row);
    const V earlier = result.accumulates ? result.lse[index] : lowest<V>;
    V row_max = earlier;
    const Exponentials<V>* stats = splits.stats + row;
    for (Index s = 0; s < splits.count; ++s) row_max = Higher{}(row_max, stats[s * rows].peak);
    const V shift = shift_for(row_max);
    const V rescale = std::exp(earlier - shift);
    V total = rescale;
    for (Index s = 0; s < splits.count; ++s) total += stats[s * rows].sum * std::exp(stats[s * rows].peak - shift);
    for (Index d = threadIdx.x; d < length; d += warp_threads) {
      V sum = result.accumulates ? result.out_accum[index * length + d] * rescale : 0;
      for (Index s = 0; s < splits.count; ++s) {
        sum += splits.sums[(s * rows + row) * splits.length + d] * std::exp(stats[s * rows].peak - shift);
      }
      const V mean = total == 0 ? 0 : sum / total;
      if (result.out != nullptr) {
        result.out[index * length + d] = narrow<T>(mean);
      } else {
        result.out_accum[index * length + d] = mean;
      }
    }
    // Every thread has read the old log-sum-exp.
    __syncthreads();
    if (threadIdx.x == 0 && result.lse != nullptr) result.lse[index] = row_max + std::log(total);
  }
}

// From scores and the gradients of their probabilities, to the probabilities and the gradients of the unscaled scores.
// Each reads `wide` and writes `narrow`, which may be the same memory.
template <Floating T>
__global__ void softmax_backward_kernel(ScoreTile tile, TileBuffer<T> scores, TileBuffer<T> gradients,
                                        const Wide<T>* lse, const Wide<T>* delta) {
  using V = Wide<T>;
  constexpr int w = lanes_for<T>;
  for (Index row = blockIdx.x; row < tile.all_rows(); row += gridDim.x) {
    const Index position = tile.position_of(row);
    const V shift = shift_for(lse[tile.row_index(row)]);
    const V row_delta = delta[tile.row_index(row)];
    const Index start = row * tile.keys;
    for (Index key = Index{threadIdx.x} * w; key < tile.keys; key += Index{blockDim.x} * w) {
      auto weights = masked_scores<w>(tile, scores.wide + start, key, position);
      auto d_scores = load<w>(gradients.wide + start + key, w);
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) {
        weights.at[lane] = math::exp_for<T>(weights.at[lane] - shift);
        d_scores.at[lane] = weights.at[lane] * (d_scores.at[lane] - row_delta) * static_cast<V>(tile.sizes.scale);
      }
      store(scores.narrow + start + key, w, weights);
      store(gradients.narrow + start + key, w, d_scores);
    }
  }
}

}  // namespace typeshard::detail::gpu::attention
