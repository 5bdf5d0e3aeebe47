// The general matrix product: B is packed a block at a time into the second-level cache, and A's rows pass over it.
#pragma once

#include <utility>

#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"
#include "typeshard/cpu/gemm_pack.hpp"
#include "typeshard/cpu/gemm_problem.hpp"
#include "typeshard/cpu/simd.hpp"

namespace typeshard::detail::cpu {

inline constexpr int tile_rows = 6;
constexpr int tile_vectors(int bytes) { return vector_registers(bytes) / 8; }

// Walks the next block of B a few lines at a time, so that it arrives from memory while this one is multiplied.
struct Lookahead {
  // A longer burst would fill the queue of cache misses and stall the arithmetic.
  static constexpr Index lines_per_step = 8;

  Index period;  // How far along k a tile goes between two steps.
  const char* row = nullptr;
  Index rows = 0;
  Index row_bytes = 0;
  Index stride = 0;
  Index offset = 0;

  TYPESHARD_INLINE void step() {
    if (rows == 0) return;
    const Index end = lesser(offset + lines_per_step * cache_line, row_bytes);
    for (Index at = offset; at < end; at += cache_line) __builtin_prefetch(row + at, 0, 2);
    offset = end < row_bytes ? end : 0;
    if (offset == 0 && --rows > 0) row += stride;
  }
};

// out = addend + a * panel, on `tile_rows` rows and the panel's width. Rows past `rows` repeat the last.
template <Floating T>
struct Tile {
  Index rows, depth;
  const T* a;
  Index lda;
  const T* panel;
  const T* addend;
  Index addend_ld;
  T* out;
  Index out_ld;
};

struct MultiplyTile {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const Tile<T>* tile, Lookahead* lookahead) {
    constexpr int width = Bytes / bytes_of<T>;
    constexpr int vectors = tile_vectors(Bytes);
    const Tile<T> t = *tile;
    Vec<T, width> sums[tile_rows][vectors];
    const T* a[tile_rows];
    TYPESHARD_UNROLL
    for (int r = 0; r < tile_rows; ++r) {
      a[r] = t.a + lesser(r, t.rows - 1) * t.lda;
      TYPESHARD_UNROLL
      for (int v = 0; v < vectors; ++v) sums[r][v] = Vec<T, width>{};
    }
    const T* panel = t.panel;
    Index p = 0;
    do {
      lookahead->step();
      const Index end = lesser(p + lookahead->period, t.depth);
      do {
        Vec<T, width> b[vectors];
        TYPESHARD_UNROLL
        for (int v = 0; v < vectors; ++v) b[v] = load<width>(panel + v * width);
        panel += vectors * width;
        TYPESHARD_UNROLL
        for (int r = 0; r < tile_rows; ++r) {
          TYPESHARD_UNROLL
          for (int v = 0; v < vectors; ++v) sums[r][v] += b[v] * a[r][p];
        }
      } while (++p < end);
    } while (p < t.depth);
    TYPESHARD_UNROLL
    for (int r = 0; r < tile_rows; ++r) {
      TYPESHARD_UNROLL
      for (int v = 0; v < vectors; ++v) {
        store<width>(t.out + r * t.out_ld + v * width,
                     sums[r][v] + load<width>(t.addend + r * t.addend_ld + v * width));
      }
    }
  }
};

// Cuts `size` into equal blocks of about `most` or less, so that the last is not too thin to repay its overheads.
constexpr Index even_block(Index size, Index most, Index multiple) {
  return round_up(size <= most ? size : ceil_div(size, ceil_div(size, most)), multiple);
}

template <Order A, Order B, Floating X, Floating W>
class BlockedProduct {
  using T = Wide<X>;
  // The kernel reads A one element at a time, so it gains nothing from packing unless the type or the order is wrong.
  static constexpr bool packs_a = A == Order::k_first || Half<X>;
  // A block of B takes 256 KiB. Its width is a multiple of every instruction set's panel width.
  static constexpr Index block_columns = 256 / bytes_of<T>;
  static constexpr Index most_depth = 1024;

 public:
  // A block of A has enough rows to repay the packing of B, and beyond that at most 2^21 elements.
  explicit BlockedProduct(const Gemm<X, W>& g)
      : g_(g),
        block_depth_(even_block(g.k, most_depth, line_of<T>)),
        block_rows_(even_block(g.m, greater(384, lesser(2048, (Index{1} << 21) / g.k)), tile_rows)) {}

  [[nodiscard]] Index scratch_elements() const {
    return a_offset() + (packs_a ? block_rows_ * padded_stride<T>(g_.k) : 0);
  }

