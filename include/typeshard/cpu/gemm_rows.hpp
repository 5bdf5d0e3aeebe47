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
constexpr int dot_rows(int bytes) { return vector_registers(bytes) == 32 ? 4 : 3; }

// sums(r, c) += the dot product of a's row r and b[c], over `depth`, a positive multiple of the vector width.
template <Floating W>
struct Dots {
  Index depth;
  const Wide<W>* a;
  Index lda;
  const W* b[dot_columns];
  Wide<W>* sums;
  Index sums_ld;
  // What to prefetch, and how many bytes of it for each vector along k.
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

// Takes `MostRows` rows, or as many as the registers hold.
template <int MostRows>
struct MultiplyDots {
  template <int Bytes, Floating W>
  TYPESHARD_INLINE static void run(const Dots<W>* dots) {
    constexpr int width = Bytes / bytes_of<Wide<W>>;
    constexpr int rows = lesser(MostRows, dot_rows(Bytes));
    constexpr int lines = ceil_div(bytes_of<W> * width * dot_columns, cache_line);
    using V = Vec<Wide<W>, width>;
    V sums[rows][dot_columns];
    TYPESHARD_UNROLL
    for (int i = 0; i < rows * dot_columns; ++i) sums[i / dot_columns][i % dot_columns] = V{};
    const char* ahead = dots->ahead;
    Index p = 0;
    do {
      TYPESHARD_UNROLL
      for (int line = 0; line < lines; ++line) __builtin_prefetch(ahead + line * cache_line, 0, 2);
      ahead += dots->ahead_step;
      V a[rows];
      TYPESHARD_UNROLL
      for (int r = 0; r < rows; ++r) a[r] = load<width>(dots->a + r * dots->lda + p);
      TYPESHARD_UNROLL
      for (int c = 0; c < dot_columns; ++c) {
        const V b = load<width>(dots->b[c] + p);
        TYPESHARD_UNROLL
        for (int r = 0; r < rows; ++r) sums[r][c] += a[r] * b;
      }
      p += width;
    } while (p < dots->depth);
    TYPESHARD_UNROLL
    for (int r = 0; r < rows; ++r) add_lane_sums(dots->sums + r * dots->sums_ld, sums[r]);
  }
};

// For a B of [n, k]: each element of C is a dot product, with vectors along k.
template <Order A, Floating X, Floating W>
class DotProduct {
  using T = Wide<X>;
  static constexpr Index block_columns = 64;

 public:
  // Beyond these sizes, adding up the lanes and reading A again for each group of columns cost more than packing B.
  static bool suits(const Gemm<X, W>& g, Isa isa) {
    if (g.m <= 8) return g.k >= 64;
    return g.m <= (isa == Isa::avx512 ? 16 : 48) && g.k >= 16 * g.m && g.m * g.k <= 65536;
  }

  // The kernel that takes four rows may be given three, so there is one to spare.
  explicit DotProduct(const Gemm<X, W>& g) : g_(g), rows_(g.m + 1), lda_(padded_stride<T>(g.k)) {}

  [[nodiscard]] Index scratch_elements() const { return rows_ * (lda_ + block_columns); }

  void run(Isa isa, T* scratch) const {
    const Index width = vector_bytes(isa) / bytes_of<T>;
    const Index whole = g_.k & -width;
    T* sums = scratch + rows_ * lda_;
    fill_zero(scratch, rows_ * lda_);
    pack<A, Order::k_last>(isa, g_.m, g_.k, g_.a, g_.lda, scratch, lda_);
    W tails[dot_columns * line_of<T>]{};
    for (Index j = 0; j < g_.n; j += block_columns) {
      const Index columns = lesser(block_columns, g_.n - j);
      start_sums(isa, rows_, columns, g_.bias, j, sums, block_columns);
      for (Index c = 0; c < columns; c += dot_columns) {
        const W* b = g_.b + (j + c) * g_.ldb;
        const Index count = lesser(dot_columns, columns - c);
        const bool looks_ahead = g_.ldb == g_.k && j + c + 2 * dot_columns < g_.n;
        multiply(isa, scratch, whole, b, g_.ldb, count, sums + c, looks_ahead);
        if (whole == g_.k) continue;
        copy_block(isa, count, g_.k - whole, b + whole, g_.ldb, tails, width);
        multiply(isa, scratch + whole, width, tails, width, count, sums + c, false);
      }
      copy_block(isa, g_.m, columns, sums, block_columns, g_.c + j, g_.ldc);
    }
  }

 private:
  // Passes all of A over `count` rows of B. The passes share the prefetching of the rows that follow.
  [[gnu::noinline]] void multiply(Isa isa, const T* a, Index depth, const W* b, Index ldb, Index count, T* sums,
                                  bool looks_ahead) const {
    const Index rows = dot_rows(vector_bytes(isa));
    const Index width = vector_bytes(isa) / bytes_of<T>;
    const Index share = looks_ahead ? dot_columns * bytes_of<W> * width / ceil_div(g_.m, rows) : 0;
    Dots<W> dots{depth, a, lda_, {}, sums, block_columns, nullptr, share};
    for (Index c = 0; c < dot_columns; ++c) dots.b[c] = b + lesser(c, count - 1) * ldb;
    dots.ahead = reinterpret_cast<const char*>(looks_ahead ? b + dot_columns * ldb : b);
    for (Index r = 0; r < g_.m; r += rows) {
      dots.a = a + r * lda_;
      dots.sums = sums + r * block_columns;
      if (g_.m - r == 1) {
        dispatch_on<MultiplyDots<1>>(isa, &std::as_const(dots));
      } else if (g_.m - r == 2) {
        dispatch_on<MultiplyDots<2>>(isa, &std::as_const(dots));
      } else {
        dispatch_on<MultiplyDots<4>>(isa, &std::as_const(dots));
      }
      dots.ahead += share * (depth / width);
    }
  }

  const Gemm<X, W>& g_;
  Index rows_;
  Index lda_;
};

// sums(r, :) += a(r, p) * b(p, :), for each p below `Depth`. The `Depth` rows of B that are `ahead` are prefetched.
template <int Depth>
struct AddScaledRows {
  template <int Bytes, Floating W>
  TYPESHARD_INLINE static void run(Index rows, Index columns, const Wide<W>* a, Index lda, const W* b, const W* ahead,
                                   Index ldb, Wide<W>* sums, Index sums_ld) {
    constexpr int width = Bytes / bytes_of<Wide<W>>;
    using V = Vec<Wide<W>, width>;
    Index j = 0;
    for (; j + width <= columns; j += width) {
      V weights[Depth];
      TYPESHARD_UNROLL
      for (int p = 0; p < Depth; ++p) {
        weights[p] = load<width>(b + p * ldb + j);
        __builtin_prefetch(ahead + p * ldb + j, 0, 2);
      }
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
      start_sums(isa, g_.m, columns, g_.bias, j, sums, sums_ld_);
      for (Index p = 0; p < g_.k;) {
        const T* a = scratch + p;
        const W* b = g_.b + p * g_.ldb + j;
        if (p + depth <= g_.k) {
          p += depth;
          const W* ahead = p + depth <= g_.k ? b + depth * g_.ldb : b;
          dispatch_on<AddScaledRows<depth>>(isa, g_.m, columns, a, lda_, b, ahead, g_.ldb, sums, sums_ld_);
        } else {
          ++p;
          dispatch_on<AddScaledRows<1>>(isa, g_.m, columns, a, lda_, b, b, g_.ldb, sums, sums_ld_);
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
