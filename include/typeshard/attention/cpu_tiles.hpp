// The vector kernels of attention. They work on padded workspace matrices, so none has a short last vector.
#pragma once

#include "typeshard/attention/scores.hpp"
#include "typeshard/backend/cpu/gemm_pack.hpp"
#include "typeshard/backend/cpu/math.hpp"

namespace typeshard::detail::cpu::attention {

// Holds whole strips of any instruction set. A strip is as wide as a panel of the GEMM.
template <Floating T>
constexpr Index strip_stride(Index columns) {
  return padded_stride<T>(round_up(columns, widest_panel<T>));
}

TYPESHARD_INLINE void prefetch_range(const void* base, Index offset, Index bytes) {
  for (Index at = 0; at < bytes; at += cache_line) prefetch(base, offset + at);
}

// A step of the online softmax takes so many keys. It is a multiple of every vector's width.
inline constexpr Index tile_keys = 96;

// Part `part` of `parts` of one KV head's queries.
struct HeadPart {
  Index sequence, head;
  Index part, parts;
};

// c [rows, columns] = a [rows, depth] times b [depth, columns], or c += that. Columns are rounded up to whole strips.
// `a` is read an element at a time, so it may lie either way round, and keys and values are never transposed.
template <Floating T>
struct StripProduct {
  Index rows, columns, depth;
  const T* a;
  Index a_row_stride, a_depth_stride;
  const T* b;
  Index ldb;
  T* c;
  Index ldc;
  bool adds;
};

struct MultiplyStrips {
  static constexpr int height = 6;

  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const StripProduct<T>* product) {
    constexpr int w = Bytes / bytes_of<T>;
    const StripProduct<T> p = *product;
    for (Index j = 0; j < p.columns; j += Index{tile_vectors(Bytes)} * w) {
      for (Index i = 0; i < p.rows; i += height) tile<w, tile_vectors(Bytes)>(p, i, j);
    }
  }

  // Rows past the last repeat it, and are not stored.
  template <int W, int Vectors, Floating T>
  TYPESHARD_INLINE static void tile(const StripProduct<T>& p, Index i, Index j) {
    Vec<T, W> sums[height][Vectors];
    const T* a[height];
    TYPESHARD_UNROLL
    for (int r = 0; r < height; ++r) {
      a[r] = p.a + min(i + r, p.rows - 1) * p.a_row_stride;
      TYPESHARD_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = Vec<T, W>{};
    }
    for (Index left = p.depth, in_a = 0, in_b = j; left > 0; --left, in_a += p.a_depth_stride, in_b += p.ldb) {
      Vec<T, W> b[Vectors];
      TYPESHARD_UNROLL
      for (int v = 0; v < Vectors; ++v) b[v] = load<W>(p.b + in_b + v * W);
      TYPESHARD_UNROLL
      for (int r = 0; r < height; ++r) {
        TYPESHARD_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] += b[v] * a[r][in_a];
      }
    }
    TYPESHARD_UNROLL
    for (int r = 0; r < height; ++r) {
      if (i + r >= p.rows) break;
      T* c = p.c + (i + r) * p.ldc + j;
      TYPESHARD_UNROLL
      for (int v = 0; v < Vectors; ++v) store<W>(c + v * W, p.adds ? sums[r][v] + load<W>(c + v * W) : sums[r][v]);
    }
  }
};

template <Floating T>
[[gnu::noinline]] void multiply_strips(Isa isa, const StripProduct<T>& product) {
  dispatch_on<MultiplyStrips>(isa, &product);
}

// e^x for x up to about 0. What is too small to change a sum of at least 1 is 0, since subnormal products are slow.
template <Vector V>
TYPESHARD_INLINE V exp_or_zero(const V& x) {
  if constexpr (FloatVector<V>) {
    IntsOf<V> power;
    const V fraction = split_exp(x, power);
    const V scale = power_of_two<V>(power);
    return x < -70.0F ? V{} : fraction * scale + scale;
  } else {
    return math::exp(x);
  }
}

// What to subtract from scores whose largest is `row_max`: -inf less -inf would be NaN.
template <Vector V>
TYPESHARD_INLINE V shift_for(const V& row_max) {
  return row_max == lowest<Lane<V>> ? V{} : row_max;
}

