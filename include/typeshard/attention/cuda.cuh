// Attention on the GPU, a tile of scores at a time. Each product is one batched GEMM over all heads.
#pragma once

#include <cstddef>

#include "typeshard/attention/cuda_tiles.cuh"
#include "typeshard/backend/cuda/blas.hpp"
#include "typeshard/backend/cuda/kernels.hpp"
#include "typeshard/runtime/rank.hpp"

namespace typeshard::detail {
namespace gpu::attention {

template <Floating To, Floating From>
void copy_matrices(Queue& queue, Index batch, Index heads, const HeadMatrices<To>& to,
                   const HeadMatrices<const From>& from, bool adds) {
  const Index items = batch * heads * to.rows * ceil_div(to.length, lanes_for<To, From>);
  run_items(stream_of(queue), copy_matrices_kernel<To, From>, items, batch * heads, heads, to, from, adds);
}

template <Floating T>
class BlockedAttention {
  using V = Wide<T>;

 public:
  BlockedAttention(Rank& rank, const AttentionSizes& n, AttentionPass pass, const CallSite& site)
      : queue_(rank.queue()),
        n_(n),
        workspace_(rank, Buffers<T>(n, pass).workspace.bytes(), site),
        buffers_(n, pass, workspace_.data()) {}

  template <Floating K>
  void decode(const Attention<T, K>& a, const AttentionOutput<T>& result) const {
    const ScoreTile tile{a, 0, a.rows(), 0, a.keys};
    run_blocks(stream_of(queue_), split_kv_kernel<T, K>, grid_of(buffers_.splits.count * tile.all_rows()), split_keys,
               tile, a.q, a.k, a.v, buffers_.splits);
    combine_splits(tile, buffers_.splits, result);
  }

  template <Floating K>
  void forward(const Attention<T, K>& a, const AttentionOutput<T>& result) const {
    pack_keys(a);
    for (Index row = 0; row < a.rows(); row += buffers_.tile_rows) {
      ScoreTile tile = tile_at(row);
      const Index end = skip_hidden_keys(tile);
      if (end > 0) pack_rows(tile, buffers_.q, a.q, a.head_dim);
      Splits<V> splits{0, buffers_.value_dim, buffers_.splits.stats, buffers_.splits.sums};
      for (; tile.first_key < end; tile.first_key += buffers_.tile_keys, ++splits.count) {
        tile.keys = min(buffers_.tile_keys, end - tile.first_key);
        const Index first = splits.count * tile.all_rows();
        dot_with_keys(tile, buffers_.q, buffers_.k, buffers_.head_dim, buffers_.scores.wide);
        run_blocks(stream_of(queue_), softmax_kernel<T>, grid_of(tile.all_rows()), warp_threads, tile,
                   buffers_.splits.stats + first, buffers_.scores);
        sum_over_keys(tile, buffers_.scores.narrow, buffers_.v, splits.length,
                      buffers_.splits.sums + first * splits.length);
      }
      combine_splits(tile, splits, result);
    }
  }

  // Recomputes the scores, and takes all three gradients from each tile.
  void backward(const Attention<T>& a, const AttentionGradients<T>& g) const {
    queue_.fill(reinterpret_cast<std::byte*>(g.dk), buffers_.matrices * a.keys * a.head_dim, sizeof(V), 0);
    queue_.fill(reinterpret_cast<std::byte*>(g.dv), buffers_.matrices * a.keys * a.value_dim, sizeof(V), 0);
    pack_keys(a);
    for (Index row = 0; row < a.rows(); row += buffers_.tile_rows) {
      ScoreTile tile = tile_at(row);
      const Index end = skip_hidden_keys(tile);
      if (end == 0) continue;
      pack_rows(tile, buffers_.q, a.q, a.head_dim);
      pack_rows(tile, buffers_.d_out, g.d_out, a.value_dim);
      for (; tile.first_key < end; tile.first_key += buffers_.tile_keys) {
        tile.keys = min(buffers_.tile_keys, end - tile.first_key);
        backward_tile(tile, g);
      }
    }
  }

