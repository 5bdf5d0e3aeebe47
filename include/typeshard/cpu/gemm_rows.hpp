// Products of a few rows with a B of [k, n], which is read once, where it lies, and held in registers a tile at a time.
#pragma once

#include <utility>

#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"
#include "typeshard/cpu/gemm_pack.hpp"
#include "typeshard/cpu/gemm_problem.hpp"
#include "typeshard/cpu/simd.hpp"

namespace typeshard::detail::cpu {

// sums(r, :) += a(r, p) * b[p][:], for each p below `tile_rows`. `columns` is a positive multiple of the panel width.
template <Floating W>
struct ScaledRows {
  Index rows, columns;
  const Wide<W>* a;
  Index lda;
  const W* b[tile_rows];
  // At column j, the kernel prefetches a panel's width from b[0] + ahead + r * ahead_ld + j * pace, for each r.
  Index ahead, ahead_ld, pace;
  Wide<W>* sums;
  Index sums_ld;
};

struct AddScaledRows {
  template <int Bytes, Floating W>
  TYPESHARD_INLINE static void run(const ScaledRows<W>* arguments) {
    constexpr int width = Bytes / bytes_of<Wide<W>>;
    constexpr int vectors = tile_vectors(Bytes);
    constexpr int lines = ceil_div(vectors * width, line_of<W>);
    using V = Vec<Wide<W>, width>;
    const ScaledRows<W>& s = *arguments;
    const Index rows = s.rows;
    const Index lda = s.lda;
    const Index sums_ld = s.sums_ld;
    const W* first = s.b[0];
    const Index ahead_ld = s.ahead_ld * bytes_of<W>;
    Index j = 0;
    do {
      V weights[tile_rows][vectors];
      TYPESHARD_UNROLL
      for (int p = 0; p < tile_rows; ++p) {
        TYPESHARD_UNROLL
        for (int v = 0; v < vectors; ++v) weights[p][v] = load<width>(s.b[p] + j + v * width);
      }
      const Wide<W>* a = s.a;
      Wide<W>* out = s.sums + j;
      Index ahead = (s.ahead + j * s.pace) * bytes_of<W>;
      for (Index r = 0; r < greater(rows, tile_rows); ++r) {
        if (r < tile_rows) {
          TYPESHARD_UNROLL
          for (int line = 0; line < lines; ++line) prefetch(first, ahead + line * cache_line);
          ahead += ahead_ld;
          if (r >= rows) continue;
        }
        V sums[vectors];
        TYPESHARD_UNROLL
        for (int v = 0; v < vectors; ++v) sums[v] = load<width>(out + v * width);
        TYPESHARD_UNROLL
        for (int p = 0; p < tile_rows; ++p) {
          TYPESHARD_UNROLL
          for (int v = 0; v < vectors; ++v) sums[v] += weights[p][v] * a[p];
        }
        TYPESHARD_UNROLL
        for (int v = 0; v < vectors; ++v) store<width>(out + v * width, sums[v]);
        a += lda;
        out += sums_ld;
      }
      j += Index{vectors} * width;
    } while (j < s.columns);
  }
};

// Each row of C is a weighted sum of B's rows, with vectors along n.
template <Order A, Floating X, Floating W>
class ScaledRowsProduct {
  using T = Wide<X>;

 public:
  static constexpr Sharing sharing{tile_rows, widest_panel<T>, 1};

  static bool suits(const Gemm<X, W>& g, Isa /*isa*/) { return g.m <= 64 && g.n >= 64; }

  // The sums are kept within the first-level cache.
  explicit ScaledRowsProduct(const Gemm<X, W>& g)
      : g_(g),
        block_columns_(even_block(g.n, (g.m <= 2 ? 8192 : lesser(2048, 32768 / g.m)) / bytes_of<T>, widest_panel<T>)),
        lda_(padded_stride<T>(g.k + tile_rows)),
        sums_ld_(padded_stride<T>(block_columns_)) {}

  // A, the sums, and a row of zeros.
  [[nodiscard]] Index scratch_elements() const { return g_.m * (lda_ + sums_ld_) + sums_ld_; }

  void run(Isa isa, T* scratch) const {
    T* sums = scratch + g_.m * lda_;
    for (Index r = 0; r < g_.m; ++r) fill_zero(scratch + r * lda_ + g_.k, tile_rows);
    pack<A, Order::k_last>(isa, g_.m, g_.k, g_.a, g_.lda, scratch, lda_);
    for (Index j = 0; j < g_.n; j += block_columns_) {
      const Index columns = lesser(block_columns_, g_.n - j);
      start_sums(isa, g_, 0, j, g_.m, columns, sums, g_.m + 1, sums_ld_);
      for (Index p = 0; p < g_.k; p += tile_rows) add_rows(isa, j, columns, p, scratch, sums);
      copy_block(isa, g_.m, columns, sums, sums_ld_, g_.c + j, g_.ldc);
    }
  }

 private:
  // Zeros stand in for the rows past B's last, and pad what is left of each row to one more panel.
  void add_rows(Isa isa, Index j, Index columns, Index p, const T* a, T* sums) const {
    const Index depth = lesser(tile_rows, g_.k - p);
    const Index whole = columns & -panel_width<T>(isa);
    const W* b = g_.b + p * g_.ldb + j;
    const auto* zeros = reinterpret_cast<const W*>(sums + g_.m * sums_ld_);
    ScaledRows<W> s{g_.m, whole, a + p, lda_, {}, tile_rows * g_.ldb, g_.ldb, 1, sums, sums_ld_};
    // With so little arithmetic memory sets the pace, and it is quickest when it is asked for in order.
    if (g_.m <= 2 && columns == g_.ldb) {
      s.ahead_ld = panel_width<T>(isa);
      s.pace = tile_rows;
    }
    for (Index r = 0; r < tile_rows; ++r) s.b[r] = r < depth ? b + r * g_.ldb : zeros;
    if (whole > 0) dispatch_on<AddScaledRows>(isa, &std::as_const(s));
    if (whole == columns) return;
    alignas(cache_line) W tails[tile_rows][widest_panel<T>] = {};
    copy_block(isa, depth, columns - whole, b + whole, g_.ldb, &tails[0][0], widest_panel<T>);
    s = {g_.m, panel_width<T>(isa), a + p, lda_, {}, 0, 0, 0, sums + whole, sums_ld_};
    for (Index r = 0; r < tile_rows; ++r) s.b[r] = tails[r];
    dispatch_on<AddScaledRows>(isa, &std::as_const(s));
  }

  const Gemm<X, W>& g_;
  Index block_columns_;
  Index lda_;
  Index sums_ld_;
};

}  // namespace typeshard::detail::cpu
