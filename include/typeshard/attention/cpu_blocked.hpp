// Attention of many queries and its gradient, a tile of scores at a time, which never leaves the cache.
#pragma once

#include <cstddef>

#include "typeshard/attention/arguments.hpp"
#include "typeshard/attention/cpu_tiles.hpp"

namespace typeshard::detail::cpu::attention {

// One head's keys and values, and a block of its rows of queries: what the two directions share.
template <Floating T, Floating K>
class AttentionBlocks {
 protected:
  using V = Wide<T>;
  static constexpr Index block_rows = 64;
  static constexpr Index tile_keys = 96;
  // Of every matrix that has a column for each query of the block.
  static constexpr Index ld = padded_stride<V>(block_rows);

  AttentionBlocks(const Attention<T, K>& a, BumpAllocator<V>& workspace, Isa isa)
      : a_(a),
        isa_(isa),
        key_ld_(padded_stride<V>(a.head_dim)),
        value_ld_(padded_stride<V>(a.value_dim)),
        row_ld_(strip_stride<V>(max(a.head_dim, a.value_dim))),
        keys_(workspace.take(a.keys * key_ld_)),
        values_(workspace.take(a.keys * value_ld_)),
        query_rows_(workspace.take(block_rows * row_ld_)),
        queries_(workspace.take(a.head_dim * ld)),
        scores_(workspace.take(tile_keys * ld)) {}

  // In place, the tokens of one head would be a power of two apart, and fight for a few sets of the cache.
  void open_head(Index sequence, Index head) {
    if (sequence == sequence_ && head == head_) return;
    sequence_ = sequence;
    head_ = head;
    if (a_.keys == 0) return;
    if (a_.head_dim > 0)
      copy_block(isa_, a_.keys, a_.head_dim, a_.k.at(sequence, 0, head), a_.k.token_step, keys_, key_ld_);
    copy_block(isa_, a_.keys, a_.value_dim, a_.v.at(sequence, 0, head), a_.v.token_step, values_, value_ld_);
  }

