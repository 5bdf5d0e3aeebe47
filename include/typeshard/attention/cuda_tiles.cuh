// The kernels that attention runs between its matrix products, and the one that takes their place in decoding.
#pragma once

#include <cmath>

#include "typeshard/attention/arguments.hpp"
#include "typeshard/attention/cuda_workspace.hpp"
#include "typeshard/backend/cuda/fold.hpp"
#include "typeshard/core/kernel.hpp"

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

// Dense scores [batch x heads, rows, keys] of some rows of queries and some keys. Keys past the last are padding.
struct ScoreTile {
  AttentionSizes sizes;
  Index first_row, rows, first_key, keys;

  TYPESHARD_HOST_DEVICE Index lines() const { return sizes.batch * sizes.heads * rows; }
  __device__ Index position_of(Index line) const { return sizes.query_at[(first_row + line % rows) / sizes.group]; }
  __device__ Index place_of(Index line) const {
    return sizes.place(line / rows / sizes.heads, line / rows % sizes.heads, first_row + line % rows);
  }
  __device__ bool shows(Index key, Index position) const {
    return first_key + key < sizes.keys && sizes.key_at[first_key + key] <= position;
  }
};

template <int W, Floating V>
__device__ __forceinline__ Pack<V, W> masked_scores(const ScoreTile& tile, const V* line, Index key, Index position) {
  Pack<V, W> scores = load<W>(line + key, W);
  TYPESHARD_EACH_LANE
  for (int lane = 0; lane < W; ++lane) {
    scores.at[lane] = tile.shows(key + lane, position) ? scores.at[lane] * static_cast<V>(tile.sizes.scale) : lowest<V>;
  }
  return scores;
}

// A warp turns a line of scores into weights against its own peak. `weights` may be `scores`, if they have one type.
template <Floating T>
__global__ void weigh_scores_kernel(ScoreTile tile, Exponentials<Wide<T>>* totals, T* weights, const Wide<T>* scores) {
  using V = Wide<T>;
  constexpr int w = lanes_for<T>;
  constexpr Index step = Index{warp_threads} * w;
  for (Index line = blockIdx.x; line < tile.lines(); line += gridDim.x) {
    const Index position = tile.position_of(line);
    V peak = lowest<V>;
    for (Index key = Index{threadIdx.x} * w; key < tile.keys; key += step) {
      const auto pack = masked_scores<w>(tile, scores + line * tile.keys, key, position);
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) peak = Higher{}(peak, pack.at[lane]);
    }
    peak = across_block<warp_threads>(peak, Higher{});
    V sum = 0;
    for (Index key = Index{threadIdx.x} * w; key < tile.keys; key += step) {
      auto pack = masked_scores<w>(tile, scores + line * tile.keys, key, position);
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) sum += pack.at[lane] = math::exp_for<T>(pack.at[lane] - shift_for(peak));
      store(weights + line * tile.keys + key, w, pack);
    }
    sum = across_block<warp_threads>(sum, Add{});
    if (threadIdx.x == 0) totals[line] = Exponentials<V>{peak, sum};
  }
}

