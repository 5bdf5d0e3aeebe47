// Products of a few rows with a B that is read once, where it lies: packing it would cost more than the arithmetic.
#pragma once

#include <utility>

#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"
#include "typeshard/cpu/gemm_pack.hpp"
#include "typeshard/cpu/gemm_problem.hpp"
#include "typeshard/cpu/simd.hpp"

namespace typeshard::detail::cpu {

inline constexpr int dot_columns = 4;
inline constexpr Index dot_sums_ld = 64;
inline constexpr Index spare_rows = 2;
constexpr int dot_rows(int bytes) { return vector_registers(bytes) == 32 ? 4 : 3; }

// sums(r, c) += the dot product of row r of A and row c of `b`. `depth` is a positive multiple of the vector width.
// Columns are taken four at a time, so up to three more sums are written.
template <Floating W>
struct Dots {
  Index columns, depth;
  Index lda;
  const W* b;
  Index ldb;
  // The kernel prefetches from `ahead`, and moves it on by this many bytes with each vector along k.
  const char* ahead;
  Index ahead_step;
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
TYPESHARD_INLINE void add_quarters(Lane<V>* to, const V& v) {
  if constexpr (lanes<V> == 4) {
    store<4>(to, load<4>(to) + v);
  } else {
    add_quarters(to, half_of<0>(v) + half_of<1>(v));
  }
}

// to[c] += the sum of the lanes of v[c]. Four at once take a third of the instructions.
template <Vector V>
TYPESHARD_INLINE void add_lane_sums(Lane<V>* to, const V (&v)[dot_columns]) {
  if constexpr (lanes<V> < 4) {
    for (int c = 0; c < dot_columns; ++c) to[c] += horizontal_sum(v[c]);
  } else {
    add_quarters(to, fold_runs<2>(fold_runs<1>(v[0], v[1]), fold_runs<1>(v[2], v[3])));
  }
}

template <int Bytes, int Rows, Floating W>
TYPESHARD_INLINE void multiply_dots(Dots<W>& dots, const Wide<W>* a, Wide<W>* out) {
  constexpr int width = Bytes / bytes_of<Wide<W>>;
  constexpr int lines = ceil_div(bytes_of<W> * width * dot_columns, cache_line);
  using V = Vec<Wide<W>, width>;
  const char* ahead = dots.ahead;
  Index j = 0;
  do {
    V sums[Rows][dot_columns];
    const W* b[dot_columns];
    TYPESHARD_UNROLL
    for (int c = 0; c < dot_columns; ++c) {
      b[c] = dots.b + lesser(j + c, dots.columns - 1) * dots.ldb;
      TYPESHARD_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][c] = V{};
    }
    Index p = 0;
    do {
      TYPESHARD_UNROLL
      for (int line = 0; line < lines; ++line) __builtin_prefetch(ahead + line * cache_line);
      ahead += dots.ahead_step;
      V x[Rows];
      TYPESHARD_UNROLL
      for (int r = 0; r < Rows; ++r) x[r] = load<width>(a + r * dots.lda + p);
      TYPESHARD_UNROLL
      for (int c = 0; c < dot_columns; ++c) {
        const V weights = load<width>(b[c] + p);
        TYPESHARD_UNROLL
        for (int r = 0; r < Rows; ++r) sums[r][c] += x[r] * weights;
      }
      p += width;
    } while (p < dots.depth);
    TYPESHARD_UNROLL
    for (int r = 0; r < Rows; ++r) add_lane_sums(out + r * dot_sums_ld + j, sums[r]);
    j += dot_columns;
  } while (j < dots.columns);
  dots.ahead = ahead;
}

// Takes `rows` rows, or as many as the registers hold. Only the numbers that repay their build time have a kernel of
// their own; the others compute up to `spare_rows` too many.
struct MultiplyDots {
  template <int Bytes, Floating W>
  TYPESHARD_INLINE static void run(Dots<W>* dots, Index rows, const Wide<W>* a, Wide<W>* sums) {
    if constexpr (Bytes > 16 || vector_registers(Bytes) == 32) {
      if (rows == 1) return multiply_dots<Bytes, 1>(*dots, a, sums);
    }
    if constexpr (vector_registers(Bytes) == 32) {
      if (rows == 2) return multiply_dots<Bytes, 2>(*dots, a, sums);
    }
    multiply_dots<Bytes, dot_rows(Bytes)>(*dots, a, sums);
  }
};

// For a B of [n, k]: each element of C is a dot product, with vectors along k.
template <Order A, Floating X, Floating W>
class DotProduct {
  using T = Wide<X>;
  static constexpr Index most_rows = 48;
  static constexpr Index most_columns = dot_sums_ld;
  // Four rows each of A and B of this length stay in the first-level cache.
  static constexpr Index most_depth = 4096 / bytes_of<T>;

