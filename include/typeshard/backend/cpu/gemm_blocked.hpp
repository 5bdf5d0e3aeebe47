// The general matrix product: B is packed a block at a time into the second-level cache, and A's rows pass over it.
#pragma once

#include <type_traits>
#include <utility>

#include "typeshard/backend/cpu/gemm_pack.hpp"
#include "typeshard/backend/cpu/gemm_problem.hpp"
#include "typeshard/backend/cpu/simd.hpp"
#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"

namespace typeshard::detail::cpu {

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
    const Index end = min(offset + lines_per_step * cache_line, row_bytes);
    for (Index at = offset; at < end; at += cache_line) prefetch<2>(row, at);
    offset = end < row_bytes ? end : 0;
    if (offset == 0 && --rows > 0) row += stride;
  }
};

// The innermost kernel's work: a few rows of A times one packed panel of B.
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

#ifdef __x86_64__
TYPESHARD_AVX512 inline void broadcast_pair(const void* from, Vec<float, 16>& to) {
  asm("vbroadcastss {%1, %0|%0, %1}" : "=v"(to) : "m"(*static_cast<const bf16(*)[2]>(from)));
}

// Each lane of `a` and `b` holds two bf16, and that of `sums` gains both products. Subnormals count as zero.
TYPESHARD_AVX512 inline void add_pair_products(Vec<float, 16>& sums, const Vec<float, 16>& a, const Vec<float, 16>& b) {
  asm("vdpbf16ps {%2, %1, %0|%0, %1, %2}" : "+v"(sums) : "v"(a), "v"(b));
}
#endif

// With `Paired`, each float of A and of the panel holds two bf16 that are neighbours along k.
template <bool Paired>
struct MultiplyTile {
  static constexpr bool is_paired = Paired;

  template <int Bytes, Floating T>
  using Sums = Vec<T, Bytes / bytes_of<T>>[tile_rows][tile_vectors(Bytes)];

  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const Tile<T>* tile, Lookahead* lookahead) {
    const Tile<T> t = *tile;
    Sums<Bytes, T> sums;
    prefetch_results<Bytes>(t);
    multiply<Bytes>(t, 0, t.depth, sums, lookahead);
    add<Bytes>(sums, t.addend, t.addend_ld);
    write<Bytes>(sums, t.out, t.out_ld);
  }

  // Their lines arrive while the tile is multiplied.
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void prefetch_results(const Tile<T>& t) {
    constexpr int row_bytes = tile_vectors(Bytes) * Bytes;
    for (Index r = 0; r < tile_rows; ++r) {
      TYPESHARD_UNROLL
      for (int at = 0; at < row_bytes; at += cache_line) prefetch(t.out + r * t.out_ld, at);
    }
  }

  // One chain of multiply-adds for each element, over [p, last) along k.
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void multiply(const Tile<T>& t, Index p, Index last, Sums<Bytes, T>& sums,
                                        Lookahead* lookahead) {
    constexpr int width = Bytes / bytes_of<T>;
    constexpr int vectors = tile_vectors(Bytes);
    const T* a[tile_rows];
    TYPESHARD_UNROLL
    for (int r = 0; r < tile_rows; ++r) {
      a[r] = t.a + min(r, t.rows - 1) * t.lda;
      TYPESHARD_UNROLL
      for (int v = 0; v < vectors; ++v) sums[r][v] = Vec<T, width>{};
    }
    const T* panel = t.panel + p * vectors * width;
    const Index row_bytes = t.lda * bytes_of<T>;
    do {
      lookahead->step();
      const Index end = min(p + lookahead->period, last);
      do {
        Vec<T, width> b[vectors];
        TYPESHARD_UNROLL
        for (int v = 0; v < vectors; ++v) b[v] = load<width>(panel + v * width);
        panel += vectors * width;
        // The next rows of A, each in turn. Rows a multiple of 4 KiB apart share a cache set, from which this would
        // evict the present ones; on narrower vectors that halves the speed.
        if constexpr (Bytes == 64) prefetch<2>(a[0] + p, (tile_rows + (p & 7)) * row_bytes);
        TYPESHARD_UNROLL
        for (int r = 0; r < tile_rows; ++r) {
          if constexpr (Paired) {
            Vec<T, width> pairs;
            broadcast_pair(a[r] + p, pairs);
            TYPESHARD_UNROLL
            for (int v = 0; v < vectors; ++v) add_pair_products(sums[r][v], pairs, b[v]);
          } else {
            TYPESHARD_UNROLL
            for (int v = 0; v < vectors; ++v) sums[r][v] += b[v] * a[r][p];
          }
        }
      } while (++p < end);
    } while (p < last);
  }

  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void add(Sums<Bytes, T>& sums, const T* addend, Index ld) {
    constexpr int width = Bytes / bytes_of<T>;
    constexpr int vectors = tile_vectors(Bytes);
    TYPESHARD_UNROLL
    for (int r = 0; r < tile_rows; ++r) {
      TYPESHARD_UNROLL
      for (int v = 0; v < vectors; ++v) sums[r][v] += load<width>(addend + r * ld + v * width);
    }
  }

  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void write(const Sums<Bytes, T>& sums, T* out, Index ld) {
    constexpr int width = Bytes / bytes_of<T>;
    constexpr int vectors = tile_vectors(Bytes);
    TYPESHARD_UNROLL
    for (int r = 0; r < tile_rows; ++r) {
      TYPESHARD_UNROLL
      for (int v = 0; v < vectors; ++v) store<width>(out + r * ld + v * width, sums[r][v]);
    }
  }
};

