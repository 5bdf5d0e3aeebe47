// Attention of a few queries, as in decoding: it reads a KV head from memory once for all of them, in its own type.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/attention/arguments.hpp"
#include "typeshard/attention/cpu_tiles.hpp"
#include "typeshard/ops/softmax.hpp"

namespace typeshard::detail::cpu::attention {

// The register tile of a pass over the keys or values. Three rows by four vectors of sums leave just enough of sixteen
// registers for the operands.
inline constexpr int pass_rows = 3;
inline constexpr int pass_vectors = 4;

// The processor's own prefetcher stops at each page.
inline constexpr Index bytes_ahead = 4096;

// Some rows of queries, or of outputs, with their scores against `count` keys, or values. `length` is a multiple of the
// register tile.
template <Floating K>
struct RowPass {
  Index count, length;
  const K* stored;
  Index stored_ld;
  Wide<K>* rows;
  Index row_ld;
  Wide<K>* scores;
  Index score_ld;
};

// Lane i of sums[0] becomes part of the sum of the lanes of sums[i % N].
template <int Run, Vector V, int N>
TYPESHARD_INLINE void interleave_sums(V (&sums)[N]) {
  TYPESHARD_UNROLL
  for (int i = 0; i < Run; ++i) {
    exchange_runs<Run>(sums[i], sums[i + Run], std::make_integer_sequence<int, lanes<V>>{});
    sums[i] += sums[i + Run];
  }
  if constexpr (Run > 1) interleave_sums<Run / 2>(sums);
}

template <int N, Vector V>
TYPESHARD_INLINE Vec<Lane<V>, N> fold_to(const V& v) {
  if constexpr (lanes<V> == N) {
    return v;
  } else {
    return fold_to<N>(half_of<0>(v) + half_of<1>(v));
  }
}

// Writes a few scores past the last.
struct ScoreKeys {
  template <int Bytes, Floating K>
  TYPESHARD_INLINE static void run(const RowPass<K>* pass) {
    constexpr int w = Bytes / bytes_of<Wide<K>>;
    constexpr int keys = w < pass_vectors ? w : pass_vectors;
    const RowPass<K> p = *pass;
    for (Index first = 0; first < p.count; first += keys) {
      prefetch_range(p.stored + first * p.stored_ld, bytes_ahead, keys * p.length * bytes_of<K>);
      Vec<Wide<K>, w> sums[pass_rows][keys];
      const K* key[keys];
      TYPESHARD_UNROLL
      for (int j = 0; j < keys; ++j) {
        key[j] = p.stored + min(first + j, p.count - 1) * p.stored_ld;
        TYPESHARD_UNROLL
        for (auto& row : sums) row[j] = Vec<Wide<K>, w>{};
      }
      for (Index d = 0; d < p.length; d += w) {
        TYPESHARD_UNROLL
        for (int j = 0; j < keys; ++j) {
          const auto part = load<w>(key[j] + d);
          TYPESHARD_UNROLL
          for (int r = 0; r < pass_rows; ++r) sums[r][j] += part * load<w>(p.rows + r * p.row_ld + d);
        }
      }
      TYPESHARD_UNROLL
      for (int r = 0; r < pass_rows; ++r) {
        interleave_sums<keys / 2>(sums[r]);
        store<keys>(p.scores + r * p.score_ld + first, fold_to<keys>(sums[r][0]));
      }
    }
  }
};

// Turns one query's scores, whole vectors of them, into exp(score - max). Returns the max and the sum.
struct SoftmaxRow {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static Exponentials<T> run(Index count, T* scores) {
    constexpr int w = Bytes / bytes_of<T>;
    auto maxima = broadcast<w>(lowest<T>);
    for (Index j = 0; j < count; j += w) {
      const auto score = load<w>(scores + j);
      maxima = score > maxima ? score : maxima;
    }
    const T row_max = horizontal_max(maxima);
    const auto shift = shift_for(broadcast<w>(row_max));
    Vec<T, w> sums{};
    for (Index j = 0; j < count; j += w) {
      const auto weight = exp_or_zero(load<w>(scores + j) - shift);
      store<w>(scores + j, weight);
      sums += weight;
    }
    return {row_max, horizontal_sum(sums)};
  }
};

// `length` is rounded up to whole vectors.
struct ScaleRow {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(Index length, T* row, T factor) {
    constexpr int w = Bytes / bytes_of<T>;
    for (Index d = 0; d < length; d += w) store<w>(row + d, load<w>(row + d) * factor);
  }
};

// Adds the weighted values to the rows.
struct SumValues {
  template <int Bytes, Floating K>
  TYPESHARD_INLINE static void run(const RowPass<K>* pass) {
    constexpr int w = Bytes / bytes_of<Wide<K>>;
    const RowPass<K> p = *pass;
    for (Index d = 0; d < p.length; d += Index{pass_vectors} * w) {
      Vec<Wide<K>, w> sums[pass_rows * pass_vectors];
      TYPESHARD_UNROLL
      for (auto& sum : sums) sum = Vec<Wide<K>, w>{};
      for (Index j = 0; j < p.count; ++j) {
        const K* value = p.stored + j * p.stored_ld + d;
        prefetch_range(value, bytes_ahead, Index{pass_vectors} * w * bytes_of<K>);
        TYPESHARD_UNROLL
        for (int v = 0; v < pass_vectors; ++v) {
          const auto part = load<w>(value + v * w);
          TYPESHARD_UNROLL
          for (int r = 0; r < pass_rows; ++r) sums[r * pass_vectors + v] += part * p.scores[r * p.score_ld + j];
        }
      }
      TYPESHARD_UNROLL
      for (int i = 0; i < pass_rows * pass_vectors; ++i) {
        Wide<K>* result = p.rows + i / pass_vectors * p.row_ld + d + i % pass_vectors * w;
        store<w>(result, load<w>(result) + sums[i]);
      }
    }
  }
};

template <Floating T, Floating K>
class DecodeAttention {
  using V = Wide<T>;
  static constexpr Index max_rows = 18;
  // Stays in the first-level cache while every row passes over it.
  static constexpr Index chunk_keys = page_tokens;

