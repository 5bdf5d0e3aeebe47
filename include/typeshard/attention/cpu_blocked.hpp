// FlashAttention on the CPU, forward and backward: a tile of scores at a time, which never leaves the cache.
#pragma once

#include <cstddef>

#include "typeshard/attention/arguments.hpp"
#include "typeshard/attention/cpu_tiles.hpp"
#include "typeshard/layout/box.hpp"

namespace typeshard::detail::cpu::attention {

// Each pass works on one head's keys and values, and a block of its rows of queries.
template <Floating T, Floating K, AttentionPass Pass>
class BlockedAttention {
  using V = Wide<T>;
  static constexpr bool is_backward = Pass == AttentionPass::backward;
  static constexpr Index block_rows = BlockIntervals::rows;
  // Keys are skipped in runs of this many, which divides a page.
  static constexpr Index run_keys = 8;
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
      for (Range keys = next_tile(0); keys.extent > 0; keys = next_tile(tile_end(keys.offset))) {
        const ScoreTile<V> tile = score(keys);
        dispatch_on<OnlineSoftmax>(isa_, &tile, +maxima_, +sums_, out_, a_.value_dim);
        if (draw_dropout(keys)) dispatch_on<MultiplyTiles>(isa_, &tile, scores_, kept_);
        add_weighted_rows(tile.keys, values_ + keys.offset * value_ld_, value_ld_, a_.value_dim, tile.scores, out_);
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
      for (Range keys = next_tile(0); keys.extent > 0; keys = next_tile(tile_end(keys.offset))) backward_tile(keys, g);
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
    if (tile_ends_ != nullptr) align_tiles();
    Interval held = Interval::none();
    for (Index key = 0; key < a_.keys; ++key) {
      Interval& run = runs_[key / run_keys];
      const Index position = a_.mask.key_position(sequence, key);
      if (key % run_keys == 0) run = Interval::none();
      if (position == padding_position) continue;
      run = run.hull({position, position});
      held = held.hull({key / run_keys * run_keys, key});
    }
    for (Index key = held.first; key <= held.last; key += run_keys) {
      const Index count = min(run_keys, held.last + 1 - key);
      copy_run(a_.k, key, count, a_.head_dim, keys_, key_ld_);
      copy_run(a_.v, key, count, a_.value_dim, values_, value_ld_);
    }
  }

  // The processor's own prefetcher does not follow rows that lie so far apart.
  void copy_run(const Heads<const K>& from, Index key, Index count, Index length, V* to, Index to_ld) const {
    if (length == 0) return;
    const K* first = from.at(sequence_, key, head_);
    for (Index i = 2 * run_keys; i < 3 * run_keys; ++i) {
      prefetch_range(first, i * from.token_stride * bytes_of<K>, length * bytes_of<K>);
    }
    copy_block(isa_, count, length, first, from.token_stride, to + key * to_ld, to_ld);
  }

  template <Floating X>
  void prefetch_rows(const X* x, Index length) const {
    for (Index r = 0; r < rows_; ++r) prefetch_range(x, row_index_[r] * length * bytes_of<X>, length * bytes_of<X>);
  }