  void open_block(Index first) {
    rows_ = min(block_rows, a_.rows() - first);
    columns_ = round_up(rows_, strip_width<V>(isa_));
    earliest_ = latest_ = a_.query_at[first / a_.group];
    for (Index r = 0; r < rows_; ++r) {
      place_[r] = a_.place(sequence_, head_, first + r);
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
    for (Index r = 0; r < rows_; ++r) copy_block(isa_, 1, length, x + place_[r] * length, 0, rows + r * row_ld_, 0);
    fill_zero(rows + rows_ * row_ld_, (block_rows - rows_) * row_ld_);
    transpose_block<V>(isa_, columns_, length, rows, row_ld_, columns, ld);
  }

  // Goes through `query_rows_`, so it comes last in a block.
  template <Floating X>
  void write_columns(const V* columns, Index length, X* x) const {
    if (length == 0) return;
    transpose_block(isa_, length, columns_, columns, ld, query_rows_, row_ld_);
    for (Index r = 0; r < rows_; ++r)
      copy_block<V>(isa_, 1, length, query_rows_ + r * row_ld_, 0, x + place_[r] * length, 0);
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

  const Attention<T, K>& a_;
  Isa isa_;
  Index key_ld_, value_ld_, row_ld_;
  V *keys_, *values_, *query_rows_, *queries_, *scores_;
  Index sequence_ = -1, head_ = -1;
  Index rows_ = 0, columns_ = 0;
  Index earliest_ = 0, latest_ = 0;
  Index place_[block_rows] = {};
  Index position_[block_rows] = {};
};

template <Floating T, Floating K>
class BlockedAttention : AttentionBlocks<T, K> {
  using Base = AttentionBlocks<T, K>;
  using Base::a_, Base::block_rows, Base::ld, Base::place_, Base::rows_, Base::value_ld_;
  using V = Wide<T>;

 public:
  BlockedAttention(const Attention<T, K>& a, BumpAllocator<V>& workspace, Isa isa)
      : Base(a, workspace, isa), results_(workspace.take(a.value_dim * ld)) {}

  static Index most_parts(const AttentionSizes& a) { return ceil_div(a.rows(), block_rows); }

  // The parts take the blocks in turn, since later queries see more keys.
  void run(const HeadPart& at, const Attended<T>& result) {
    this->open_head(at.sequence, at.head);
    for (Index row = at.part * block_rows; row < a_.rows(); row += at.parts * block_rows) {
      this->open_block(row);
      start(result);
      for (Index key = 0; key < a_.keys; key += Base::tile_keys) {
        const ScoreTile<V> tile = this->score(key);
        if (tile.keys == 0) continue;
        dispatch_on<WeighScores>(this->isa_, &tile, +peaks_, +sums_, results_, a_.value_dim);
        this->add_weighted_rows(tile.keys, this->values_ + key * value_ld_, value_ld_, a_.value_dim, tile.scores,
                                results_);
      }
      finish(result);
    }
  }

 private:
  // An earlier result is one key, whose score is its log sum.
  void start(const Attended<T>& result) {
    for (Index r = 0; r < block_rows; ++r) {
      peaks_[r] = result.resumes && r < rows_ ? result.lse[place_[r]] : lowest<V>;
      sums_[r] = peaks_[r] == lowest<V> ? 0 : 1;
    }
    if (result.resumes) {
      this->template read_columns<V>(result.running, a_.value_dim, this->query_rows_, results_);
    } else {
      fill_zero(results_, a_.value_dim * ld);
    }
  }

  void finish(const Attended<T>& result) {
    for (Index r = 0; r < rows_ && result.lse != nullptr; ++r) {
      result.lse[place_[r]] = static_cast<V>(peaks_[r] + __builtin_log(sums_[r]));
    }
    for (V& sum : sums_) sum = sum == 0 ? 0 : 1 / sum;
    this->scale_columns(a_.value_dim, results_, sums_);
    if (result.out != nullptr) {
      this->write_columns(results_, a_.value_dim, result.out);
    } else {
      this->write_columns(results_, a_.value_dim, result.running);
    }
  }

  V* results_;
  V peaks_[block_rows] = {};
  V sums_[block_rows] = {};
};

// Works the scores out again, and takes all three gradients from each tile.
template <Floating T>
class BlockedAttentionGradient : AttentionBlocks<T, T> {
  using Base = AttentionBlocks<T, T>;
  using Base::a_, Base::block_rows, Base::isa_, Base::ld, Base::place_, Base::row_ld_, Base::rows_;
  using V = Wide<T>;

 public:
  BlockedAttentionGradient(const Attention<T>& a, BumpAllocator<V>& workspace, Isa isa)
      : Base(a, workspace, isa),
        d_keys_(workspace.take(a.keys * row_ld_)),
        d_values_(workspace.take(a.keys * row_ld_)),
        d_out_rows_(workspace.take(block_rows * row_ld_)),
        d_out_(workspace.take(a.value_dim * ld)),
        d_queries_(workspace.take(a.head_dim * ld)),
        d_scores_(workspace.take(Base::tile_keys * ld)) {}

  // All of a head's queries add to the same gradients, in an order that may not depend on the threads.
  static Index most_parts(const AttentionSizes& /*a*/) { return 1; }

  void run(const HeadPart& at, const AttentionGradients<T>& g) {
    this->open_head(at.sequence, at.head);
    fill_zero(d_keys_, a_.keys * row_ld_);
    fill_zero(d_values_, a_.keys * row_ld_);
    // Whole strips of these are read, past the vectors' ends.
    fill_zero(this->query_rows_, block_rows * row_ld_);
    fill_zero(d_out_rows_, block_rows * row_ld_);
    for (Index row = 0; row < a_.rows(); row += block_rows) {
      this->open_block(row);
      start(g);
      for (Index key = 0; key < a_.keys; key += Base::tile_keys) differentiate_tile(key);
      this->write_columns(d_queries_, a_.head_dim, g.dq);
    }
    const Index first = at.sequence * a_.keys * a_.heads + at.head;
    write_rows(d_keys_, a_.head_dim, g.dk + first * a_.head_dim);
    write_rows(d_values_, a_.value_dim, g.dv + first * a_.value_dim);
  }

 private:
  // The scale goes into the gradients of the probabilities, and from there into both dq and dk.
  void start(const AttentionGradients<T>& g) {
    V scales[block_rows];
    for (Index r = 0; r < block_rows; ++r) {
      scales[r] = static_cast<V>(a_.scale);
      log_sums_[r] = r < rows_ ? g.lse[place_[r]] : 0;
      overlaps_[r] = r < rows_ ? g.delta[place_[r]] * scales[r] : 0;
    }
    this->template read_columns<V>(g.dq, a_.head_dim, d_out_rows_, d_queries_);
    this->read_columns(g.d_out, a_.value_dim, d_out_rows_, d_out_);
    this->scale_columns(a_.value_dim, d_out_, scales);
  }

  void differentiate_tile(Index key) {
    const ScoreTile<V> tile = this->score(key);
    if (tile.keys == 0) return;
    const V* values = this->values_ + key * this->value_ld_;
    this->dot_with_rows(tile.keys, values, this->value_ld_, a_.value_dim, d_out_, d_scores_);
    dispatch_on<DifferentiateScores>(isa_, &tile, d_scores_, +log_sums_, +overlaps_);
    this->add_weighted_rows(tile.keys, this->keys_ + key * this->key_ld_, this->key_ld_, a_.head_dim, d_scores_,
                            d_queries_);
    add_over_block(tile.keys, tile.scores, d_out_rows_, a_.value_dim, d_values_ + key * row_ld_);
    add_over_block(tile.keys, d_scores_, this->query_rows_, a_.head_dim, d_keys_ + key * row_ld_);
  }

  // out [count, length] += weights [count, block] times rows [block, length]
  void add_over_block(Index count, const V* weights, const V* rows, Index length, V* out) const {
    multiply_strips<V>(isa_, {count, length, rows_, weights, ld, 1, rows, row_ld_, out, row_ld_, true});
  }

  void write_rows(const V* rows, Index length, V* out) const {
    if (length > 0) copy_block(isa_, a_.keys, length, rows, row_ld_, out, a_.heads * length);
  }

  V *d_keys_, *d_values_, *d_out_rows_, *d_out_, *d_queries_, *d_scores_;
  V log_sums_[block_rows] = {};
  V overlaps_[block_rows] = {};
};

}  // namespace typeshard::detail::cpu::attention
