// Products of a few rows with a B of [k, n], which is read once, where it lies, and held in registers a tile at a time.
#pragma once

#include <utility>

#include "typeshard/backend/cpu/gemm_pack.hpp"
#include "typeshard/backend/cpu/gemm_problem.hpp"
#include "typeshard/backend/cpu/simd.hpp"
#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"

namespace typeshard::detail::cpu {

// sums(r, :) += a(r, p) * b[p][:], for each p below `tile_rows`. `columns` is a positive multiple of the panel width.
template <Floating W>
struct ScaledRows {
  Index rows, columns;
  const Wide<W>* a;
  Index lda;
  const W* b[tile_rows];
  // How many elements further on each row of B is prefetched.
  Index ahead;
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
    const Index ahead = s.ahead * bytes_of<W>;
    Index j = 0;
    do {
      V weights[tile_rows][vectors];
      TYPESHARD_UNROLL
      for (int p = 0; p < tile_rows; ++p) {
        TYPESHARD_UNROLL
        for (int v = 0; v < vectors; ++v) weights[p][v] = load<width>(s.b[p] + j + v * width);
        TYPESHARD_UNROLL
        for (int line = 0; line < lines; ++line) prefetch(s.b[p] + j, ahead + line * cache_line);
      }
      const Wide<W>* a = s.a;
      Wide<W>* out = s.sums + j;
      for (Index r = 0; r < rows; ++r) {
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
  static constexpr Index most_rows = 64;
  // In bytes: the longest row of sums, and how far ahead a run of B is prefetched.
  static constexpr Index longest_row = 8192;
  static constexpr Index lead = 256;

 public:
  // The order of a sum depends on the number of rows, so threads do not cut them.
  static constexpr Sharing sharing{most_rows, widest_panel<T>, 1};

  static bool suits(const Gemm<X, W>& g, Isa isa) { return g.m <= (isa == Isa::avx512 ? most_rows : 24) && g.n >= 64; }

  // The sums are kept within the first-level cache.
  explicit ScaledRowsProduct(const Gemm<X, W>& g)
      : g_(g),
        block_columns_(
            even_block(g.n, (g.m <= 2 ? longest_row : min(2048, 32768 / g.m)) / bytes_of<T>, widest_panel<T>)),
        steps_(ceil_div(g.k, tile_rows)),
        is_spread_(g.m <= 2 && g.ldb * bytes_of<T> <= longest_row),
        lda_(padded_stride<T>(steps_ * tile_rows)),
        sums_ld_(padded_stride<T>(block_columns_)) {}

  // A, the sums, and a row of zeros.
  [[nodiscard]] Index workspace_elements() const { return g_.m * (lda_ + sums_ld_) + sums_ld_; }

  void run(Isa isa, T* workspace) const {
    T* sums = workspace + g_.m * lda_;
    for (Index i = 0; i < g_.m; ++i) {
      T* a = workspace + i * lda_;
      for (Index step = 0; step < steps_; ++step) {
        for (Index r = 0; r < tile_rows; ++r) {
          const Index p = row_of(step, r);
          *a++ = p < g_.k ? convert<T>(*element_at<A>(g_.a, g_.lda, i, p)) : T{};
        }
      }
    }
    for (Index j = 0; j < g_.n; j += block_columns_) {
      const Index columns = min(block_columns_, g_.n - j);
      start_sums(isa, g_, 0, j, g_.m, columns, sums, g_.m + 1, sums_ld_);
      for (Index step = 0; step < steps_; ++step) add_rows(isa, j, columns, step, workspace + step * tile_rows, sums);
      copy_block(isa, g_.m, columns, sums, sums_ld_, g_.c + j, g_.ldc);
    }
  }

 private:
  // The rows of B that are taken together are neighbours, or else far apart: where memory sets the pace, a core reads
  // several long runs of it faster than one.
  [[nodiscard]] Index row_of(Index step, Index r) const {
    return is_spread_ ? r * steps_ + step : step * tile_rows + r;
  }

  // Zeros stand in for the rows past B's last, and pad what is left of each row to one more panel.
  void add_rows(Isa isa, Index j, Index columns, Index step, const T* a, T* sums) const {
    const Index whole = columns & -panel_width<T>(isa);
    const auto* zeros = reinterpret_cast<const W*>(sums + g_.m * sums_ld_);
    const Index ahead = is_spread_ ? lead / bytes_of<W> : tile_rows * g_.ldb;
    ScaledRows<W> s{g_.m, whole, a, lda_, {}, ahead, sums, sums_ld_};
    for (Index r = 0; r < tile_rows; ++r) s.b[r] = row_of(step, r) < g_.k ? g_.b + row_of(step, r) * g_.ldb + j : zeros;
    if (whole > 0) dispatch_on<AddScaledRows>(isa, &std::as_const(s));
    if (whole == columns) return;
    alignas(cache_line) W tails[tile_rows][widest_panel<T>] = {};
    for (Index r = 0; r < tile_rows; ++r) {
      copy_block(isa, 1, columns - whole, s.b[r] + whole, 0, tails[r], 0);
      s.b[r] = tails[r];
    }
    s.columns = panel_width<T>(isa);
    s.ahead = 0;
    s.sums += whole;
    dispatch_on<AddScaledRows>(isa, &std::as_const(s));
  }

  const Gemm<X, W>& g_;
  Index block_columns_;
  Index steps_;
  bool is_spread_;
  Index lda_;
  Index sums_ld_;
};

}  // namespace typeshard::detail::cpu
