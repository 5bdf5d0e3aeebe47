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

// What the scores of one row need besides their products.
struct QueryRow {
  Index sequence, position;
  Interval seen;
  // In the bias, and among the heads that dropout numbers.
  Index bias_offset, head;
};

// A score, and its derivative by the product of its query and key.
template <Floating V>
struct Score {
  V value, slope;
};

// Dense scores [batch x heads, rows, keys] of some rows of queries and some keys. Keys past the last are padding. The
// kernels number the rows of all heads consecutively.
struct ScoreTile {
  AttentionSizes sizes;
  Index first_row, rows, first_key, keys;

  TYPESHARD_HOST_DEVICE Index all_rows() const { return sizes.batch * sizes.heads * rows; }
  __device__ Index row_index(Index row) const {
    return sizes.row_index(row / rows / sizes.heads, row / rows % sizes.heads, first_row + row % rows);
  }
  __device__ Index offset_in(const RowStrides& strides, Index row) const {
    return sizes.offset_in(strides, row / rows / sizes.heads, row / rows % sizes.heads, first_row + row % rows);
  }
  __device__ QueryRow query(Index row) const {
    const Index sequence = row / rows / sizes.heads, token = (first_row + row % rows) / sizes.group;
    return QueryRow{sequence, sizes.mask.query_position(sequence, token), sizes.mask.seen_by(sequence, token),
                    offset_in(sizes.mod.bias_strides, row),
                    sizes.mod.dropout.first_head + offset_in(sizes.mod.dropout.heads, row)};
  }
  __device__ bool is_visible(const QueryRow& row, Index key) const {
    return first_key + key < sizes.keys && row.seen.contains(sizes.mask.key_position(row.sequence, first_key + key));
  }

  template <Floating V>
  __device__ Score<V> score(const QueryRow& row, Index key, V product) const {
    const auto scale = static_cast<V>(sizes.scale), cap = static_cast<V>(sizes.mod.softcap);
    if (!is_visible(row, key)) return Score<V>{lowest<V>, 0};
    Score<V> result{product * scale, scale};
    if (cap != 0) {
      const V bent = std::tanh(result.value / cap);
      result = Score<V>{bent * cap, (1 - bent * bent) * scale};
    }
    const V* bias = static_cast<const V*>(sizes.mod.bias);
    if (bias != nullptr) result.value += bias[row.bias_offset + first_key + key];
    return result;
  }

  // The factor by which dropout multiplies a probability.
  template <Floating V>
  __device__ V kept(const QueryRow& row, Index key) const {
    const AttentionDropout& dropout = sizes.mod.dropout;
    if (dropout.threshold == 0 || !is_visible(row, key)) return 1;
    const Index position = sizes.mask.key_position(row.sequence, first_key + key);
    return static_cast<V>(dropout.factor(dropout.words(row.head, row.position, position >> 2), position));
  }
};

