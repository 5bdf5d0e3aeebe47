// Copies and transposes blocks of a matrix into the layout and the type that the product's kernels read.
#pragma once

#include <utility>

#include "typeshard/backend/cpu/gemm_problem.hpp"
#include "typeshard/backend/cpu/simd.hpp"
#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"

namespace typeshard::detail::cpu {

// Sees `a` and `b` as rows of 2 x 2 matrices whose entries are runs of `Run` lanes, and transposes each.
template <int Run, Vector V, int... Lane>
TYPESHARD_INLINE void exchange_runs(V& a, V& b, std::integer_sequence<int, Lane...> /*lanes*/) {
  // Not __builtin_shufflevector, in whose arguments nvcc loses a pack expansion.
#ifdef __clang__
  const V upper{((Lane & Run) != 0 ? b[Lane ^ Run] : a[Lane])...};
  b = V{((Lane & Run) != 0 ? b[Lane] : a[Lane ^ Run])...};
#else
  using Picks = decltype(a < b);
  const V upper = __builtin_shuffle(a, b, Picks{((Lane & Run) != 0 ? lanes<V> + Lane - Run : Lane)...});
  b = __builtin_shuffle(a, b, Picks{((Lane & Run) != 0 ? lanes<V> + Lane : Lane + Run)...});
#endif
  a = upper;
}

template <int Run, Vector V, int W>
TYPESHARD_INLINE void transpose_square(V (&rows)[W]) {
  TYPESHARD_UNROLL
  for (int pair = 0; pair < W / 2; ++pair) {
    const int i = pair + (pair & -Run);
    exchange_runs<Run>(rows[i], rows[i + Run], std::make_integer_sequence<int, W>{});
  }
  if constexpr (Run > 1) transpose_square<Run / 2>(rows);
}

// Transposes the whole squares of a block; `rows` and `columns` are multiples of the vector width.
struct TransposeSquares {
  template <int Bytes, Element T>
  TYPESHARD_INLINE static void run(Index rows, Index columns, const T* from, Index from_ld, Wide<T>* to, Index to_ld) {
    constexpr int width = Bytes / bytes_of<Wide<T>>;
    for (Index i = 0; i < rows; i += width) {
      for (Index j = 0; j < columns; j += width) {
        Vec<Wide<T>, width> square[width];
        const T* in = from + i * from_ld + j;
        TYPESHARD_UNROLL
        for (int r = 0; r < width; ++r) square[r] = load<width>(in + r * from_ld);
        transpose_square<width / 2>(square);
        Wide<T>* out = to + j * to_ld + i;
        TYPESHARD_UNROLL
        for (int r = 0; r < width; ++r) store<width>(out + r * to_ld, square[r]);
      }
    }
  }
};

// to(j, i) = from(i, j), widened.
template <Element T>
void transpose_block(Isa isa, Index rows, Index columns, const T* from, Index from_ld, Wide<T>* to, Index to_ld) {
  const Index width = vector_bytes(isa) / bytes_of<Wide<T>>;
  const Index whole_rows = rows & -width;
  const Index whole_columns = columns & -width;
  dispatch_on<TransposeSquares>(isa, whole_rows, whole_columns, from, from_ld, to, to_ld);
  for (Index i = 0; i < rows; ++i) {
    for (Index j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      // A float here may be a pair of bf16.
      T value;
      __builtin_memcpy(static_cast<void*>(&value), static_cast<const void*>(from + i * from_ld + j), sizeof value);
      to[j * to_ld + i] = value;
    }
  }
}

struct ConvertRows {
  template <int Bytes, Element From, Element To>
  TYPESHARD_INLINE static void run(Index rows, Index columns, const From* from, Index from_ld, To* to, Index to_ld) {
    constexpr int width = Bytes / bytes_of<Wide<From>>;
    for (Index i = 0; i < rows; ++i) {
      const From* in = from + i * from_ld;
      To* out = to + i * to_ld;
      Index j = 0;
      for (; j + width <= columns; j += width) store<width>(out + j, load<width>(in + j));
      for (; j < columns; ++j) out[j] = convert<To>(in[j]);
    }
  }
};

// to(i, j) = from(i, j), converted.
template <Element From, Element To>
[[gnu::noinline]] void copy_block(Isa isa, Index rows, Index columns, const From* from, Index from_ld, To* to,
                                  Index to_ld) {
  if constexpr (std::same_as<From, To>) {
    for (Index i = 0; i < rows; ++i)
      __builtin_memcpy(to + i * to_ld, from + i * from_ld, to_size(columns) * sizeof(To));
  } else {
    dispatch_on<ConvertRows>(isa, rows, columns, from, from_ld, to, to_ld);
  }
}

// Splits rows into panels of `rows` x the panel width, of which `columns` is a multiple. A few rows at a time keep
// both the reads and the writes in runs.
struct SplitRows {
  template <int Bytes, Element T>
  TYPESHARD_INLINE static void run(Index rows, Index columns, const T* from, Index from_ld, Wide<T>* to) {
    constexpr int width = Bytes / bytes_of<Wide<T>>;
    constexpr int panel = tile_vectors(Bytes) * width;
    constexpr Index together = 4;
    for (Index top = 0; top < rows; top += together) {
      for (Index j = 0; j < columns; j += panel) {
        for (Index i = top; i < min(top + together, rows); ++i) {
          TYPESHARD_UNROLL
          for (int v = 0; v < panel; v += width) {
            store<width>(to + j * rows + i * panel + v, load<width>(from + i * from_ld + j + v));
          }
        }
      }
    }
  }
};

// Lays out `count` x `depth` elements of an operand, stored in order `From`, in order `To`.
template <Order From, Order To, Element T>
void pack(Isa isa, Index count, Index depth, const T* from, Index from_ld, Wide<T>* to, Index to_ld) {
  const Index rows = From == Order::k_last ? count : depth;
  const Index columns = From == Order::k_last ? depth : count;
  if constexpr (From == To) {
    copy_block(isa, rows, columns, from, from_ld, to, to_ld);
  } else {
    transpose_block(isa, rows, columns, from, from_ld, to, to_ld);
  }
}

template <Element T>
void fill_zero(T* to, Index count) {
  __builtin_memset(static_cast<void*>(to), 0, to_size(count) * sizeof(T));
}

// Starts the sums of `rows` x `columns` elements of C, from (i, j) on. `sums` has `held` rows, `ld` apart.
template <Floating X, Floating W>
void start_sums(Isa isa, const Gemm<X, W>& g, Index i, Index j, Index rows, Index columns, Wide<X>* sums, Index held,
                Index ld) {
  fill_zero(sums, held * ld);
  if (g.bias != nullptr) copy_block(isa, rows, columns, g.bias + j, 0, sums, ld);
  if (g.accumulate) copy_block(isa, rows, columns, static_cast<const X*>(g.c + i * g.ldc + j), g.ldc, sums, ld);
}

}  // namespace typeshard::detail::cpu
