// Attention of many queries and its gradient, a tile of scores at a time. Each product is one batch over all heads.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/cuda/attention_tiles.hpp"
#include "typeshard/cuda/blas.hpp"

namespace typeshard::detail::gpu::attention {

// Hands out aligned parts of scratch memory; of none, it only counts.
class Carver {
 public:
  explicit Carver(std::byte* scratch) : scratch_(scratch) {}

  template <class T>
  T* take(Index count) {
    const Index first = std::exchange(used_, used_ + ceil_div(count * Index{sizeof(T)}, 256) * 256);
    return scratch_ != nullptr ? reinterpret_cast<T*>(scratch_ + first) : nullptr;
  }
  Index bytes() const { return used_; }

 private:
  std::byte* scratch_;
  Index used_ = 0;
};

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

// What the two directions share. Operands are packed head by head.
template <Floating T>
class AttentionBlocks : protected Tiling {
 protected:
  using V = Wide<T>;

  AttentionBlocks(const AttentionSizes& n, Carver& scratch) : Tiling(n), n_(n) {
    q_ = scratch.take<T>(matrices_ * tile_rows_ * head_dim_);
    k_ = scratch.take<T>(matrices_ * keys_ * head_dim_);
    v_ = scratch.take<T>(matrices_ * keys_ * value_dim_);
    scores_ = scratch.take<V>(tile_scores());
    weights_ = narrowed_place(scores_, scratch);
  }

  // Where a tile goes as a product's operand.
  T* narrowed_place([[maybe_unused]] V* tile, [[maybe_unused]] Carver& scratch) const {
    if constexpr (Half<T>) {
      return scratch.take<T>(tile_scores());
    } else {
      return tile;
    }
  }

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
    copy_matrices<T, K>(queue, a.batch, a.heads, packed(k_, keys_, head_dim_), {a.k, 1, 0, a.keys, a.head_dim}, false);
    copy_matrices<T, K>(queue, a.batch, a.heads, packed(v_, keys_, value_dim_), {a.v, 1, 0, a.keys, a.value_dim},
                        false);
  }

  void pack_rows(Queue& queue, const ScoreTile& tile, T* to, const T* from, Index length) const {
    copy_matrices<T, T>(queue, n_.batch, n_.heads, packed(to, tile.rows, padded(length)),
                        rows_of_tile(from, tile, length), false);
  }

  ScoreTile tile_at(Index row) const { return ScoreTile{n_, row, lesser(tile_rows_, n_.rows() - row), 0, 0}; }

  // The tile's rows see no key from here on, as far as the host knows. Few values, so that cuBLASLt's plans are reused.
  Index end_of_keys(const ScoreTile& tile) const {
    const Index last = (tile.first_row + tile.rows - 1) / n_.group;
    Index end = n_.keys;
    if (n_.key_at.listed == nullptr) {
      end = greater(lesser(n_.query_at.first + last - n_.key_at.first + 1, end), 0);
    } else if (n_.key_at.on_host != nullptr) {
      Index latest = n_.query_at.on_host[last];
      for (Index i = tile.first_row / n_.group; i < last; ++i) latest = greater(latest, n_.query_at.on_host[i]);
      while (end > 0 && n_.key_at.on_host[end - 1] > latest) --end;
    }
    return end == 0 ? 0 : lesser(ceil_div(end, tile_unit) * tile_unit, keys_);
  }

  // Results follow each other, in the wide type.
  void multiply(Queue& queue, RightOperand order, Index m, Index n, Index k, const T* a, const T* b, Index b_step,
                V* c) const {
    // A grid's last dimension, which some of cuBLASLt's kernels give to the batch.
    constexpr Index most = 65535;
    for (Index i = 0; i < matrices_; i += most) {
      Gemm gemm{m, n, k, order, dtype_of<T>, dtype_of<V>, a + i * m * k, b + i * b_step, nullptr, c + i * m * n};
      gemm.batch = Batch{lesser(most, matrices_ - i), m * k, b_step};
      Blas::of(device_of(queue)).multiply(gemm);
    }
  }

  // out [rows, keys] = x [rows, length] times the transpose of the tile's part of all [keys, length]
  void dot_with_keys(Queue& queue, const ScoreTile& tile, const T* x, const T* all, Index length, V* out) const {
    multiply(queue, RightOperand::weight, tile.rows, tile.keys, length, x, all + tile.first_key * length,
             keys_ * length, out);
  }

  // out [rows, length] = weights [rows, keys] times the tile's part of all [keys, length]
  void sum_over_keys(Queue& queue, const ScoreTile& tile, const T* weights, const T* all, Index length, V* out) const {
    multiply(queue, RightOperand::matrix, tile.rows, length, tile.keys, weights, all + tile.first_key * length,
             keys_ * length, out);
  }

  AttentionSizes n_;
  T *q_ = nullptr, *k_ = nullptr, *v_ = nullptr;
  V* scores_ = nullptr;
  T* weights_ = nullptr;
};

template <Floating T>
class BlockedAttention : AttentionBlocks<T> {
  using V = Wide<T>;

 public:
  BlockedAttention(const AttentionSizes& n, Carver& scratch) : AttentionBlocks<T>(n, scratch) {
    const Index lines = ceil_div(this->keys_, this->tile_keys_) * this->matrices_ * this->tile_rows_;
    totals_ = scratch.take<Exponentials<V>>(lines);
    sums_ = scratch.take<V>(lines * this->value_dim_);
  }