 public:
  // Beyond these sizes, adding up the lanes costs more than packing B, or than padding a narrow B to a whole tile.
  static bool suits(const Gemm<X, W>& g, Isa isa) {
    if (g.k < 64) return false;
    const bool few_rows = g.m <= (isa == Isa::avx512 ? 16 : most_rows) && g.k >= 16 * g.m;
    return g.m <= 8 || few_rows || 2 * g.n <= vector_bytes(isa);
  }

  explicit DotProduct(const Gemm<X, W>& g) : g_(g), lda_(padded_stride<T>(g.k)) {}

  // A block of A, and its sums.
  [[nodiscard]] Index scratch_elements() const {
    return (lesser(g_.m, most_rows) + spare_rows) * (lda_ + most_columns);
  }

  void run(Isa isa, T* scratch) const {
    for (Index i = 0; i < g_.m; i += most_rows) {
      const Index rows = lesser(most_rows, g_.m - i);
      T* sums = scratch + (rows + spare_rows) * lda_;
      fill_zero(scratch, (rows + spare_rows) * lda_);
      pack<A, Order::k_last>(isa, rows, g_.k, element_at<A>(g_.a, g_.lda, i, 0), g_.lda, scratch, lda_);
      for (Index j = 0; j < g_.n; j += most_columns) {
        const Index columns = lesser(most_columns, g_.n - j);
        start_sums(isa, g_, i, j, rows, columns, sums, rows + spare_rows, most_columns);
        add_whole_vectors(isa, rows, j, columns, scratch, sums);
        add_tails(isa, rows, j, columns, scratch, sums);
        copy_block(isa, rows, columns, sums, most_columns, g_.c + i * g_.ldc + j, g_.ldc);
      }
    }
  }

 private:
  // Takes B in groups of rows that fit the first-level cache. The passes over one share the prefetching of the next.
  void add_whole_vectors(Isa isa, Index rows, Index j, Index columns, const T* a, T* sums) const {
    const Index width = vector_bytes(isa) / bytes_of<T>;
    const Index whole = g_.k & -width;
    const Index group = dot_columns * greater(1, most_depth / g_.k);
    const Index step = dot_columns * bytes_of<W> * width / ceil_div(rows, dot_rows(vector_bytes(isa)));
    for (Index c = 0; c < columns; c += group) {
      const Index count = lesser(group, columns - c);
      const W* b = g_.b + (j + c) * g_.ldb;
      const bool looks_ahead = g_.ldb == g_.k && j + c + 2 * group + dot_columns <= g_.n;
      const char* ahead = reinterpret_cast<const char*>(looks_ahead ? b + count * g_.ldb : b);
      Dots<W> dots{count, 0, lda_, b, g_.ldb, ahead, looks_ahead ? step : 0};
      for (Index p = 0; p < whole; p += most_depth) {
        dots.depth = lesser(most_depth, whole - p);
        dots.b = b + p;
        multiply(isa, rows, a + p, sums + c, dots);
      }
    }
  }

  // What is left of each row of B is padded with zeros to one more vector.
  void add_tails(Isa isa, Index rows, Index j, Index columns, const T* a, T* sums) const {
    const Index width = vector_bytes(isa) / bytes_of<T>;
    const Index whole = g_.k & -width;
    if (whole == g_.k) return;
    alignas(cache_line) W tails[most_columns * line_of<T>];
    fill_zero(tails, columns * width);
    copy_block(isa, columns, g_.k - whole, g_.b + j * g_.ldb + whole, g_.ldb, tails, width);
    Dots<W> dots{columns, width, lda_, tails, width, reinterpret_cast<const char*>(a), 0};
    multiply(isa, rows, a + whole, sums, dots);
  }

