// Attention of a few queries, as in decoding: it reads a KV head from memory once for all of them, in its own type.
// Every sum is in the order of cpu_blocked.hpp, with tiles that count from position 0, so a token gets the same bits
// whether it is decoded or read in a prompt.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/attention/arguments.hpp"
#include "typeshard/attention/cpu_tiles.hpp"

namespace typeshard::detail::cpu::attention {

// The register tile of a pass over the keys or values has three rows or four, whichever pads the queries less, by at
// most so many vectors of sums.
inline constexpr int pass_vectors = 4;

// out [Rows, columns] = a [Rows, depth] times b [depth, columns], as one chain of multiply-adds for each
// element, which starts from `out` if it `continues`. `columns` is a multiple of the register tile.
template <Floating K>
struct RowPass {
  Index depth, columns;
  const Wide<K>* a;
  Index lda;
  const K* b;
  Index ldb;
  Wide<K>* out;
  Index out_ld;
  bool continues;
  // Each step along the depth prefetches so many bytes.
  const void* ahead;
  Index ahead_bytes;
};

template <int Rows, Index MostColumns>
struct MultiplyRows {
  template <int Bytes, Floating K>
  TYPESHARD_INLINE static void run(const RowPass<K>* pass) {
    constexpr int w = Bytes / bytes_of<Wide<K>>;
    // Three rows of them leave just enough of sixteen registers for the operands.
    constexpr int most = Rows > 3 && vector_registers(Bytes) == 16 ? pass_vectors / 2 : pass_vectors;
    constexpr int vectors = MostColumns / w < most ? MostColumns / w : most;
    const RowPass<K> p = *pass;
    for (Index j = 0; j < p.columns; j += Index{vectors} * w) {
      const auto out = [&](int i)
                           TYPESHARD_KERNEL_LAMBDA { return p.out + i / vectors * p.out_ld + j + i % vectors * w; };
      Vec<Wide<K>, w> sums[Rows * vectors];
      TYPESHARD_UNROLL
      for (int i = 0; i < Rows * vectors; ++i) sums[i] = p.continues ? load<w>(out(i)) : Vec<Wide<K>, w>{};
      for (Index d = 0; d < p.depth; ++d) {
        if (j == 0) prefetch_range(p.ahead, d * p.ahead_bytes, p.ahead_bytes);
        TYPESHARD_UNROLL
        for (int v = 0; v < vectors; ++v) {
          const auto part = load<w>(p.b + d * p.ldb + j + v * w);
          TYPESHARD_UNROLL
          for (int r = 0; r < Rows; ++r) sums[r * vectors + v] += part * p.a[r * p.lda + d];
        }
      }
      TYPESHARD_UNROLL
      for (int i = 0; i < Rows * vectors; ++i) store<w>(out(i), sums[i]);
    }
  }
};

// `OnlineSoftmax` for `Rows` queries whose scores lie in rows, on one tile. Writes each one's factor for its
// output so far.
template <int Rows>
struct SoftmaxRows {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(T* scores, Index ld, T* maxima, T* sums, T* rescales) {
    constexpr int w = Bytes / bytes_of<T>;
    for (Index r = 0; r < Rows; ++r) {
      auto row_max = broadcast<w>(maxima[r]);
      for (Index j = r * ld; j < r * ld + tile_keys; j += w)
        row_max = load<w>(scores + j) > row_max ? load<w>(scores + j) : row_max;
      const T before = std::exchange(maxima[r], horizontal_max(row_max));
      const auto shift = shift_for(broadcast<w>(maxima[r]));
      for (Index j = r * ld; j < r * ld + tile_keys; j += w)
        store<w>(scores + j, exp_or_zero(load<w>(scores + j) - shift));
      rescales[r] = exp_or_zero(before - shift)[0];
    }
    T own[Rows] = {};
    for (Index j = 0; j < tile_keys; ++j) {
      TYPESHARD_UNROLL
      for (Index r = 0; r < Rows; ++r) own[r] += scores[r * ld + j];
    }
    for (Index r = 0; r < Rows; ++r) sums[r] = (broadcast<w>(sums[r]) * rescales[r] + own[r])[0];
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

struct AddRow {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(Index length, T* row, const T* addend) {
    constexpr int w = Bytes / bytes_of<T>;
    for (Index d = 0; d < length; d += w) store<w>(row + d, load<w>(row + d) + load<w>(addend + d));
  }
};

template <Floating T, Floating K>
class DecodeAttention {
  using V = Wide<T>;
  static constexpr Index max_rows = 18;
  // Stays in the first-level cache while every row passes over it.
  static constexpr Index chunk_keys = page_tokens;
  // The processor's own prefetcher stops at each page.
  static constexpr Index chunks_ahead = 2;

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
    for (Index key = -chunks_ahead * chunk_keys; key < 0; key += chunk_keys) {
      prefetch_range(chunk_ahead(sequence, head, key), 0, min(chunk_keys, a_.keys) * a_.head_dim * bytes_of<K>);
    }
    fill_zero(rows_, height_ * row_ld_);
    for (Index r = 0; r < a_.rows(); ++r) {
      copy_block(isa_, 1, a_.head_dim, a_.q + a_.row_index(sequence, head, r) * a_.head_dim, 0, rows_ + r * row_ld_, 0);
      scale(r, a_.head_dim, static_cast<V>(a_.scale));
    }
    score(sequence, head);