 private:
  template <class X>
  HeadMatrices<X> packed(X* data, Index rows, Index length) const {
    return HeadMatrices<X>{Heads<X>{data, n_.heads * rows * length, length, rows * length}, 1, 0, rows, length};
  }

  // A tile's rows of a dense [batch, queries, heads, group, length].
  template <class X>
  HeadMatrices<X> rows_of_tile(X* data, const ScoreTile& tile, Index length) const {
    const Index head_stride = n_.group * length;
    const Heads<X> heads{data, n_.queries * n_.heads * head_stride, n_.heads * head_stride, head_stride};
    return HeadMatrices<X>{heads, n_.group, tile.first_row, tile.rows, length};
  }

  template <Floating K>
  void pack_keys(const Attention<T, K>& a) const {
    copy_matrices<T, K>(queue_, a.batch, a.heads, packed(buffers_.k, buffers_.keys, buffers_.head_dim),
                        {a.k, 1, 0, a.keys, a.head_dim}, false);
    copy_matrices<T, K>(queue_, a.batch, a.heads, packed(buffers_.v, buffers_.keys, buffers_.value_dim),
                        {a.v, 1, 0, a.keys, a.value_dim}, false);
  }

  void pack_rows(const ScoreTile& tile, T* to, const T* from, Index length) const {
    copy_matrices<T, T>(queue_, n_.batch, n_.heads, packed(to, tile.rows, Tiling::padded(length)),
                        rows_of_tile(from, tile, length), false);
  }

  ScoreTile tile_at(Index row) const { return ScoreTile{n_, row, min(buffers_.tile_rows, n_.rows() - row), 0, 0}; }

  // Moves the tile to the first key that its rows see, as far as the host knows, and returns the end of those keys, or
  // 0. Both are rounded, so that cuBLASLt's plans are reused.
  Index skip_hidden_keys(ScoreTile& tile) const {
    const Visibility& mask = n_.host_mask;
    Index first = n_.keys, end = 0;
    for (Index sequence = 0; sequence < (mask.differs_by_sequence() ? n_.batch : 1); ++sequence) {
      Interval seen = Interval::none();
      for (Index i = tile.first_row / n_.group; i * n_.group < tile.first_row + tile.rows; ++i) {
        seen = seen.hull(mask.seen_by(sequence, i));
      }
      const auto is_seen = [&](Index key) { return seen.contains(mask.key_position(sequence, key)); };
      for (Index key = 0; key < first; ++key) first = is_seen(key) ? key : first;
      for (Index key = n_.keys; key > end; --key) end = is_seen(key - 1) ? key : end;
    }
    tile.first_key = first / Tiling::unit * Tiling::unit;
    return end == 0 ? 0 : min(ceil_div(end, Tiling::unit) * Tiling::unit, buffers_.keys);
  }

  // One batched GEMM over all heads, with dense results in the accumulation type.
  void multiply(Transpose order, Index m, Index n, Index k, const T* a, const T* b, Index b_stride, V* c) const {
    const Batch batch{buffers_.matrices, m * k, b_stride};
    const Gemm gemm{m, n, k, order, dtype_of<T>, dtype_of<V>, a, b, nullptr, c, batch};
    Blas::of(device_of(queue_)).multiply_batch(gemm);
  }

  // out [rows, keys] = x [rows, length] times the transpose of the tile's part of all [keys, length]
  void dot_with_keys(const ScoreTile& tile, const T* x, const T* all, Index length, V* out) const {
    multiply(Transpose::nt, tile.rows, tile.keys, length, x, all + tile.first_key * length, buffers_.keys * length,
             out);
  }

  // out [rows, length] = weights [rows, keys] times the tile's part of all [keys, length]
  void sum_over_keys(const ScoreTile& tile, const T* weights, const T* all, Index length, V* out) const {
    multiply(Transpose::nn, tile.rows, length, tile.keys, weights, all + tile.first_key * length,
             buffers_.keys * length, out);
  }

