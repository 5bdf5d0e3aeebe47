// FlashAttention on the CPU, forward and backward: a tile of scores at a time, which never leaves the cache.
#pragma once

#include <cstddef>

#include "typeshard/attention/arguments.hpp"
#include "typeshard/attention/cpu_tiles.hpp"

namespace typeshard::detail::cpu::attention {

// Each pass works on one head's keys and values, and a block of its rows of queries.
template <Floating T, Floating K, AttentionPass Pass>
class BlockedAttention {
  using V = Wide<T>;
  static constexpr bool is_backward = Pass == AttentionPass::backward;
  static constexpr Index block_rows = 64;
  static constexpr Index tile_keys = 96;
  // Of every matrix that has a column for each query of the block.
  static constexpr Index ld = padded_stride<V>(block_rows);

 public:
  BlockedAttention(const Attention<T, K>& a, std::byte* workspace, Isa isa)
      : a_(a), isa_(isa), workspace_(workspace, cache_line) {}

  Index workspace_bytes() const { return workspace_.bytes(); }
  // All of a head's queries add to the same gradients, in an order that may not depend on the threads.
  static Index max_parts(const AttentionSizes& a) { return is_backward ? 1 : ceil_div(a.rows(), block_rows); }

  // The parts take the blocks round-robin, since later queries see more keys.
  void run(const HeadPart& at, const AttentionOutput<T>& result) {
    load_head(at.sequence, at.head);
    for (Index row = at.part * block_rows; row < a_.rows(); row += at.parts * block_rows) {
      load_block(row);
      start(result);
      for (Index key = 0; key < a_.keys; key += tile_keys) {
        const ScoreTile<V> tile = score(key);
        if (tile.keys == 0) continue;
        dispatch_on<OnlineSoftmax>(isa_, &tile, +maxima_, +sums_, out_, a_.value_dim);
        add_weighted_rows(tile.keys, values_ + key * value_ld_, value_ld_, a_.value_dim, tile.scores, out_);
      }
      finish(result);
    }
  }

  // Recomputes the scores, and takes all three gradients from each tile.
  void run(const HeadPart& at, const AttentionGradients<T>& g) {
    load_head(at.sequence, at.head);
    fill_zero(d_keys_, a_.keys * row_ld_);
    fill_zero(d_values_, a_.keys * row_ld_);
    // Whole strips of these are read, past the vectors' ends.
    fill_zero(query_rows_, block_rows * row_ld_);
    fill_zero(d_out_rows_, block_rows * row_ld_);
    for (Index row = 0; row < a_.rows(); row += block_rows) {
      load_block(row);
      start(g);
      for (Index key = 0; key < a_.keys; key += tile_keys) backward_tile(key);
      write_columns(d_queries_, a_.head_dim, g.dq);
    }
    const Index first = at.sequence * a_.keys * a_.heads + at.head;
    write_rows(d_keys_, a_.head_dim, g.dk + first * a_.head_dim);
    write_rows(d_values_, a_.value_dim, g.dv + first * a_.value_dim);
  }

 private:
  // In place, the tokens of one head would be a power of two apart, and conflict in a few cache sets.
  void load_head(Index sequence, Index head) {
    if (sequence == sequence_ && head == head_) return;
    sequence_ = sequence;
    head_ = head;
    if (a_.keys == 0) return;
    if (a_.head_dim > 0)
      copy_block(isa_, a_.keys, a_.head_dim, a_.k.at(sequence, 0, head), a_.k.token_stride, keys_, key_ld_);
    copy_block(isa_, a_.keys, a_.value_dim, a_.v.at(sequence, 0, head), a_.v.token_stride, values_, value_ld_);
  }

