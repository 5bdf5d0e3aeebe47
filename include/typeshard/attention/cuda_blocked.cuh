// Attention of many queries and its gradient, a tile of scores at a time. Each product is one batch over all heads.
#pragma once

#include <cstddef>

#include "typeshard/attention/cuda_tiles.cuh"
#include "typeshard/backend/cuda/blas.hpp"

namespace typeshard::detail::gpu::attention {

template <Floating To, Floating From>
void copy_matrices(Queue& queue, Index batch, Index heads, const HeadMatrices<To>& to,
                   const HeadMatrices<const From>& from, bool adds) {
  const Index items = batch * heads * to.rows * ceil_div(to.length, lanes_for<To, From>);
  run_items(stream_of(queue), copy_matrices_kernel<To, From>, items, batch * heads, heads, to, from, adds);
}

template <Floating T>
void join_spans(Queue& queue, const ScoreTile& tile, const Spans<Wide<T>>& spans, const Attended<T>& result) {
  run_blocks(stream_of(queue), join_spans_kernel<T>, grid_of(tile.lines()), warp_threads, tile, spans, result);
}

// What the two directions share.
template <Floating T, class Buffers>
class AttentionBlocks {
 public:
  AttentionBlocks(BumpAllocator& workspace, const AttentionSizes& n) : n_(n), buffers_(workspace, n) {}

 protected:
  using V = Wide<T>;

  template <class X>
  HeadMatrices<X> packed(X* data, Index rows, Index length) const {
    return HeadMatrices<X>{Heads<X>{data, n_.heads * rows * length, length, rows * length}, 1, 0, rows, length};
  }

  // A tile's rows of a dense [batch, queries, heads, group, length].
  template <class X>
  HeadMatrices<X> rows_of_tile(X* data, const ScoreTile& tile, Index length) const {
    const Index head_step = n_.group * length;
    const Heads<X> heads{data, n_.queries * n_.heads * head_step, n_.heads * head_step, head_step};
    return HeadMatrices<X>{heads, n_.group, tile.first_row, tile.rows, length};
  }

  template <Floating K>
  void pack_keys(Queue& queue, const Attention<T, K>& a) const {
    copy_matrices<T, K>(queue, a.batch, a.heads, packed(buffers_.k, buffers_.keys, buffers_.head_dim),
                        {a.k, 1, 0, a.keys, a.head_dim}, false);
    copy_matrices<T, K>(queue, a.batch, a.heads, packed(buffers_.v, buffers_.keys, buffers_.value_dim),
                        {a.v, 1, 0, a.keys, a.value_dim}, false);
  }

  void pack_rows(Queue& queue, const ScoreTile& tile, T* to, const T* from, Index length) const {
    copy_matrices<T, T>(queue, n_.batch, n_.heads, packed(to, tile.rows, Tiling::padded(length)),
                        rows_of_tile(from, tile, length), false);
  }

  ScoreTile tile_at(Index row) const { return ScoreTile{n_, row, min(buffers_.tile_rows, n_.rows() - row), 0, 0}; }

  // The tile's rows see no key from here on, as far as the host knows. Few values, so that cuBLASLt's plans are reused.
  Index end_of_keys(const ScoreTile& tile) const {
    const Index last = (tile.first_row + tile.rows - 1) / n_.group;
    Index end = n_.keys;
    if (n_.key_at.listed == nullptr) {
      end = max(min(n_.query_at.first + last - n_.key_at.first + 1, end), 0);
    } else if (n_.key_at.on_host != nullptr) {
      Index latest = n_.query_at.on_host[last];
      for (Index i = tile.first_row / n_.group; i < last; ++i) latest = max(latest, n_.query_at.on_host[i]);
      while (end > 0 && n_.key_at.on_host[end - 1] > latest) --end;
    }
    return end == 0 ? 0 : min(ceil_div(end, Tiling::unit) * Tiling::unit, buffers_.keys);
  }

  // Results follow each other, in the wide type.
  void multiply(Queue& queue, Transpose order, Index m, Index n, Index k, const T* a, const T* b, Index b_step,
                V* c) const {
    const Batch batch{buffers_.matrices, m * k, b_step};
    const Gemm gemm{m, n, k, order, dtype_of<T>, dtype_of<V>, a, b, nullptr, c, batch};
    Blas::of(device_of(queue)).multiply_batch(gemm);
  }

  // out [rows, keys] = x [rows, length] times the transpose of the tile's part of all [keys, length]
  void dot_with_keys(Queue& queue, const ScoreTile& tile, const T* x, const T* all, Index length, V* out) const {
    multiply(queue, Transpose::nt, tile.rows, tile.keys, length, x, all + tile.first_key * length,
             buffers_.keys * length, out);
  }

  // out [rows, length] = weights [rows, keys] times the tile's part of all [keys, length]
  void sum_over_keys(Queue& queue, const ScoreTile& tile, const T* weights, const T* all, Index length, V* out) const {
    multiply(queue, Transpose::nn, tile.rows, length, tile.keys, weights, all + tile.first_key * length,
             buffers_.keys * length, out);
  }

  AttentionSizes n_;
  Buffers buffers_;
};

template <Floating T>
class BlockedAttention : AttentionBlocks<T, ForwardBuffers<T>> {
  using Base = AttentionBlocks<T, ForwardBuffers<T>>;
  using Base::buffers_;
  using V = Wide<T>;