  void run(Isa isa, T* scratch) const {
    for (Index i = 0; i < g_.m; i += block_rows_) {
      const Index rows = lesser(block_rows_, g_.m - i);
      const T* a = nullptr;
      if constexpr (packs_a) {
        a = scratch + a_offset();
        pack<A, Order::k_last>(isa, rows, g_.k, element_at<A>(g_.a, g_.lda, i, 0), g_.lda, scratch + a_offset(),
                               padded_stride<T>(g_.k));
      } else {
        a = g_.a + i * g_.lda;
      }
      for (Index j = 0; j < g_.n; j += block_columns) {
        for (Index p = 0; p < g_.k; p += block_depth_) multiply_block(isa, scratch, a, i, rows, j, p);
      }
    }
  }

 private:
  // Scratch holds a block of B, its bias, the sums that cannot go straight to C, and perhaps a block of A.
  [[nodiscard]] Index bias_offset() const { return block_depth_ * block_columns; }
  [[nodiscard]] Index sums_offset() const { return bias_offset() + block_columns; }
  [[nodiscard]] Index a_offset() const {
    return sums_offset() + (g_.k > block_depth_ ? block_rows_ : tile_rows) * block_columns;
  }

  // Spreads the block that follows (j, p) over `work` steps along k.
  [[nodiscard]] Lookahead lookahead_after(Index j, Index p, Index work) const {
    p += block_depth_;
    if (p >= g_.k) {
      p = 0;
      j += block_columns;
    }
    if (j >= g_.n) return {block_depth_};
    const Index columns = lesser(block_columns, g_.n - j);
    const Index depth = lesser(block_depth_, g_.k - p);
    const Index rows = B == Order::k_last ? columns : depth;
    const Index row_bytes = (B == Order::k_last ? depth : columns) * bytes_of<W>;
    const Index steps = rows * ceil_div(row_bytes, Lookahead::lines_per_step * cache_line);
    return {greater(4, work / steps), reinterpret_cast<const char*>(element_at<B>(g_.b, g_.ldb, j, p)), rows, row_bytes,
            g_.ldb * bytes_of<W>};
  }

  void multiply_block(Isa isa, T* scratch, const T* a, Index i, Index rows, Index j, Index p) const {
    const Index panel_width = tile_vectors(vector_bytes(isa)) * vector_bytes(isa) / bytes_of<T>;
    const Index columns = lesser(block_columns, g_.n - j);
    const Index depth = lesser(block_depth_, g_.k - p);
    for (Index c = 0; c < columns; c += panel_width) {
      const Index count = lesser(panel_width, columns - c);
      if (count < panel_width) fill_zero(scratch + c * depth, panel_width * depth);
      pack<B, Order::k_first>(isa, count, depth, element_at<B>(g_.b, g_.ldb, j + c, p), g_.ldb, scratch + c * depth,
                              panel_width);
    }
    T* bias = scratch + bias_offset();
    start_sums(isa, g_, i, j, 1, columns, bias, 1, block_columns);

    const Index lda = packs_a ? padded_stride<T>(g_.k) : g_.lda;
    const bool last = p + depth == g_.k;
    Lookahead lookahead = lookahead_after(j, p, ceil_div(rows, tile_rows) * ceil_div(columns, panel_width) * depth);
    for (Index r = 0; r < rows; r += tile_rows) {
      for (Index c = 0; c < columns; c += panel_width) {
        T* sums = scratch + sums_offset() + (g_.k > block_depth_ ? r * block_columns : 0) + c;
        Tile<T> tile{.rows = lesser(tile_rows, rows - r),
                     .depth = depth,
                     .a = a + r * lda + p,
                     .lda = lda,
                     .panel = scratch + c * depth,
                     .addend = p == 0 ? bias + c : sums,
                     .addend_ld = p == 0 ? 0 : block_columns,
                     .out = sums,
                     .out_ld = block_columns};
        X* result = g_.c + (i + r) * g_.ldc + j + c;
        const Index count = lesser(panel_width, columns - c);
        if (p == 0 && g_.accumulate) {
          copy_block(isa, tile.rows, count, static_cast<const X*>(result), g_.ldc, sums, block_columns);
          tile.addend = sums;
          tile.addend_ld = block_columns;
        }
        if constexpr (!Half<X>) {
          if (last && tile.rows == tile_rows && count == panel_width) {
            tile.out = result;
            tile.out_ld = g_.ldc;
          }
        }
        dispatch_on<MultiplyTile>(isa, &std::as_const(tile), &lookahead);
        if (last && tile.out == sums) copy_block(isa, tile.rows, count, sums, block_columns, result, g_.ldc);
      }
    }
  }

  const Gemm<X, W>& g_;
  Index block_depth_;
  Index block_rows_;
};

}  // namespace typeshard::detail::cpu