    fill_zero(rows_, height_ * row_ld_);
    if (padded_ != a_.value_dim) fill_zero(padded_chunk_, chunk_keys * padded_);
    V maxima[max_rows], sums[max_rows] = {}, rescales[max_rows];
    for (V& row_max : maxima) row_max = lowest<V>;
    for (Index tile = 0; tile < lead_ + a_.keys; tile += tile_keys) {
      for (Index r = 0; r < height_; r += pass_rows_) {
        dispatch_rows<SoftmaxRows<3>, SoftmaxRows<4>>(scores_ + r * score_ld_ + tile, score_ld_, maxima + r, sums + r,
                                                      rescales + r);
      }
      sum_values(sequence, head, max(tile - lead_, 0), min(tile + tile_keys - lead_, a_.keys));
      for (Index r = 0; r < a_.rows(); ++r) {
        scale(r, a_.value_dim, rescales[r]);
        dispatch_on<AddRow>(isa_, a_.value_dim, rows_ + r * row_ld_, static_cast<const V*>(terms_ + r * row_ld_));
      }
    }
    for (Index r = 0; r < a_.rows(); ++r) finish(r, maxima[r], sums[r], a_.row_index(sequence, head, r), result);
  }

 private:
  template <class ForThree, class ForFour, class... Args>
  void dispatch_rows(Args... args) const {
    pass_rows_ == 3 ? dispatch_on<ForThree>(isa_, args...) : dispatch_on<ForFour>(isa_, args...);
  }

  template <Index MostColumns, Floating B>
  void multiply(const RowPass<B>& pass) const {
    dispatch_rows<MultiplyRows<3, MostColumns>, MultiplyRows<4, MostColumns>>(&pass);
  }

  void scale(Index row, Index length, V factor) const {
    dispatch_on<ScaleRow>(isa_, length, rows_ + row * row_ld_, factor);
  }

  // What to prefetch at this point of the keys and then the values, which count on from a whole number of chunks.
  const K* chunk_ahead(Index sequence, Index head, Index at) const {
    const Index later = at + chunks_ahead * chunk_keys, value = later - round_up(a_.keys, chunk_keys);
    return value < 0 ? a_.k.at(sequence, later, head) : a_.v.at(sequence, min(value, a_.keys - 1), head);
  }