// A warp turns a row of scores into exp(score - max). It reads `wide` and writes `narrow`, which may be the same
// memory.
template <Floating T>
__global__ void softmax_kernel(ScoreTile tile, Exponentials<Wide<T>>* stats, TileBuffer<T> scores) {
  using V = Wide<T>;
  constexpr int w = lanes_for<T>;
  constexpr Index step = Index{warp_threads} * w;
  for (Index row = blockIdx.x; row < tile.all_rows(); row += gridDim.x) {
    const QueryRow query = tile.query(row);
    V row_max = lowest<V>;
    for (Index key = Index{threadIdx.x} * w; key < tile.keys; key += step) {
      const auto pack = load<w>(scores.wide + row * tile.keys + key, w);
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane)
        row_max = Higher{}(row_max, tile.score(query, key + lane, pack.at[lane]).value);
    }
    row_max = across_block<warp_threads>(row_max, Higher{});
    V sum = 0;
    for (Index key = Index{threadIdx.x} * w; key < tile.keys; key += step) {
      auto pack = load<w>(scores.wide + row * tile.keys + key, w);
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) {
        const V weight = math::exp_for<T>(tile.score(query, key + lane, pack.at[lane]).value - shift_for(row_max));
        sum += weight;
        pack.at[lane] = weight * tile.kept<V>(query, key + lane);
      }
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
    const QueryRow own = tile.query(row);
    const bool is_seen = tile.is_visible(own, first + threadIdx.x);
    if (is_seen) {
      const T* query = q + tile.row_index(row) * n.head_dim;
      const K* key = k.at(sequence, first + threadIdx.x, head);
      score = 0;
      for (Index d = 0; d < n.head_dim; d += w) {
        const auto a = load<w>(query + d, n.head_dim - d);
        const auto b = load<w>(key + d, n.head_dim - d);
        TYPESHARD_EACH_LANE
        for (int lane = 0; lane < w; ++lane) score += a.at[lane] * b.at[lane];
      }
      score = tile.score(own, first + threadIdx.x, score).value;
    }
    const V row_max = across_block<split_keys>(score, Higher{});
    const V weight = math::exp_for<T>(score - shift_for(row_max));
    weights[threadIdx.x] = is_seen ? weight * tile.kept<V>(own, first + threadIdx.x) : 0;
    // Its barriers also publish the weights.
    const V total = across_block<split_keys>(weight, Add{});
    if (threadIdx.x == 0) splits.stats[item] = Exponentials<V>{row_max, total};
    const int count = static_cast<int>(min(split_keys, n.keys - first));
    for (Index d = threadIdx.x; d < n.value_dim; d += split_keys) {
      V sum = 0;
      // A hidden key may have no page.
      for (int j = 0; j < count; ++j)
        sum += weights[j] != 0 ? weights[j] * widen(v.at(sequence, first + j, head)[d]) : 0;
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

// A thread adds up one key's gradients over the rows of one head, since those may share an element of the bias.
template <Floating T>
__global__ void bias_gradient_kernel(ScoreTile tile, const Wide<T>* scores, const Wide<T>* gradients,
                                     AttentionGradients<T> g) {
  using V = Wide<T>;
  for (Index item = first_item(); item < tile.sizes.batch * tile.sizes.heads * tile.keys; item += item_step()) {
    const Index key = item % tile.keys, first = item / tile.keys * tile.rows;
    for (Index row = first; row < first + tile.rows; ++row) {
      const QueryRow query = tile.query(row);
      if (!tile.is_visible(query, key)) continue;
      const Index at = row * tile.keys + key, index = tile.row_index(row);
      const V weight = math::exp_for<T>(tile.score(query, key, scores[at]).value - shift_for(g.lse[index]));
      g.d_bias[tile.offset_in(g.d_bias_strides, row) + tile.first_key + key] +=
          weight * (gradients[at] * tile.kept<V>(query, key) - g.delta[index]);
    }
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
    const QueryRow query = tile.query(row);
    const V shift = shift_for(lse[tile.row_index(row)]);
    const V row_delta = delta[tile.row_index(row)];
    const Index start = row * tile.keys;
    for (Index key = Index{threadIdx.x} * w; key < tile.keys; key += Index{blockDim.x} * w) {
      auto weights = load<w>(scores.wide + start + key, w);
      auto d_scores = load<w>(gradients.wide + start + key, w);
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) {
        const Score<V> score = tile.score(query, key + lane, weights.at[lane]);
        const V weight = math::exp_for<T>(score.value - shift), kept = tile.kept<V>(query, key + lane);
        weights.at[lane] = weight * kept;
        d_scores.at[lane] = weight * (d_scores.at[lane] * kept - row_delta) * score.slope;
      }
      store(scores.narrow + start + key, w, weights);
      store(gradients.narrow + start + key, w, d_scores);
    }
  }
}

}  // namespace typeshard::detail::gpu::attention