// For a few queries: a block takes one line over one span of keys, which it reads where they lie and in their own type.
// Neighbouring blocks have the same keys, so those come from memory once.
template <Floating T, Floating K>
__global__ void attend_span_kernel(ScoreTile tile, const T* q, Heads<const K> k, Heads<const K> v,
                                   Spans<Wide<T>> spans) {
  using V = Wide<T>;
  constexpr int w = lanes_for<T, K>;
  __shared__ V weights[span_keys];
  const AttentionSizes& n = tile.sizes;
  for (Index item = blockIdx.x; item < spans.count * tile.lines(); item += gridDim.x) {
    const Index line = item % tile.lines();
    const Index first = item / tile.lines() * span_keys;
    const Index sequence = line / tile.rows / n.heads;
    const Index head = line / tile.rows % n.heads;
    V score = lowest<V>;
    if (tile.shows(first + threadIdx.x, tile.position_of(line))) {
      const T* query = q + tile.place_of(line) * n.head_dim;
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
    const V peak = across_block<span_keys>(score, Higher{});
    const V weight = math::exp_for<T>(score - shift_for(peak));
    weights[threadIdx.x] = weight;
    // Its barriers also publish the weights.
    const V total = across_block<span_keys>(weight, Add{});
    if (threadIdx.x == 0) spans.totals[item] = Exponentials<V>{peak, total};
    const int count = static_cast<int>(min(span_keys, n.keys - first));
    for (Index d = threadIdx.x; d < n.value_dim; d += span_keys) {
      const K* values = v.at(sequence, first, head) + d;
      V sum = 0;
      for (int j = 0; j < count; ++j) sum += weights[j] * widen(values[j * v.token_step]);
      spans.sums[item * spans.length + d] = sum;
    }
    __syncthreads();
  }
}

// A warp joins a line's spans, and the result for earlier keys, which is one more whose peak is its log sum.
template <Floating T>
__global__ void join_spans_kernel(ScoreTile tile, Spans<Wide<T>> spans, Attended<T> result) {
  using V = Wide<T>;
  const Index lines = tile.lines();
  const Index length = tile.sizes.value_dim;
  for (Index line = blockIdx.x; line < lines; line += gridDim.x) {
    const Index place = tile.place_of(line);
    const V earlier = result.resumes ? result.lse[place] : lowest<V>;
    V peak = earlier;
    for (Index s = 0; s < spans.count; ++s) peak = Higher{}(peak, spans.totals[s * lines + line].peak);
    const V shift = shift_for(peak);
    const V kept = std::exp(earlier - shift);
    V total = kept;
    for (Index s = 0; s < spans.count; ++s) {
      total += spans.totals[s * lines + line].sum * std::exp(spans.totals[s * lines + line].peak - shift);
    }
    for (Index d = threadIdx.x; d < length; d += warp_threads) {
      V sum = result.resumes ? result.running[place * length + d] * kept : 0;
      for (Index s = 0; s < spans.count; ++s) {
        sum +=
            spans.sums[(s * lines + line) * spans.length + d] * std::exp(spans.totals[s * lines + line].peak - shift);
      }
      const V mean = total == 0 ? 0 : sum / total;
      if (result.out != nullptr) {
        result.out[place * length + d] = narrow<T>(mean);
      } else {
        result.running[place * length + d] = mean;
      }
    }
    // Every thread has read the old log sum.
    __syncthreads();
    if (threadIdx.x == 0 && result.lse != nullptr) result.lse[place] = peak + std::log(total);
  }
}

// From scores and the gradients of their probabilities, to the probabilities and the gradients of the unscaled scores.
// Each output may be its input, if they have one type.
template <Floating T>
struct TileGradients {
  T *probabilities, *d_scores;
  const Wide<T>*scores, *d_probabilities;
};

template <Floating T>
__global__ void differentiate_scores_kernel(ScoreTile tile, TileGradients<T> g, const Wide<T>* lse,
                                            const Wide<T>* delta) {
  using V = Wide<T>;
  constexpr int w = lanes_for<T>;
  for (Index line = blockIdx.x; line < tile.lines(); line += gridDim.x) {
    const Index position = tile.position_of(line);
    const V shift = shift_for(lse[tile.place_of(line)]);
    const V overlap = delta[tile.place_of(line)];
    const Index start = line * tile.keys;
    for (Index key = Index{threadIdx.x} * w; key < tile.keys; key += Index{blockDim.x} * w) {
      auto weights = masked_scores<w>(tile, g.scores + start, key, position);
      auto slopes = load<w>(g.d_probabilities + start + key, w);
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) {
        weights.at[lane] = math::exp_for<T>(weights.at[lane] - shift);
        slopes.at[lane] = weights.at[lane] * (slopes.at[lane] - overlap) * static_cast<V>(tile.sizes.scale);
      }
      store(g.probabilities + start + key, w, weights);
      store(g.d_scores + start + key, w, slopes);
    }
  }
}

}  // namespace typeshard::detail::gpu::attention