// If the tile's kernel is paired, both operands are [m or n, k], and two bf16 that are neighbours along k are handled
// as one float.
template <Order A, Order B, Floating X, Floating W, class Multiply = MultiplyTile<false>>
class BlockedProduct {
  static constexpr bool is_paired = Multiply::is_paired;
  using T = Wide<X>;
  // What B is read as, and how many of its elements that holds.
  using Unit = std::conditional_t<is_paired, float, W>;
  static constexpr Index per_unit = is_paired ? 2 : 1;
  // The kernel reads A one element at a time, so it gains nothing from packing unless the type or the order is wrong.
  static constexpr bool packs_a = A == Order::k_first || Half<X> || is_paired;
  static constexpr Index block_bytes = 320 << 10;

 public:
  static constexpr Index most_depth = 1024;
  static constexpr Sharing sharing{A == Order::k_first ? line_of<T> : tile_rows, widest_panel<T>, packs_a ? 24 : 4};

  // A block of A has enough rows to repay the packing of B, and beyond that at most 2^21 elements.
  explicit BlockedProduct(const Gemm<X, W>& g)
      : g_(g),
        k_(g.k / per_unit),
        block_depth_(even_block(k_, most_depth, line_of<T>)),
        block_columns_(
            even_block(g.n, min(1024, block_bytes / bytes_of<T> / block_depth_) & -widest_panel<T>, widest_panel<T>)),
        block_rows_(even_block(g.m, max(384, min(2048, (Index{1} << 21) / k_)), tile_rows)) {}

  [[nodiscard]] Index workspace_elements() const {
    return a_offset() + (packs_a ? block_rows_ * padded_stride<T>(k_) : 0);
  }

  void run(Isa isa, T* workspace) const {
    for (Index i = 0; i < g_.m; i += block_rows_) {
      const Index rows = min(block_rows_, g_.m - i);
      const X* first = element_at<A>(g_.a, g_.lda, i, 0);
      const T* a = workspace + a_offset();
      if constexpr (is_paired) {
        copy_block(isa, rows, g_.k, first, g_.lda, reinterpret_cast<bf16*>(workspace + a_offset()),
                   2 * padded_stride<T>(k_));
      } else if constexpr (packs_a) {
        pack<A, Order::k_last>(isa, rows, k_, first, g_.lda, workspace + a_offset(), padded_stride<T>(k_));
      } else {
        a = first;
      }
      for (Index j = 0; j < g_.n; j += block_columns_) {
        for (Index p = 0; p < k_; p += block_depth_) multiply_block(isa, workspace, a, i, rows, j, p);
      }
    }
  }

 private:
  // Workspace holds a block of B, its bias, the sums that cannot go straight to C, and perhaps a block of A.
  [[nodiscard]] Index bias_offset() const { return block_depth_ * block_columns_; }
  [[nodiscard]] Index sums_offset() const { return bias_offset() + block_columns_; }
  [[nodiscard]] Index a_offset() const {
    return sums_offset() + (k_ > block_depth_ ? block_rows_ : tile_rows) * block_columns_;
  }

  [[nodiscard]] const Unit* b_at(Index j, Index p) const {
    return reinterpret_cast<const Unit*>(element_at<B>(g_.b, g_.ldb, j, p * per_unit));
  }

