// Products of a few rows with a B of [n, k], which is read where it lies: packing it would cost more than the
// arithmetic.
#pragma once

#include <utility>

#include "typeshard/backend/cpu/gemm_pack.hpp"
#include "typeshard/backend/cpu/gemm_problem.hpp"
#include "typeshard/backend/cpu/simd.hpp"
#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"
#include "typeshard/core/read_ahead.hpp"

namespace typeshard::detail::cpu {

inline constexpr int dot_columns = 4;
inline constexpr Index spare_rows = 3;
constexpr int dot_rows(int bytes) { return vector_registers(bytes) == 32 ? 4 : 3; }

// sums(r, c) += the dot product of row r of A and row c of `b`. `depth` is a positive multiple of the vector width.
// Columns are taken four at a time, so up to three more sums are written.
template <Floating W>
struct Dots {
  Index columns, depth;
  Index lda;
  const W* b;
  Index ldb;
  // Whether the four come one from each quarter, or are neighbours. A core reads four long runs of memory faster than
  // one.
  bool is_spread;
  // How many elements further on B is prefetched.
  Index ahead;
  Index sums_ld;
};

// Neighbouring runs of `a` added up in the even runs of the result, and those of `b` in the odd.
template <int Run, Vector V>
TYPESHARD_INLINE V fold_runs(const V& a, const V& b) {
  V even = a;
  V odd = b;
  exchange_runs<Run>(even, odd, std::make_integer_sequence<int, lanes<V>>{});
  return even + odd;
}

template <Vector V>
TYPESHARD_INLINE void add_quarters(Lane<V>* to, Index stride, const V& v) {
  if constexpr (lanes<V> == 4) {
    if (stride == 1) return store<4>(to, load<4>(to) + v);
    TYPESHARD_UNROLL
    for (int c = 0; c < dot_columns; ++c) to[c * stride] += v[c];
  } else {
    add_quarters(to, stride, half_of<0>(v) + half_of<1>(v));
  }
}

// to[c * stride] += the sum of the lanes of v[c]. Four at once take a third of the instructions.
template <Vector V>
TYPESHARD_INLINE void add_lane_sums(Lane<V>* to, Index stride, const V (&v)[dot_columns]) {
  if constexpr (lanes<V> < 4) {
    for (int c = 0; c < dot_columns; ++c) to[c * stride] += horizontal_sum(v[c]);
  } else {
    add_quarters(to, stride, fold_runs<2>(fold_runs<1>(v[0], v[1]), fold_runs<1>(v[2], v[3])));
  }
}

template <int Bytes, int Rows, Floating W>
TYPESHARD_INLINE void multiply_dots(const Dots<W>& dots, Index rows, const Wide<W>* a, Wide<W>* out) {
  constexpr int width = Bytes / bytes_of<Wide<W>>;
  using V = Vec<Wide<W>, width>;
  // The passes over four rows of B share the prefetching of the next four.
  const Index step = bytes_of<W> * width / ceil_div(rows, Rows);
  const Index apart = dots.is_spread ? ceil_div(dots.columns, dot_columns) : 1;
  const Index pitch = dots.is_spread ? 1 : dot_columns;
  const Index end = dots.is_spread ? apart : dots.columns;
  Index j = 0;
  do {
    const W* b[dot_columns];
    TYPESHARD_UNROLL
    for (int c = 0; c < dot_columns; ++c) b[c] = dots.b + min(j + c * apart, dots.columns - 1) * dots.ldb;
    Index ahead = dots.ahead * bytes_of<W>;
    Index i = 0;
    do {
      V sums[Rows][dot_columns];
      TYPESHARD_UNROLL
      for (int c = 0; c < dot_columns; ++c) {
        TYPESHARD_UNROLL
        for (int r = 0; r < Rows; ++r) sums[r][c] = V{};
      }
      Index p = 0;
      do {
        V x[Rows];
        TYPESHARD_UNROLL
        for (int r = 0; r < Rows; ++r) x[r] = load<width>(a + (i + r) * dots.lda + p);
        TYPESHARD_UNROLL
        for (int c = 0; c < dot_columns; ++c) {
          // With one row and narrow vectors, these instructions would cost more than they hide.
          if constexpr (Rows > 1 || Bytes == 64) prefetch(b[c], ahead);
          const V weights = load<width>(b[c] + p);
          TYPESHARD_UNROLL
          for (int r = 0; r < Rows; ++r) sums[r][c] += x[r] * weights;
        }
        ahead += step;
        p += width;
      } while (p < dots.depth);
      TYPESHARD_UNROLL
      for (int r = 0; r < Rows; ++r) add_lane_sums(out + (i + r) * dots.sums_ld + j, apart, sums[r]);
      i += Rows;
    } while (i < rows);
    j += pitch;
  } while (j < end);
}

// Only the numbers of rows that repay their build time have a kernel of their own; the others compute up to
// `spare_rows` too many.
struct MultiplyDots {
  template <int Bytes, Floating W>
  TYPESHARD_INLINE static void run(const Dots<W>* dots, Index rows, const Wide<W>* a, Wide<W>* sums) {
    if constexpr (Bytes > 16 || vector_registers(Bytes) == 32) {
      if (rows == 1) return multiply_dots<Bytes, 1>(*dots, 1, a, sums);
      if (rows == 2 || (rows == 4 && dot_rows(Bytes) == 3)) return multiply_dots<Bytes, 2>(*dots, rows, a, sums);
    }
    multiply_dots<Bytes, dot_rows(Bytes)>(*dots, rows, a, sums);
  }
};

// Each element of C is a dot product, with vectors along k.
template <Order A, Floating X, Floating W>
class DotProduct {
  using T = Wide<X>;
  static constexpr Index most_rows = 48;
  static constexpr Index most_sums = 8192;
  // Four rows each of A and B of this length stay in the first-level cache, for a B that is passed over again.
  static constexpr Index most_depth = 4096 / bytes_of<T>;
  // The least distance, in bytes, at which a prefetch hides the wait for memory.
  static constexpr Index lead = 2048;
  // Up to so many rows, memory sets the pace.
  static constexpr Index most_spread_rows = 4;