 public:
  using Base::Base;

  template <Floating K>
  void run(Queue& queue, const Attention<T, K>& a, const Attended<T>& result) const {
    this->pack_keys(queue, a);
    for (Index row = 0; row < a.rows(); row += buffers_.tile_rows) {
      ScoreTile tile = this->tile_at(row);
      const Index end = this->end_of_keys(tile);
      if (end > 0) this->pack_rows(queue, tile, buffers_.q, a.q, a.head_dim);
      Spans<V> spans{0, buffers_.value_dim, buffers_.spans.totals, buffers_.spans.sums};
      for (; tile.first_key < end; tile.first_key += buffers_.tile_keys, ++spans.count) {
        tile.keys = min(buffers_.tile_keys, end - tile.first_key);
        const Index line = spans.count * tile.lines();
        this->dot_with_keys(queue, tile, buffers_.q, buffers_.k, buffers_.head_dim, buffers_.scores.wide);
        run_blocks(stream_of(queue), weigh_scores_kernel<T>, grid_of(tile.lines()), warp_threads, tile,
                   buffers_.spans.totals + line, buffers_.scores.narrow, buffers_.scores.wide);
        this->sum_over_keys(queue, tile, buffers_.scores.narrow, buffers_.v, spans.length,
                            buffers_.spans.sums + line * spans.length);
      }
      join_spans(queue, tile, spans, result);
    }
  }
};

// Works the scores out again, and takes all three gradients from each tile.
template <Floating T>
class BlockedAttentionGradient : AttentionBlocks<T, BackwardBuffers<T>> {
  using Base = AttentionBlocks<T, BackwardBuffers<T>>;
  using Base::buffers_;
  using V = Wide<T>;

 public:
  using Base::Base;

  void run(Queue& queue, const Attention<T>& a, const AttentionGradients<T>& g) const {
    queue.fill(reinterpret_cast<std::byte*>(g.dk), buffers_.matrices * a.keys * a.head_dim, sizeof(V), 0);
    queue.fill(reinterpret_cast<std::byte*>(g.dv), buffers_.matrices * a.keys * a.value_dim, sizeof(V), 0);
    this->pack_keys(queue, a);
    for (Index row = 0; row < a.rows(); row += buffers_.tile_rows) {
      ScoreTile tile = this->tile_at(row);
      const Index end = this->end_of_keys(tile);
      if (end == 0) continue;
      this->pack_rows(queue, tile, buffers_.q, a.q, a.head_dim);
      this->pack_rows(queue, tile, buffers_.d_out, g.d_out, a.value_dim);
      for (; tile.first_key < end; tile.first_key += buffers_.tile_keys) {
        tile.keys = min(buffers_.tile_keys, end - tile.first_key);
        differentiate_tile(queue, tile, g);
      }
    }
  }

 private:
  void differentiate_tile(Queue& queue, const ScoreTile& tile, const AttentionGradients<T>& g) const {
    const AttentionSizes& n = tile.sizes;
    this->dot_with_keys(queue, tile, buffers_.q, buffers_.k, buffers_.head_dim, buffers_.scores.wide);
    this->dot_with_keys(queue, tile, buffers_.d_out, buffers_.v, buffers_.value_dim, buffers_.d_scores.wide);
    run_blocks(stream_of(queue), differentiate_scores_kernel<T>, grid_of(tile.lines()),
               threads_for(tile.keys / lanes_for<T>), tile,
               TileGradients<T>{buffers_.scores.narrow, buffers_.d_scores.narrow, buffers_.scores.wide,
                                buffers_.d_scores.wide},
               g.lse, g.delta);
    this->sum_over_keys(queue, tile, buffers_.d_scores.narrow, buffers_.k, buffers_.head_dim, buffers_.term);
    add_term(queue, this->rows_of_tile(g.dq, tile, n.head_dim), tile.rows);
    add_over_rows(queue, tile, buffers_.d_scores.narrow, buffers_.q, n.head_dim, g.dk);
    add_over_rows(queue, tile, buffers_.scores.narrow, buffers_.d_out, n.value_dim, g.dv);
  }

  // The tile's keys of out [batch, keys, heads, length] += the transpose of weights [rows, keys], times x [rows,
  // length]
  void add_over_rows(Queue& queue, const ScoreTile& tile, const T* weights, const T* x, Index length, V* out) const {
    const AttentionSizes& n = tile.sizes;
    const Index width = Tiling::padded(length);
    this->multiply(queue, Transpose::tn, tile.keys, width, tile.rows, weights, x, tile.rows * width, buffers_.term);
    const Heads<V> heads{out, n.keys * n.heads * length, n.heads * length, length};
    add_term(queue, HeadMatrices<V>{heads, 1, tile.first_key, min(tile.keys, n.keys - tile.first_key), length},
             tile.keys);
  }

  void add_term(Queue& queue, const HeadMatrices<V>& to, Index rows) const {
    const V* term = buffers_.term;
    copy_matrices<V, V>(queue, this->n_.batch, this->n_.heads, to, this->packed(term, rows, Tiling::padded(to.length)),
                        true);
  }
};

}  // namespace typeshard::detail::gpu::attention