  template <Floating K>
  void run(Queue& queue, const Attention<T, K>& a, const Attended<T>& result) const {
    this->pack_keys(queue, a);
    for (Index row = 0; row < a.rows(); row += this->tile_rows_) {
      ScoreTile tile = this->tile_at(row);
      const Index end = this->end_of_keys(tile);
      if (end > 0) this->pack_rows(queue, tile, this->q_, a.q, a.head_dim);
      Spans<V> spans{0, this->value_dim_, totals_, sums_};
      for (; tile.first_key < end; tile.first_key += this->tile_keys_, ++spans.count) {
        tile.keys = lesser(this->tile_keys_, end - tile.first_key);
        const Index line = spans.count * tile.lines();
        this->dot_with_keys(queue, tile, this->q_, this->k_, this->head_dim_, this->scores_);
        run_blocks(stream_of(queue), weigh_scores_kernel<T>, grid_of(tile.lines()), warp_threads, tile, totals_ + line,
                   this->weights_, this->scores_);
        this->sum_over_keys(queue, tile, this->weights_, this->v_, spans.length, sums_ + line * spans.length);
      }
      join_spans(queue, tile, spans, result);
    }
  }

 private:
  Exponentials<V>* totals_ = nullptr;
  V* sums_ = nullptr;
};

// Works the scores out again, and takes all three gradients from each tile.
template <Floating T>
class BlockedAttentionGradient : AttentionBlocks<T> {
  using V = Wide<T>;

 public:
  BlockedAttentionGradient(const AttentionSizes& n, Carver& scratch) : AttentionBlocks<T>(n, scratch) {
    d_out_ = scratch.take<T>(this->matrices_ * this->tile_rows_ * this->value_dim_);
    d_weights_ = scratch.take<V>(this->tile_scores());
    d_scores_ = this->narrowed_place(d_weights_, scratch);
    term_ = scratch.take<V>(this->matrices_ * greater(this->tile_rows_, this->tile_keys_) *
                            greater(this->head_dim_, this->value_dim_));
  }

  void run(Queue& queue, const Attention<T>& a, const AttentionGradients<T>& g) const {
    queue.fill(reinterpret_cast<std::byte*>(g.dk), this->matrices_ * a.keys * a.head_dim, sizeof(V), 0);
    queue.fill(reinterpret_cast<std::byte*>(g.dv), this->matrices_ * a.keys * a.value_dim, sizeof(V), 0);
    this->pack_keys(queue, a);
    for (Index row = 0; row < a.rows(); row += this->tile_rows_) {
      ScoreTile tile = this->tile_at(row);
      const Index end = this->end_of_keys(tile);
      if (end == 0) continue;
      this->pack_rows(queue, tile, this->q_, a.q, a.head_dim);
      this->pack_rows(queue, tile, d_out_, g.d_out, a.value_dim);
      for (; tile.first_key < end; tile.first_key += this->tile_keys_) {
        tile.keys = lesser(this->tile_keys_, end - tile.first_key);
        differentiate_tile(queue, tile, g);
      }
    }
  }

 private:
  void differentiate_tile(Queue& queue, const ScoreTile& tile, const AttentionGradients<T>& g) const {
    const AttentionSizes& n = tile.sizes;
    this->dot_with_keys(queue, tile, this->q_, this->k_, this->head_dim_, this->scores_);
    this->dot_with_keys(queue, tile, d_out_, this->v_, this->value_dim_, d_weights_);
    run_blocks(stream_of(queue), differentiate_scores_kernel<T>, grid_of(tile.lines()),
               threads_for(tile.keys / lanes_for<T>), tile,
               TileGradients<T>{this->weights_, d_scores_, this->scores_, d_weights_}, g.log_sums, g.overlaps);
    this->sum_over_keys(queue, tile, d_scores_, this->k_, this->head_dim_, term_);
    add_term(queue, this->rows_of_tile(g.dq, tile, n.head_dim), tile.rows);
    add_over_rows(queue, tile, d_scores_, this->q_, n.head_dim, g.dk);
    add_over_rows(queue, tile, this->weights_, d_out_, n.value_dim, g.dv);
  }

  // The tile's keys of out [batch, keys, heads, length] += the transpose of weights [rows, keys], times x [rows,
  // length]
  void add_over_rows(Queue& queue, const ScoreTile& tile, const T* weights, const T* x, Index length, V* out) const {
    const AttentionSizes& n = tile.sizes;
    const Index width = this->padded(length);
    this->multiply(queue, RightOperand::outer, tile.keys, width, tile.rows, weights, x, tile.rows * width, term_);
    const Heads<V> heads{out, n.keys * n.heads * length, n.heads * length, length};
    add_term(queue, HeadMatrices<V>{heads, 1, tile.first_key, lesser(tile.keys, n.keys - tile.first_key), length},
             tile.keys);
  }

  void add_term(Queue& queue, const HeadMatrices<V>& to, Index rows) const {
    const V* term = term_;
    copy_matrices<V, V>(queue, this->n_.batch, this->n_.heads, to, this->packed(term, rows, this->padded(to.length)),
                        true);
  }

  T* d_out_ = nullptr;
  V* d_weights_ = nullptr;
  T* d_scores_ = nullptr;
  V* term_ = nullptr;
};

}  // namespace typeshard::detail::gpu::attention