  // Spreads the block that follows (j, p) over `work` steps along k.
  [[nodiscard]] Lookahead lookahead_after(Index j, Index p, Index work) const {
    p += block_depth_;
    if (p >= k_) {
      p = 0;
      j += block_columns_;
    }
    if (j >= g_.n) return {block_depth_};
    const Index columns = min(block_columns_, g_.n - j);
    const Index depth = min(block_depth_, k_ - p);
    const Index rows = B == Order::k_last ? columns : depth;
    const Index row_bytes = (B == Order::k_last ? depth : columns) * bytes_of<Unit>;
    const Index steps = rows * ceil_div(row_bytes, Lookahead::lines_per_step * cache_line);
    return {max(4, work / steps), reinterpret_cast<const char*>(b_at(j, p)), rows, row_bytes, g_.ldb * bytes_of<W>};
  }

  void multiply_block(Isa isa, T* workspace, const T* a, Index i, Index rows, Index j, Index p) const {
    const Index width = panel_width<T>(isa);
    const Index columns = min(block_columns_, g_.n - j);
    const Index depth = min(block_depth_, k_ - p);
    const Index in_panels = B == Order::k_first ? columns & -width : 0;
    if constexpr (B == Order::k_first) dispatch_on<SplitRows>(isa, depth, in_panels, b_at(j, p), g_.ldb, workspace);
    for (Index c = in_panels; c < columns; c += width) {
      const Index count = min(width, columns - c);
      if (count < width) fill_zero(workspace + c * depth, width * depth);
      pack<B, Order::k_first>(isa, count, depth, b_at(j + c, p), g_.ldb / per_unit, workspace + c * depth, width);
    }
    T* bias = workspace + bias_offset();
    start_sums(isa, g_, i, j, 1, columns, bias, 1, block_columns_);

    const Index lda = packs_a ? padded_stride<T>(k_) : g_.lda;
    Lookahead lookahead = lookahead_after(j, p, ceil_div(rows, tile_rows) * ceil_div(columns, width) * depth);
    for (Index r = 0; r < rows; r += tile_rows) {
      for (Index c = 0; c < columns; c += width) {
        T* sums = workspace + sums_offset() + (k_ > block_depth_ ? r * block_columns_ : 0) + c * tile_rows;
        Tile<T> tile{.rows = min(tile_rows, rows - r),
                     .depth = depth,
                     .a = a + r * lda + p,
                     .lda = lda,
                     .panel = workspace + c * depth,
                     .addend = p == 0 ? bias + c : sums,
                     .addend_ld = p == 0 ? 0 : width,
                     .out = sums,
                     .out_ld = width};
        multiply_tile(isa, tile, lookahead, g_.c + (i + r) * g_.ldc + j + c, min(width, columns - c), p);
      }
    }
  }

  // `tile` is set to work in workspace memory. A whole tile of the sums' own type is read from C and written to it
  // directly. A copy of `tile` would wait for the stores of the tile before it.
  void multiply_tile(Isa isa, Tile<T>& tile, Lookahead& lookahead, X* result, Index columns, Index p) const {
    const Index width = tile.out_ld;
    bool copies_in = p == 0 && g_.accumulate;
    bool copies_out = p + tile.depth == k_;
    if constexpr (!Half<X>) {
      if (tile.rows == tile_rows && columns == width) {
        if (std::exchange(copies_in, false)) {
          tile.addend = result;
          tile.addend_ld = g_.ldc;
        }
        if (std::exchange(copies_out, false)) {
          tile.out = result;
          tile.out_ld = g_.ldc;
        }
      }
    }
    if (copies_in) {
      fill_zero(tile.out, tile_rows * width);
      copy_block(isa, tile.rows, columns, static_cast<const X*>(result), g_.ldc, tile.out, width);
      tile.addend = tile.out;
      tile.addend_ld = width;
    }
    if constexpr (is_paired) {
#ifdef __x86_64__
      run_avx512<Multiply>(&std::as_const(tile), &lookahead);
#endif
    } else {
      dispatch_on<Multiply>(isa, &std::as_const(tile), &lookahead);
    }
    if (copies_out) copy_block(isa, tile.rows, columns, static_cast<const T*>(tile.out), width, result, g_.ldc);
  }

  const Gemm<X, W>& g_;
  Index k_;
  Index block_depth_;
  Index block_columns_;
  Index block_rows_;
};

}  // namespace typeshard::detail::cpu