 public:
  static constexpr Sharing sharing{most_rows, dot_columns, 1};

  // Beyond these sizes, adding up the lanes costs more than packing B, or than padding a narrow B to a whole tile.
  static bool suits(const Gemm<X, W>& g, Isa isa) {
    if (g.k < 64) return false;
    const bool few_rows = g.m <= (isa == Isa::avx512 ? 16 : most_rows) && g.k >= 16 * g.m;
    return g.m <= 8 || few_rows || 2 * g.n <= vector_bytes(isa);
  }

  explicit DotProduct(const Gemm<X, W>& g)
      : g_(g),
        held_rows_(min(g.m, most_rows) + spare_rows),
        block_columns_(even_block(g.n, most_sums / held_rows_, dot_columns)),
        lda_(padded_stride<T>(g.k)),
        sums_ld_(padded_stride<T>(block_columns_)) {}

  // A block of A, and its sums.
  [[nodiscard]] Index workspace_elements() const { return held_rows_ * (lda_ + sums_ld_); }

  void run(Isa isa, T* workspace) const {
    for (Index i = 0; i < g_.m; i += most_rows) {
      const Index rows = min(most_rows, g_.m - i);
      T* sums = workspace + (rows + spare_rows) * lda_;
      fill_zero(workspace, (rows + spare_rows) * lda_);
      pack<A, Order::k_last>(isa, rows, g_.k, element_at<A>(g_.a, g_.lda, i, 0), g_.lda, workspace, lda_);
      for (Index j = 0; j < g_.n; j += block_columns_) {
        const Index columns = min(block_columns_, g_.n - j);
        start_sums(isa, g_, i, j, rows, columns, sums, rows + spare_rows, sums_ld_);
        add_whole_vectors(isa, rows, j, columns, workspace, sums);
        add_tails(isa, rows, j, columns, workspace, sums);
        copy_block(isa, rows, columns, sums, sums_ld_, g_.c + i * g_.ldc + j, g_.ldc);
      }
    }
    if (g_.ldb == g_.k) read_ahead.note(g_.b, g_.n * g_.k * bytes_of<W>);
  }

 private:
  void add_whole_vectors(Isa isa, Index rows, Index j, Index columns, const T* a, T* sums) const {
    const Index whole = g_.k & -(vector_bytes(isa) / bytes_of<T>);
    const bool is_one_pass = rows <= dot_rows(vector_bytes(isa));
    const bool is_spread = rows <= most_spread_rows;
    const Index rows_ahead = ceil_div(lead, g_.k * bytes_of<W>) * (is_spread ? 1 : dot_columns);
    const Index ahead = is_one_pass && g_.ldb == g_.k ? lead / bytes_of<W> : rows_ahead * g_.ldb;
    const Index depth = is_one_pass ? whole : most_depth;
    for (Index p = 0; p < whole; p += depth) {
      const W* b = g_.b + j * g_.ldb + p;
      multiply(isa, rows, a + p, sums, {columns, min(depth, whole - p), lda_, b, g_.ldb, is_spread, ahead, sums_ld_});
    }
  }

  // What is left of each row of B is padded with zeros to one more vector.
  void add_tails(Isa isa, Index rows, Index j, Index columns, const T* a, T* sums) const {
    const Index width = vector_bytes(isa) / bytes_of<T>;
    const Index whole = g_.k & -width;
    constexpr Index most = 64;
    alignas(cache_line) W tails[most * line_of<T>];
    for (Index c = 0; c < columns && whole < g_.k; c += most) {
      const Index count = min(most, columns - c);
      fill_zero(tails, count * width);
      copy_block(isa, count, g_.k - whole, g_.b + (j + c) * g_.ldb + whole, g_.ldb, tails, width);
      multiply(isa, rows, a + whole, sums + c, {count, width, lda_, tails, width, false, 0, sums_ld_});
    }
  }

  [[gnu::noinline]] static void multiply(Isa isa, Index rows, const T* a, T* sums, const Dots<W>& dots) {
    dispatch_on<MultiplyDots>(isa, &dots, rows, a, sums);
  }

  const Gemm<X, W>& g_;
  Index held_rows_;
  Index block_columns_;
  Index lda_;
  Index sums_ld_;
};

}  // namespace typeshard::detail::cpu
