// Attention of a few queries, as in decoding: it reads a KV head from memory once for all of them, and packs nothing.
#pragma once

#include <concepts>

#include "typeshard/core/attention_arguments.hpp"
#include "typeshard/cpu/attention_tiles.hpp"

namespace typeshard::detail::cpu {

template <Floating T, Floating K>
class FewRowsAttention {
  using V = Wide<T>;
  static constexpr Index most_rows = 16;
  // Stays in the first-level cache while every row passes over it.
  static constexpr Index chunk_keys = 32;

 public:
  static bool suits(const Attention<T, K>& a, bool resumes) {
    return a.rows() <= most_rows && a.key_at.listed == nullptr && a.head_dim > 0 && !resumes;
  }

  FewRowsAttention(const Attention<T, K>& a, Carver<V>& scratch, Isa isa)
      : a_(a),
        isa_(isa),
        row_ld_(strip_stride<V>(greater(a.head_dim, a.value_dim))),
        score_ld_(padded_stride<V>(a.keys)),
        rows_(scratch.take(a.rows() * row_ld_)),
        chunk_(scratch.take(chunk_keys * row_ld_)),
        scores_(scratch.take(a.rows() * score_ld_)) {}

  void run(Index sequence, Index head, const Attended<T>& result) {
    score(sequence, head);
    Exponentials<V> totals[most_rows];
    for (Index r = 0; r < a_.rows(); ++r) {
      V* scores = scores_ + r * score_ld_;
      for (Index j = seen_by(r); j < score_ld_; ++j) scores[j] = lowest<V>;
      totals[r] = dispatch_on<WeighRow>(isa_, score_ld_, scores);
    }
    sum_values(sequence, head);
    for (Index r = 0; r < a_.rows(); ++r) {
      const Index place = a_.place(sequence, head, r);
      V* row = rows_ + r * row_ld_;
      scale(row, a_.value_dim, totals[r].sum == 0 ? 0 : 1 / totals[r].sum);
      if (result.out != nullptr) {
        copy_block<V>(isa_, 1, a_.value_dim, row, 0, result.out + place * a_.value_dim, 0);
      } else {
        copy_block<V>(isa_, 1, a_.value_dim, row, 0, result.running + place * a_.value_dim, 0);
      }
      if (result.log_sums == nullptr) continue;
      result.log_sums[place] = static_cast<V>(totals[r].peak + __builtin_log(totals[r].sum));
    }
  }

 private:
  struct Chunk {
    const V* data;
    Index ld;
  };

  Index seen_by(Index row) const {
    return greater(lesser(a_.query_at[row / a_.group] - a_.key_at.first + 1, a_.keys), 0);
  }

  static void scale(V* row, Index length, V factor) {
    for (Index d = 0; d < length; ++d) row[d] *= factor;
  }

  // In place if the kernels can read it there; else widened, and padded with zeros.
  Chunk chunk_of(const K* first, Index step, Index count, Index length) const {
    if constexpr (std::same_as<K, V>) {
      if (length % strip_width<V>(isa_) == 0) return {first, step};
    }
    if (length % strip_width<V>(isa_) != 0) fill_zero(chunk_, count * row_ld_);
    copy_block(isa_, count, length, first, step, chunk_, row_ld_);
    return {chunk_, row_ld_};
  }

  void score(Index sequence, Index head) {
    fill_zero(rows_, a_.rows() * row_ld_);
    for (Index r = 0; r < a_.rows(); ++r) {
      copy_block(isa_, 1, a_.head_dim, a_.q + a_.place(sequence, head, r) * a_.head_dim, 0, rows_ + r * row_ld_, 0);
      scale(rows_ + r * row_ld_, a_.head_dim, static_cast<V>(a_.scale));
    }
    for (Index key = 0; key < a_.keys; key += chunk_keys) {
      const Index count = lesser(chunk_keys, a_.keys - key);
      const Chunk keys = chunk_of(a_.k.at(sequence, key, head), a_.k.token_step, count, a_.head_dim);
      for (Index r = 0; r < a_.rows(); ++r) {
        const V* query = rows_ + r * row_ld_;
        dispatch_on<ScoreKeys>(isa_, count, a_.head_dim, query, keys.data, keys.ld, scores_ + r * score_ld_ + key);
      }
    }
  }

  void sum_values(Index sequence, Index head) {
    fill_zero(rows_, a_.rows() * row_ld_);
    for (Index key = 0; key < a_.keys; key += chunk_keys) {
      const Index count = lesser(chunk_keys, a_.keys - key);
      const Chunk values = chunk_of(a_.v.at(sequence, key, head), a_.v.token_step, count, a_.value_dim);
      multiply_strips<V>(isa_, {a_.rows(), a_.value_dim, count, scores_ + key, score_ld_, 1, values.data, values.ld,
                                rows_, row_ld_, true});
    }
  }

  const Attention<T, K>& a_;
  Isa isa_;
  Index row_ld_, score_ld_;
  // The queries, and then the results.
  V* rows_;
  V* chunk_;
  V* scores_;
};

}  // namespace typeshard::detail::cpu