  void combine_splits(const ScoreTile& tile, const Splits<V>& splits, const AttentionOutput<T>& result) const {
    run_blocks(stream_of(queue_), combine_splits_kernel<T>, grid_of(tile.all_rows()), warp_threads, tile, splits,
               result);
  }

  void backward_tile(const ScoreTile& tile, const AttentionGradients<T>& g) const {
    dot_with_keys(tile, buffers_.q, buffers_.k, buffers_.head_dim, buffers_.scores.wide);
    dot_with_keys(tile, buffers_.d_out, buffers_.v, buffers_.value_dim, buffers_.d_scores.wide);
    if (g.d_bias != nullptr) {
      run_items(stream_of(queue_), bias_gradient_kernel<T>, buffers_.matrices * tile.keys, tile, buffers_.scores.wide,
                buffers_.d_scores.wide, g);
    }
    run_blocks(stream_of(queue_), softmax_backward_kernel<T>, grid_of(tile.all_rows()),
               threads_for(tile.keys / lanes_for<T>), tile, buffers_.scores, buffers_.d_scores, g.lse, g.delta);
    sum_over_keys(tile, buffers_.d_scores.narrow, buffers_.k, buffers_.head_dim, buffers_.partial);
    accumulate(rows_of_tile(g.dq, tile, n_.head_dim), tile.rows);
    add_over_rows(tile, buffers_.d_scores.narrow, buffers_.q, n_.head_dim, g.dk);
    add_over_rows(tile, buffers_.scores.narrow, buffers_.d_out, n_.value_dim, g.dv);
  }

  // The tile's keys of out [batch, keys, heads, length] += weights [rows, keys] transposed, times x [rows, length]
  void add_over_rows(const ScoreTile& tile, const T* weights, const T* x, Index length, V* out) const {
    const Index width = Tiling::padded(length);
    multiply(Transpose::tn, tile.keys, width, tile.rows, weights, x, tile.rows * width, buffers_.partial);
    const Heads<V> heads{out, n_.keys * n_.heads * length, n_.heads * length, length};
    accumulate(HeadMatrices<V>{heads, 1, tile.first_key, min(tile.keys, n_.keys - tile.first_key), length}, tile.keys);
  }

  void accumulate(const HeadMatrices<V>& to, Index rows) const {
    copy_matrices<V, V>(queue_, n_.batch, n_.heads, to,
                        packed<const V>(buffers_.partial, rows, Tiling::padded(to.length)), true);
  }

  Queue& queue_;
  AttentionSizes n_;
  Workspace workspace_;
  Buffers<T> buffers_;
};

}  // namespace gpu::attention

template <Floating T, Floating K>
void attention_forward(Cuda /*device*/, Rank& rank, const Attention<T, K>& a, const AttentionOutput<T>& result,
                       const CallSite& site) {
  const AttentionPass pass = gpu::attention::forward_pass(a);
  const gpu::attention::BlockedAttention<T> kernels(rank, a, pass, site);
  if (pass == AttentionPass::decode) return kernels.decode(a, result);
  kernels.forward(a, result);
}

template <Floating T>
void attention_backward(Cuda /*device*/, Rank& rank, const Attention<T>& a, const AttentionGradients<T>& g,
                        const CallSite& site) {
  gpu::attention::BlockedAttention<T>(rank, a, AttentionPass::backward, site).backward(a, g);
}

template <Floating To, Floating From>
void copy_heads(Cuda /*device*/, Queue& queue, const HeadCounts& n, const Heads<To>& to,
                const Heads<const From>& from) {
  gpu::attention::copy_matrices<To, From>(queue, n.batch, n.heads, {to, 1, 0, n.tokens, n.length},
                                          {from, 1, 0, n.tokens, n.length}, false);
}

}  // namespace typeshard::detail