// Scores are stored [keys, queries], so that each query has a lane and no step of the softmax crosses lanes.
template <Floating T>
struct ScoreTile {
  Index keys, queries;
  T* scores;
  Index ld;
};

// A step of the online softmax: turns scores into exp(score - max) with each query's new max, and rescales its sum and
// its output so far. NaN stays out of the max, and shows in the sum.
struct OnlineSoftmax {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const ScoreTile<T>* tile, T* maxima, T* sums, T* results, Index value_dim) {
    constexpr int w = Bytes / bytes_of<T>;
    const ScoreTile<T> t = *tile;
    for (Index i = 0; i < t.queries; i += w) {
      const auto before = load<w>(maxima + i);
      auto row_max = before;
      for (Index j = 0; j < t.keys; ++j) {
        const auto score = load<w>(t.scores + j * t.ld + i);
        row_max = score > row_max ? score : row_max;
      }
      const auto shift = shift_for(row_max);
      Vec<T, w> sum{};
      for (Index j = 0; j < t.keys; ++j) {
        const auto weight = exp_or_zero(load<w>(t.scores + j * t.ld + i) - shift);
        store<w>(t.scores + j * t.ld + i, weight);
        sum += weight;
      }
      const auto rescale = exp_or_zero(before - shift);
      store<w>(maxima + i, row_max);
      store<w>(sums + i, load<w>(sums + i) * rescale + sum);
      for (Index d = 0; d < value_dim; ++d) store<w>(results + d * t.ld + i, load<w>(results + d * t.ld + i) * rescale);
    }
  }
};

// Turns scores into probabilities, and the probabilities' gradients into those of the scores.
struct SoftmaxBackward {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const ScoreTile<T>* tile, T* gradients, const T* lse, const T* delta) {
    constexpr int w = Bytes / bytes_of<T>;
    const ScoreTile<T> t = *tile;
    for (Index i = 0; i < t.queries; i += w) {
      const auto shift = shift_for(load<w>(lse + i));
      const auto row_delta = load<w>(delta + i);
      for (Index at = i; at < t.keys * t.ld; at += t.ld) {
        const auto probability = exp_or_zero(load<w>(t.scores + at) - shift);
        store<w>(t.scores + at, probability);
        store<w>(gradients + at, probability * (load<w>(gradients + at) - row_delta));
      }
    }
  }
};

// The intervals that the queries of a block see.
struct BlockIntervals {
  static constexpr Index rows = 64;
  Index first[rows], last[rows];
};

// Hides one key from the queries that do not see its position. Compilers vectorise the loop.
struct HideKey {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(T* scores, const BlockIntervals* seen, Index position) {
    for (Index r = 0; r < BlockIntervals::rows; ++r) {
      scores[r] = ((position < seen->first[r]) | (position > seen->last[r])) != 0 ? lowest<T> : scores[r];
    }
  }
};

// Soft-capping. `slopes`, which may be null, gets its derivative.
struct CapScores {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const ScoreTile<T>* tile, T cap, T* slopes) {
    constexpr int w = Bytes / bytes_of<T>;
    const ScoreTile<T> t = *tile;
    for (Index row = 0; row < t.keys * t.ld; row += t.ld) {
      for (Index at = row; at < row + t.queries; at += w) {
        const auto bent = math::tanh(load<w>(t.scores + at) * (1 / cap));
        store<w>(t.scores + at, bent * cap);
        if (slopes != nullptr) store<w>(slopes + at, 1 - bent * bent);
      }
    }
  }
};

// Multiplies each element of a matrix by that of another with the same stride.
struct MultiplyTiles {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const ScoreTile<T>* tile, T* x, const T* factors) {
    constexpr int w = Bytes / bytes_of<T>;
    const ScoreTile<T> t = *tile;
    for (Index row = 0; row < t.keys * t.ld; row += t.ld) {
      for (Index at = row; at < row + t.queries; at += w) store<w>(x + at, load<w>(x + at) * load<w>(factors + at));
    }
  }
};

// Multiplies each column of a matrix by its own factor.
struct ScaleColumns {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(Index rows, Index columns, T* x, Index ld, const T* factors) {
    constexpr int w = Bytes / bytes_of<T>;
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < columns; j += w) store<w>(x + i * ld + j, load<w>(x + i * ld + j) * load<w>(factors + j));
    }
  }
};

}  // namespace typeshard::detail::cpu::attention