  [[gnu::noinline]] static void multiply(Isa isa, Index rows, const T* a, T* sums, Dots<W>& dots) {
    for (Index r = 0; r < rows; r += dot_rows(vector_bytes(isa))) {
      dispatch_on<MultiplyDots>(isa, &dots, rows - r, a + r * dots.lda, sums + r * dot_sums_ld);
    }
  }

  const Gemm<X, W>& g_;
  Index lda_;
};

// sums(r, :) += a(r, p) * b(p, :), for each p below `Depth`.
template <int Depth>
struct AddScaledRows {
  template <int Bytes, Floating W>
  TYPESHARD_INLINE static void run(Index rows, Index columns, const Wide<W>* a, Index lda, const W* b, Index ldb,
                                   Wide<W>* sums, Index sums_ld) {
    constexpr int width = Bytes / bytes_of<Wide<W>>;
    using V = Vec<Wide<W>, width>;
    Index j = 0;
    for (; j + width <= columns; j += width) {
      V weights[Depth];
      TYPESHARD_UNROLL
      for (int p = 0; p < Depth; ++p) weights[p] = load<width>(b + p * ldb + j);
      for (Index r = 0; r < rows; ++r) {
        V sum = load<width>(sums + r * sums_ld + j);
        TYPESHARD_UNROLL
        for (int p = 0; p < Depth; ++p) sum += weights[p] * a[r * lda + p];
        store<width>(sums + r * sums_ld + j, sum);
      }
    }
    for (; j < columns; ++j) {
      for (Index p = 0; p < Depth; ++p) {
        const Wide<W> weight = b[p * ldb + j];
        for (Index r = 0; r < rows; ++r) sums[r * sums_ld + j] += weight * a[r * lda + p];
      }
    }
  }
};

// For a B of [k, n]: each row of C is a weighted sum of B's rows, with vectors along n.
template <Order A, Floating X, Floating W>
class ScaledRowsProduct {
  using T = Wide<X>;
  static constexpr int depth = 8;

 public:
  static bool suits(const Gemm<X, W>& g, Isa /*isa*/) { return g.m <= 8 && g.n >= 64; }

  // The sums are kept to about the size of the first-level cache.
  explicit ScaledRowsProduct(const Gemm<X, W>& g)
      : g_(g),
        block_columns_(lesser(g.n, Index{8} / g.m * 4096 / bytes_of<T>)),
        lda_(padded_stride<T>(g.k)),
        sums_ld_(padded_stride<T>(block_columns_)) {}

  [[nodiscard]] Index scratch_elements() const { return g_.m * (lda_ + sums_ld_); }

  void run(Isa isa, T* scratch) const {
    T* sums = scratch + g_.m * lda_;
    pack<A, Order::k_last>(isa, g_.m, g_.k, g_.a, g_.lda, scratch, lda_);
    for (Index j = 0; j < g_.n; j += block_columns_) {
      const Index columns = lesser(block_columns_, g_.n - j);
      start_sums(isa, g_, 0, j, g_.m, columns, sums, g_.m, sums_ld_);
      for (Index p = 0; p < g_.k;) {
        const T* a = scratch + p;
        const W* b = g_.b + p * g_.ldb + j;
        if (p + depth <= g_.k) {
          p += depth;
          dispatch_on<AddScaledRows<depth>>(isa, g_.m, columns, a, lda_, b, g_.ldb, sums, sums_ld_);
        } else {
          ++p;
          dispatch_on<AddScaledRows<1>>(isa, g_.m, columns, a, lda_, b, g_.ldb, sums, sums_ld_);
        }
      }
      copy_block(isa, g_.m, columns, sums, sums_ld_, g_.c + j, g_.ldc);
    }
  }

 private:
  const Gemm<X, W>& g_;
  Index block_columns_;
  Index lda_;
  Index sums_ld_;
};

}  // namespace typeshard::detail::cpu