 public:
  static bool suits(const Attention<T, K>& a, bool accumulates) {
    return a.rows() <= max_rows && !a.mask.is_listed() && a.mod.is_plain() && a.keys > 0 && a.head_dim > 0 &&
           !accumulates;
  }

  static Index max_parts(const AttentionSizes& /*a*/) { return 1; }

  DecodeAttention(const Attention<T, K>& a, std::byte* workspace, Isa isa)
      : a_(a), isa_(isa), workspace_(workspace, cache_line) {}

  Index workspace_bytes() const { return workspace_.bytes(); }

  void run(const HeadPart& at, const AttentionOutput<T>& result) {
    const auto [sequence, head, part, parts] = at;
    prefetch_range(a_.k.at(sequence, 0, head), 0, min(bytes_ahead, a_.keys * a_.head_dim * bytes_of<K>));
    fill_zero(rows_, height_ * row_ld_);
    for (Index r = 0; r < a_.rows(); ++r) {
      copy_block(isa_, 1, a_.head_dim, a_.q + a_.row_index(sequence, head, r) * a_.head_dim, 0, rows_ + r * row_ld_, 0);
      scale(r, a_.head_dim, static_cast<V>(a_.scale));
    }
    pass_over<ScoreKeys>(a_.k, sequence, head, a_.head_dim);

    prefetch_range(a_.v.at(sequence, 0, head), 0, min(bytes_ahead, a_.keys * a_.value_dim * bytes_of<K>));
    Exponentials<V> stats[max_rows];
    for (Index r = 0; r < a_.rows(); ++r) {
      V* scores = scores_ + r * score_ld_;
      const Interval seen = a_.mask.seen_by(sequence, r / a_.group);
      const Index first = a_.mask.first_key, last = first + a_.keys - 1;
      for (Index j = first; j < seen.first && j <= last; ++j) scores[j - first] = lowest<V>;
      for (Index j = max(min(seen.last, last) + 1 - first, 0); j < score_ld_; ++j) scores[j] = lowest<V>;
      stats[r] = dispatch_on<SoftmaxRow>(isa_, score_ld_, scores);
    }
    fill_zero(rows_, height_ * row_ld_);
    pass_over<SumValues>(a_.v, sequence, head, a_.value_dim);
    for (Index r = 0; r < a_.rows(); ++r) finish(r, stats[r], a_.row_index(sequence, head, r), result);
  }

 private:
  void scale(Index row, Index length, V factor) const {
    dispatch_on<ScaleRow>(isa_, length, rows_ + row * row_ld_, factor);
  }

  // Vectors whose length is no multiple of the register tile go through a copy that is padded with zeros.
  template <class Kernel>
  void pass_over(const Heads<const K>& stored, Index sequence, Index head, Index length) const {
    const Index padded = round_up(length, pass_vectors * vector_bytes(isa_) / bytes_of<V>);
    if (padded != length) fill_zero(chunk_, min(chunk_keys, a_.keys) * padded);
    for (Index key = 0; key < a_.keys; key += chunk_keys) {
      const Index count = min(chunk_keys, a_.keys - key);
      RowPass<K> pass{count,         padded,   stored.at(sequence, key, head), stored.token_stride, rows_, row_ld_,
                      scores_ + key, score_ld_};
      if (padded != length) {
        copy_block(isa_, count, length, pass.stored, pass.stored_ld, chunk_, padded);
        pass.stored = chunk_;
        pass.stored_ld = padded;
      }
      for (Index r = 0; r < height_; r += pass_rows) {
        pass.rows = rows_ + r * row_ld_;
        pass.scores = scores_ + r * score_ld_ + key;
        dispatch_on<Kernel>(isa_, &std::as_const(pass));
      }
    }
  }

  void finish(Index r, const Exponentials<V>& total, Index row_index, const AttentionOutput<T>& result) const {
    const auto [row_max, sum] = total;
    scale(r, a_.value_dim, sum == 0 ? 0 : 1 / sum);
    if (result.out != nullptr) {
      copy_block<V>(isa_, 1, a_.value_dim, rows_ + r * row_ld_, 0, result.out + row_index * a_.value_dim, 0);
    } else {
      copy_block<V>(isa_, 1, a_.value_dim, rows_ + r * row_ld_, 0, result.out_accum + row_index * a_.value_dim, 0);
    }
    if (result.lse != nullptr) result.lse[row_index] = static_cast<V>(row_max + __builtin_log(sum));
  }

  const Attention<T, K>& a_;
  Isa isa_;
  WorkspaceAllocator workspace_;
  // The rows, padded with zeros to whole register tiles.
  Index height_ = round_up(a_.rows(), pass_rows);
  Index row_ld_ = strip_stride<V>(max(a_.head_dim, a_.value_dim));
  Index score_ld_ = round_up(a_.keys, line_of<V>);
  // The queries, and then the outputs.
  V* rows_ = workspace_.take<V>(height_ * row_ld_);
  K* chunk_ = reinterpret_cast<K*>(workspace_.take<V>(chunk_keys * row_ld_));
  V* scores_ = workspace_.take<V>(height_ * score_ld_);
};

}  // namespace typeshard::detail::cpu::attention