  void load_block(Index first) {
    rows_ = min(block_rows, a_.rows() - first);
    columns_ = round_up(rows_, panel_width<V>(isa_));
    first_row_ = first;
    seen_by_any_ = Interval::none();
    seen_by_all_ = {};
    for (Index r = 0; r < rows_; ++r) {
      row_index_[r] = a_.row_index(sequence_, head_, first + r);
      const Interval seen = a_.mask.seen_by(sequence_, (first + r) / a_.group);
      seen_.first[r] = seen.first;
      seen_.last[r] = seen.last;
      seen_by_any_ = seen_by_any_.hull(seen);
      seen_by_all_ = {max(seen_by_all_.first, seen.first), min(seen_by_all_.last, seen.last)};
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
    prefetch_rows(x, length);
    for (Index r = 0; r < rows_; ++r) copy_block(isa_, 1, length, x + row_index_[r] * length, 0, rows + r * row_ld_, 0);
    fill_zero(rows + rows_ * row_ld_, (block_rows - rows_) * row_ld_);
    transpose_block<V>(isa_, columns_, length, rows, row_ld_, columns, ld);
  }

  // Goes through `query_rows_`, so it comes last in a block.
  template <Floating X>
  void write_columns(const V* columns, Index length, X* x) const {
    if (length == 0) return;
    prefetch_rows(x, length);
    transpose_block(isa_, length, columns_, columns, ld, query_rows_, row_ld_);
    for (Index r = 0; r < rows_; ++r)
      copy_block<V>(isa_, 1, length, query_rows_ + r * row_ld_, 0, x + row_index_[r] * length, 0);
  }

  void scale_columns(Index rows, V* x, const V* factors) const {
    dispatch_on<ScaleColumns>(isa_, rows, columns_, x, ld, factors);
  }

  // From the first run of keys that the block sees, at `first` or later, up to the last key of a tile that it sees.
  Range next_tile(Index first) const {
    for (; first < a_.keys; first = (first / run_keys + 1) * run_keys) {
      if (!runs_[first / run_keys].meets(seen_by_any_)) continue;
      Index count = tile_end(first) - first;
      while (count > 0 && !seen_by_any_.contains(a_.mask.key_position(sequence_, first + count - 1))) --count;
      if (count > 0) return {first, count};
      if (tile_ends_ != nullptr && tile_end(first) / run_keys == first / run_keys) return next_tile(tile_end(first));
    }
    return {};
  }

  Index tile_end(Index key) const { return tile_ends_ != nullptr ? tile_ends_[key] : min(key + tile_keys, a_.keys); }

  // Keys that a query does not see add zeros, so where its tiles end is all that its bits depend on.
  void align_tiles() {
    const Visibility& mask = a_.mask;
    // Then the keys are the queries, in order.
    const bool has_documents = mask.documents != nullptr && mask.query_at == nullptr;
    Index origin = mask.key_at == nullptr ? -mask.first_key : 0;
    bool has_begun = mask.key_at == nullptr;
    for (Index key = 0, start = 0; key <= a_.keys; ++key) {
      if (key < a_.keys && has_documents && mask.documents[sequence_ * mask.document_stride + 2 * key] == key)
        has_begun = false;
      if (key < a_.keys && !has_begun && mask.key_position(sequence_, key) != padding_position) {
        origin = key;
        has_begun = true;
      }
      if (key < a_.keys && (key - origin) % tile_keys != 0) continue;
      while (start < key) tile_ends_[start++] = key;
    }
  }

  Index offset_in(const RowStrides& strides, Index r) const {
    return a_.offset_in(strides, sequence_, head_, first_row_ + r);
  }

  ScoreTile<V> score(Range keys) const {
    const ScoreTile<V> tile{keys.extent, columns_, scores_, ld};
    dot_with_rows(tile.keys, keys_ + keys.offset * key_ld_, key_ld_, a_.head_dim, queries_, scores_);
    if (a_.mod.softcap != 0) {
      dispatch_on<CapScores>(isa_, &tile, static_cast<V>(a_.mod.softcap), is_backward ? slopes_ : nullptr);
    }
    for (Index r = 0; r < rows_ && a_.mod.bias != nullptr; ++r) {
      const V* bias = static_cast<const V*>(a_.mod.bias) + offset_in(a_.mod.bias_strides, r) + keys.offset;
      for (Index j = 0; j < tile.keys; ++j) scores_[j * ld + r] += bias[j];
    }
    for (Index j = 0; j < tile.keys; ++j) {
      const Index position = a_.mask.key_position(sequence_, keys.offset + j);
      if (!seen_by_all_.contains(position)) dispatch_on<HideKey>(isa_, scores_ + j * ld, &seen_, position);
    }
    return tile;
  }

  // Fills `kept_` with the factors of the tile's probabilities, if there is dropout.
  bool draw_dropout(Range keys) const {
    const AttentionDropout& dropout = a_.mod.dropout;
    if (dropout.threshold == 0) return false;
    fill_zero(kept_, keys.extent * ld);
    for (Index r = 0; r < rows_; ++r) {
      const Index head = dropout.first_head + offset_in(dropout.heads, r);
      const Index query = a_.mask.query_position(sequence_, (first_row_ + r) / a_.group);
      RandomWords words{};
      for (Index j = 0, block = 0; j < keys.extent; ++j) {
        const Index key = a_.mask.key_position(sequence_, keys.offset + j);
        if (j == 0 || key >> 2 != block) words = dropout.words(head, query, block = key >> 2);
        kept_[j * ld + r] = static_cast<V>(dropout.factor(words, key));
      }
    }
    return true;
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

  void backward_tile(Range keys, const AttentionGradients<T>& g) {
    const Index key = keys.offset;
    const ScoreTile<V> tile = score(keys);
    dot_with_rows(tile.keys, values_ + key * value_ld_, value_ld_, a_.value_dim, d_out_, d_scores_);
    const bool drops = draw_dropout(keys);
    if (drops) dispatch_on<MultiplyTiles>(isa_, &tile, d_scores_, kept_);
    dispatch_on<SoftmaxBackward>(isa_, &tile, d_scores_, +lse_, +delta_);
    if (drops) dispatch_on<MultiplyTiles>(isa_, &tile, scores_, kept_);
    for (Index r = 0; r < rows_ && g.d_bias != nullptr; ++r) {
      V* d_bias = g.d_bias + offset_in(g.d_bias_strides, r) + key;
      const auto unscale = static_cast<V>(1 / a_.scale);
      for (Index j = 0; j < tile.keys; ++j) d_bias[j] += d_scores_[j * ld + r] * unscale;
    }
    if (a_.mod.softcap != 0) dispatch_on<MultiplyTiles>(isa_, &tile, d_scores_, slopes_);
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
  V* slopes_ = workspace_.take<V>(is_backward && a_.mod.softcap != 0 ? tile_keys * ld : 0);
  V* kept_ = workspace_.take<V>(a_.mod.dropout.threshold != 0 ? tile_keys * ld : 0);
  // The positions that each run of keys spans.
  Interval* runs_ = workspace_.take<Interval>(ceil_div(a_.keys, run_keys));
  // For each key.
  Index* tile_ends_ = a_.is_batch_invariant ? workspace_.take<Index>(a_.keys) : nullptr;
  Index sequence_ = -1, head_ = -1;
  Index first_row_ = 0, rows_ = 0, columns_ = 0;
  Interval seen_by_any_, seen_by_all_;
  // For each row of the block.
  BlockIntervals seen_{};
  Index row_index_[block_rows] = {};
  V maxima_[block_rows] = {}, sums_[block_rows] = {};
  V lse_[block_rows] = {}, delta_[block_rows] = {};
};

}  // namespace typeshard::detail::cpu::attention
