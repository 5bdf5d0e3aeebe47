// The innermost kernel of the general matrix product: a few rows of A times one packed panel of B.
#pragma once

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
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const Tile<T>* tile, Lookahead* lookahead) {
    constexpr int width = Bytes / bytes_of<T>;
    constexpr int vectors = tile_vectors(Bytes);
    const Tile<T> t = *tile;
    Vec<T, width> sums[tile_rows][vectors];
    const T* a[tile_rows];
    TYPESHARD_UNROLL
    for (int r = 0; r < tile_rows; ++r) {
      a[r] = t.a + min(r, t.rows - 1) * t.lda;
      TYPESHARD_UNROLL
      for (int v = 0; v < vectors; ++v) sums[r][v] = Vec<T, width>{};
    }
    // The results' lines arrive while this tile is multiplied.
    for (Index r = 0; r < tile_rows; ++r) {
      TYPESHARD_UNROLL
      for (int at = 0; at < vectors * Bytes; at += cache_line) prefetch(t.out + r * t.out_ld, at);
    }
    const T* panel = t.panel;
    const Index row_bytes = t.lda * bytes_of<T>;
    Index p = 0;
    do {
      lookahead->step();
      const Index end = min(p + lookahead->period, t.depth);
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
    } while (p < t.depth);
    TYPESHARD_UNROLL
    for (int r = 0; r < tile_rows; ++r) {
      TYPESHARD_UNROLL
      for (int v = 0; v < vectors; ++v) {
        sums[r][v] += load<width>(t.addend + r * t.addend_ld + v * width);
      }
    }
    TYPESHARD_UNROLL
    for (int r = 0; r < tile_rows; ++r) {
      TYPESHARD_UNROLL
      for (int v = 0; v < vectors; ++v) store<width>(t.out + r * t.out_ld + v * width, sums[r][v]);
    }
  }
};

}  // namespace typeshard::detail::cpu