  void load_block(Index first) {
    rows_ = min(block_rows, a_.rows() - first);
    columns_ = round_up(rows_, panel_width<V>(isa_));
    earliest_ = latest_ = a_.query_at[first / a_.group];
    for (Index r = 0; r < rows_; ++r) {
      row_index_[r] = a_.row_index(sequence_, head_, first + r);
      position_[r] = a_.query_at[(first + r) / a_.group];
      earliest_ = min(earliest_, position_[r]);
      latest_ = max(latest_, position_[r]);
    }
    read_columns(a_.q, a_.head_dim, query_rows_, queries_);
    V scales[block_rows];
    for (V& scale : scales) scale = static_cast<V>(a_.scale);
    scale_columns(a_.head_dim, queries_, scales);
  }

  // The block's vectors of x, as rows and as columns. Those past the last query are zeros.
  template <Floating X>
  void read_columns(const X* x, Index length, V* rows, V* columns) const {
    if (length == 0) return;
    for (Index r = 0; r < rows_; ++r) copy_block(isa_, 1, length, x + row_index_[r] * length, 0, rows + r * row_ld_, 0);
    fill_zero(rows + rows_ * row_ld_, (block_rows - rows_) * row_ld_);
    transpose_block<V>(isa_, columns_, length, rows, row_ld_, columns, ld);
  }

  // Goes through `query_rows_`, so it comes last in a block.
  template <Floating X>
  void write_columns(const V* columns, Index length, X* x) const {
    if (length == 0) return;
    transpose_block(isa_, length, columns_, columns, ld, query_rows_, row_ld_);
    for (Index r = 0; r < rows_; ++r)
      copy_block<V>(isa_, 1, length, query_rows_ + r * row_ld_, 0, x + row_index_[r] * length, 0);
  }

  void scale_columns(Index rows, V* x, const V* factors) const {
    dispatch_on<ScaleColumns>(isa_, rows, columns_, x, ld, factors);
  }

  // The masked scores of the tile that starts at key `first`, up to the last key that the block sees, if any.
  ScoreTile<V> score(Index first) const {
    Index count = min(tile_keys, a_.keys - first);
    while (count > 0 && a_.key_at[first + count - 1] > latest_) --count;
    dot_with_rows(count, keys_ + first * key_ld_, key_ld_, a_.head_dim, queries_, scores_);
    for (Index j = 0; j < count; ++j) {
      const Index position = a_.key_at[first + j];
      if (position <= earliest_) continue;
      for (Index r = 0; r < rows_; ++r) {
        if (position_[r] < position) scores_[j * ld + r] = lowest<V>;
      }
    }
    return {count, columns_, scores_, ld};
  }

  // out [count, block] = rows [count, length] times columns [length, block]
  void dot_with_rows(Index count, const V* rows, Index rows_ld, Index length, const V* columns, V* out) const {
    multiply_strips<V>(isa_, {count, columns_, length, rows, rows_ld, 1, columns, ld, out, ld, false});
  }

  // out [length, block] += the transpose of rows [count, length], times weights [count, block]
  void add_weighted_rows(Index count, const V* rows, Index rows_ld, Index length, const V* weights, V* out) const {
    multiply_strips<V>(isa_, {length, columns_, count, rows, 1, rows_ld, weights, ld, out, ld, true});
  }

  // The output for earlier keys counts as one key, whose score is its log-sum-exp.
  void start(const AttentionOutput<T>& result) {
    for (Index r = 0; r < block_rows; ++r) {
      maxima_[r] = result.accumulates && r < rows_ ? result.lse[row_index_[r]] : lowest<V>;
      sums_[r] = maxima_[r] == lowest<V> ? 0 : 1;
    }
    if (result.accumulates) {
      read_columns<V>(result.out_accum, a_.value_dim, query_rows_, out_);
    } else {
      fill_zero(out_, a_.value_dim * ld);
    }
  }

  void finish(const AttentionOutput<T>& result) {
    for (Index r = 0; r < rows_ && result.lse != nullptr; ++r) {
      result.lse[row_index_[r]] = static_cast<V>(maxima_[r] + __builtin_log(sums_[r]));
    }
    for (V& sum : sums_) sum = sum == 0 ? 0 : 1 / sum;
    scale_columns(a_.value_dim, out_, sums_);
    if (result.out != nullptr) {
      write_columns(out_, a_.value_dim, result.out);
    } else {
      write_columns(out_, a_.value_dim, result.out_accum);
    }
  }