  // Each score has a lane, so a chunk of keys is transposed first.
  void score(Index sequence, Index head) const {
    for (Index key = 0; key < a_.keys; key += chunk_keys) {
      const K* keys = a_.k.at(sequence, key, head);
      Index ld = a_.k.token_stride;
      if (const Index count = a_.keys - key; count < chunk_keys) {
        fill_zero(padded_chunk_, chunk_keys * a_.head_dim);
        copy_block(isa_, count, a_.head_dim, keys, ld, padded_chunk_, a_.head_dim);
        keys = padded_chunk_;
        ld = a_.head_dim;
      }
      transpose_block(isa_, chunk_keys, a_.head_dim, keys, ld, transposed_, chunk_keys);
      const K* next = chunk_ahead(sequence, head, key);
      for (Index r = 0; r < height_; r += pass_rows_) {
        const RowPass<V> pass{a_.head_dim,
                              chunk_keys,
                              rows_ + r * row_ld_,
                              row_ld_,
                              transposed_,
                              chunk_keys,
                              scores_ + r * score_ld_ + lead_ + key,
                              score_ld_,
                              false,
                              next,
                              r == 0 ? chunk_keys * bytes_of<K> : 0};
        multiply<chunk_keys>(pass);
      }
    }
    for (Index r = 0; r < height_; ++r) {
      V* scores = scores_ + r * score_ld_;
      const Interval seen = a_.mask.seen_by(sequence, r / a_.group);
      const Index first = a_.mask.first_key, last = first + a_.keys - 1, origin = first - lead_;
      for (Index j = origin; j < max(seen.first, first) && j <= last; ++j) scores[j - origin] = lowest<V>;
      for (Index j = max(min(seen.last, last) + 1 - origin, 0); j < score_ld_; ++j) scores[j] = lowest<V>;
    }
  }

  // Into `terms_`, over keys [first, end). Values whose length is no multiple of the register tile go through a copy
  // that is padded with zeros.
  void sum_values(Index sequence, Index head, Index first, Index end) const {
    for (Index key = first, count = 0; key < end; key += count) {
      count = min(end - key, chunk_keys - key % chunk_keys);
      const K* values = a_.v.at(sequence, key, head);
      RowPass<K> pass{count,
                      padded_,
                      nullptr,
                      score_ld_,
                      values,
                      a_.v.token_stride,
                      nullptr,
                      row_ld_,
                      key != first,
                      nullptr,
                      a_.value_dim * bytes_of<K>};
      pass.ahead = chunk_ahead(sequence, head, round_up(a_.keys, chunk_keys) + key);
      if (padded_ != a_.value_dim) {
        pass.b = padded_chunk_;
        pass.ldb = padded_;
        copy_block(isa_, count, a_.value_dim, values, a_.v.token_stride, padded_chunk_, padded_);
      }
      for (Index r = 0; r < height_; r += pass_rows_, pass.ahead_bytes = 0) {
        pass.a = scores_ + r * score_ld_ + lead_ + key;
        pass.out = terms_ + r * row_ld_;
        multiply<widest_panel<V>>(pass);
      }
    }
  }

  void finish(Index r, V row_max, V sum, Index row_index, const AttentionOutput<T>& result) const {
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
  Index pass_rows_ = round_up(a_.rows(), 4) <= round_up(a_.rows(), 3) ? 4 : 3;
  Index height_ = round_up(a_.rows(), pass_rows_);
  Index row_ld_ = strip_stride<V>(max(a_.head_dim, a_.value_dim));
  Index padded_ = round_up(a_.value_dim, pass_vectors* vector_bytes(isa_) / bytes_of<V>);
  // The first tile starts so many keys before the first key. A chunk's scores may end after the last.
  Index lead_ = a_.mask.first_key % tile_keys;
  Index score_ld_ = round_up(lead_ + round_up(a_.keys, chunk_keys), tile_keys);
  // The queries, and then the outputs.
  V* rows_ = workspace_.take<V>(height_ * row_ld_);
  V* terms_ = workspace_.take<V>(height_ * row_ld_);
  V* transposed_ = workspace_.take<V>(chunk_keys * a_.head_dim);
  K* padded_chunk_ = workspace_.take<K>(chunk_keys * row_ld_);
  V* scores_ = workspace_.take<V>(height_ * score_ld_);
};

}  // namespace typeshard::detail::cpu::attention