  // The scale goes into the gradients of the probabilities, and from there into both dq and dk.
  void start(const AttentionGradients<T>& g) {
    V scales[block_rows];
    for (Index r = 0; r < block_rows; ++r) {
      scales[r] = static_cast<V>(a_.scale);
      lse_[r] = r < rows_ ? g.lse[row_index_[r]] : 0;
      delta_[r] = r < rows_ ? g.delta[row_index_[r]] * scales[r] : 0;
    }
    read_columns<V>(g.dq, a_.head_dim, d_out_rows_, d_queries_);
    read_columns(g.d_out, a_.value_dim, d_out_rows_, d_out_);
    scale_columns(a_.value_dim, d_out_, scales);
  }

  void backward_tile(Index key) {
    const ScoreTile<V> tile = score(key);
    if (tile.keys == 0) return;
    const V* values = values_ + key * value_ld_;
    dot_with_rows(tile.keys, values, value_ld_, a_.value_dim, d_out_, d_scores_);
    dispatch_on<SoftmaxBackward>(isa_, &tile, d_scores_, +lse_, +delta_);
    add_weighted_rows(tile.keys, keys_ + key * key_ld_, key_ld_, a_.head_dim, d_scores_, d_queries_);
    add_over_block(tile.keys, tile.scores, d_out_rows_, a_.value_dim, d_values_ + key * row_ld_);
    add_over_block(tile.keys, d_scores_, query_rows_, a_.head_dim, d_keys_ + key * row_ld_);
  }

  // out [count, length] += weights [count, block] times rows [block, length]
  void add_over_block(Index count, const V* weights, const V* rows, Index length, V* out) const {
    multiply_strips<V>(isa_, {count, length, rows_, weights, ld, 1, rows, row_ld_, out, row_ld_, true});
  }

  void write_rows(const V* rows, Index length, V* out) const {
    if (length > 0) copy_block(isa_, a_.keys, length, rows, row_ld_, out, a_.heads * length);
  }

  const Attention<T, K>& a_;
  Isa isa_;
  WorkspaceAllocator workspace_;
  Index key_ld_ = padded_stride<V>(a_.head_dim);
  Index value_ld_ = padded_stride<V>(a_.value_dim);
  Index row_ld_ = strip_stride<V>(max(a_.head_dim, a_.value_dim));
  V* keys_ = workspace_.take<V>(a_.keys * key_ld_);
  V* values_ = workspace_.take<V>(a_.keys * value_ld_);
  V* query_rows_ = workspace_.take<V>(block_rows * row_ld_);
  V* queries_ = workspace_.take<V>(a_.head_dim * ld);
  V* scores_ = workspace_.take<V>(tile_keys * ld);
  V* out_ = workspace_.take<V>(is_backward ? 0 : a_.value_dim * ld);
  V* d_keys_ = workspace_.take<V>(is_backward ? a_.keys * row_ld_ : 0);
  V* d_values_ = workspace_.take<V>(is_backward ? a_.keys * row_ld_ : 0);
  V* d_out_rows_ = workspace_.take<V>(is_backward ? block_rows * row_ld_ : 0);
  V* d_out_ = workspace_.take<V>(is_backward ? a_.value_dim * ld : 0);
  V* d_queries_ = workspace_.take<V>(is_backward ? a_.head_dim * ld : 0);
  V* d_scores_ = workspace_.take<V>(is_backward ? tile_keys * ld : 0);
  Index sequence_ = -1, head_ = -1;
  Index rows_ = 0, columns_ = 0;
  Index earliest_ = 0, latest_ = 0;
  // For each row of the block.
  Index row_index_[block_rows] = {}, position_[block_rows] = {};
  V maxima_[block_rows] = {}, sums_[block_rows] = {};
  V lse_[block_rows] = {}, delta_[block_rows] = {};
};

}  // namespace typeshard::detail::cpu::attention
