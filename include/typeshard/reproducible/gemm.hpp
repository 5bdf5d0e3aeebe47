// Matrix products whose order of summation depends on k alone. Each block of 64 along k is one chain of multiply-adds
// from zero, and the blocks are summed pairwise, so that any aligned run of 2^n blocks can be summed by itself.
#pragma once

#include <bit>
#include <concepts>
#include <span>

#include "typeshard/autograd/grad_kernels.hpp"
#include "typeshard/backend/cpu/kernels.hpp"

namespace typeshard::detail::reproducible {

inline constexpr Index block_depth = 64;
// Sums over a batch are pairwise within so many rows, and go on in order from there. So they can stop after any such
// run, and be taken up again by the next micro-batch.
inline constexpr int batch_levels = 2;
inline constexpr Index batch_rows = block_depth << batch_levels;

// Part of k, whose sum goes to the dense matrix `c`.
template <std::floating_point V>
struct Segment {
  Index first, depth;
  V* c;
};

// Sums up to 2^Levels blocks pairwise, and adds each such sum to the addend in turn.
template <int Levels>
struct PairwiseTile : cpu::MultiplyTile<false> {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const cpu::Tile<T>* tile, cpu::Lookahead* lookahead) {
    constexpr Index ld = cpu::tile_vectors(Bytes) * Bytes / cpu::bytes_of<T>;
    cpu::Tile<T> t = *tile;
    alignas(cpu::cache_line) T pending[Levels][cpu::tile_rows * ld];
    prefetch_results<Bytes>(t);
    for (Index p = 0; p < t.depth; p += block_depth) {
      Sums<Bytes, T> sums;
      multiply<Bytes>(t, p, min(p + block_depth, t.depth), sums, lookahead);
      int level = 0;
      for (Index block = p / block_depth; level < Levels; ++level, block /= 2) {
        if (block % 2 == 0 && p + block_depth < t.depth) break;
        if (block % 2 != 0) add<Bytes>(sums, +pending[level], ld);
      }
      if (level == Levels) add<Bytes>(sums, std::exchange(t.addend, t.out), std::exchange(t.addend_ld, t.out_ld));
      write<Bytes>(sums, level < Levels ? pending[level] : t.out, level < Levels ? ld : t.out_ld);
    }
  }
};

// The same sums for a few rows, and a B of [n, k] that is read where it lies, and transposed a block at a time in the
// first-level cache.
template <Floating W>
struct FewRows {
  static constexpr Index most_rows = 16;
  // Of a tile. More would not stay in the first-level cache until they are read.
  static constexpr Index columns = 16;

  const cpu::Gemm<float, W>& g;
  std::span<const Segment<float>> segments;

  template <int Bytes>
  TYPESHARD_INLINE static void run(const FewRows* self, Index begin, Index end) {
    if (self->g.m == 1) return Tiles<Bytes / 4, 1>{self->g}.run(self->segments, begin, end);
    Tiles<Bytes / 4, 4>{self->g}.run(self->segments, begin, end);
  }

  template <int Width, int Rows>
  struct Tiles {
    using V = cpu::Vec<float, Width>;
    static constexpr int vectors = columns / Width;
    using Sums = V[Rows * vectors];
    // A core reads four long runs of memory faster than one.
    static constexpr int streams = 4;

    cpu::Gemm<float, W> g;
    // In the first of the runs that make up the next tile's columns.
    const W* ahead = nullptr;

    // The last tile of columns overlaps the one before.
    TYPESHARD_INLINE void run(std::span<const Segment<float>> parts, Index begin, Index end) {
      ahead = g.b + begin * g.ldb;
      for (Index at = 0; at < columns * g.ldb; at += streams * cpu::line_of<W>) prefetch<streams * cpu::line_of<W>>();
      for (Index column = begin; column < end; column += columns) {
        const Index j = min(column, end - columns);
        for (Index i = 0; i < g.m; i += Rows) {
          ahead = g.b + min(j + columns, end - columns) * g.ldb;
          for (const Segment<float>& segment : parts) sum(segment, i, j);
        }
      }
    }

    TYPESHARD_INLINE void sum(const Segment<float>& segment, Index i, Index j) {
      Sums pending[48];
      alignas(cpu::cache_line) W short_b[columns * block_depth];
      float short_a[Rows][block_depth];
      for (Index p = 0; p < segment.depth;) {
        const Index block = p / block_depth, left = segment.depth - p;
        const W* b = g.b + j * g.ldb + segment.first + p;
        const float* a[Rows];
        for (int r = 0; r < Rows; ++r) a[r] = g.a + min(i + r, g.m - 1) * g.lda + segment.first + p;
        if (left < block_depth) {
          b = padded(short_b, columns, left, b, g.ldb);
          for (int r = 0; r < Rows; ++r) a[r] = padded(short_a[r], 1, left, a[r], 0);
        }
        // Few chains would wait for their multiply-adds, so they take two blocks at once.
        const bool takes_two = Rows * vectors <= 4 && left >= 2 * block_depth;
        Sums sums;
        if (takes_two) multiply<Rows * vectors <= 4 ? 2 : 1>(sums, a, b, g.ldb);
        if (!takes_two) multiply<1>(sums, a, b, left < block_depth ? block_depth : g.ldb);
        Index level = takes_two ? 1 : 0;
        p += block_depth << level;
        const bool is_last = p >= segment.depth;
        for (; (block >> level) % 2 != 0 || (is_last && block >> level != 0); ++level) {
          if ((block >> level) % 2 == 0) continue;
          TYPESHARD_UNROLL
          for (int s = 0; s < Rows * vectors; ++s) sums[s] += pending[level][s];
        }
        TYPESHARD_UNROLL
        for (int s = 0; s < Rows * vectors; ++s) pending[is_last ? 0 : level][s] = sums[s];
      }
      // The blocked kernel adds its sums to 0 too.
      for (Index s = 0; s < min(Rows, g.m - i) * vectors; ++s) {
        cpu::store<Width>(segment.c + (i + s / vectors) * g.n + j + s % vectors * Width, pending[0][s] + 0.0F);
      }
    }

    // The sum of one block or two. Two bf16 are transposed as one float, which halves the shuffles. Transposing and
    // multiplying each prefetch half as much as they read.
    template <int Blocks>
    TYPESHARD_INLINE void multiply(Sums& total, const float* const (&a)[Rows], const W* b, Index ld) {
      constexpr Index per_lane = std::same_as<W, bf16> ? 2 : 1, steps = block_depth / per_lane;
      V transposed[vectors][Blocks * steps];
      for (int v = 0; v < vectors; ++v) {
        for (Index q = 0; q < Blocks * steps; q += Width) {
          V square[Width];
          const W* from = b + Index{v} * Width * ld + q * per_lane;
          TYPESHARD_UNROLL
          for (int c = 0; c < Width; ++c) {
            if (c > 0) from = step(from, ld);
            if constexpr (per_lane == 2) __builtin_memcpy(&square[c], from, sizeof(V));
            if constexpr (per_lane == 1) square[c] = cpu::load<Width>(from);
          }
          prefetch<per_lane * Width * Width / 2>();
          cpu::transpose_square<Width / 2>(square);
          TYPESHARD_UNROLL
          for (int c = 0; c < Width; ++c) transposed[v][q + c] = square[c];
        }
      }
      Sums sums[Blocks] = {};
      for (Index q = 0; q < steps; ++q) {
        if (q % 2 == 0) prefetch<Blocks * columns * per_lane>();
        TYPESHARD_UNROLL
        for (int n = 0; n < per_lane * Blocks * vectors; ++n) {
          const int half = n / vectors / Blocks, block = n / vectors % Blocks, v = n % vectors;
          const auto bits = cpu::same_bits<cpu::BitsOf<V>>(transposed[v][block * steps + q]);
          const V weights = cpu::same_bits<V>(per_lane == 1 ? bits : half == 0 ? bits << 16U : bits & 0xffff0000U);
          TYPESHARD_UNROLL
          for (int r = 0; r < Rows; ++r)
            sums[block][r * vectors + v] += weights * a[r][(block * steps + q) * per_lane + half];
        }
      }
      TYPESHARD_UNROLL
      for (int s = 0; s < Rows * vectors; ++s) total[s] = Blocks == 1 ? sums[0][s] : sums[0][s] + sums[Blocks - 1][s];
    }

    template <Index Elements>
    TYPESHARD_INLINE void prefetch() {
      constexpr Index each = Elements / streams;
      const W* run = ahead;
      TYPESHARD_UNROLL
      for (int s = 0; s < streams; ++s) {
        if (s > 0) run = step(run, columns / streams * g.ldb);
        TYPESHARD_UNROLL
        for (Index at = 0; at < each; at += cpu::line_of<W>) cpu::prefetch(run, at * cpu::bytes_of<W>);
      }
      ahead = step(ahead, each);
    }
  };

  // May point outside B. It is opaque, or g++ would keep a pointer to each row, most of them in memory.
  TYPESHARD_INLINE static const W* step(const W* from, Index elements) {
    std::uintptr_t address = reinterpret_cast<std::uintptr_t>(from) + to_size(elements) * sizeof(W);
    asm("" : "+r"(address));
    return reinterpret_cast<const W*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  template <Floating T>
  [[gnu::noinline]] static const T* padded(T* to, Index rows, Index depth, const T* from, Index ld) {
    cpu::fill_zero(to, rows * block_depth);
    cpu::copy_block(cpu::Isa::baseline, rows, depth, from, ld, to, block_depth);
    return to;
  }
};

template <std::floating_point V>
void add_arrays(Queue& queue, Index count, V* out, const V* a, const V* b) {
  Kernels<Cpu>::map(queue, Plus{}, DenseLoop{count}, out, Input<V>{a}, Input<V>{b});
}

template <cpu::Order A, cpu::Order B, int Levels, std::floating_point V, Floating W>
void multiply_blocked(Rank& rank, const cpu::Gemm<V, W>& g, const CallSite& site) {
  const cpu::SharedProduct<cpu::BlockedProduct<A, B, V, W, PairwiseTile<Levels>>, A, B, V, W> product(g);
  const Workspace workspace(rank, product.workspace_elements() * cpu::bytes_of<V>, site);
  product.run(cpu::best_isa(), reinterpret_cast<V*>(workspace.data()));
}

// The blocked kernel takes this much of k at once.
inline constexpr int kernel_levels = 4;
inline constexpr Index kernel_depth = block_depth << kernel_levels;

// With `accumulate`, the whole sum is added to C at the end.
template <cpu::Order B, std::floating_point V, Floating W>
void multiply_pairwise(Rank& rank, cpu::Gemm<V, W> g, const CallSite& site) {
  static_assert(kernel_depth <= cpu::BlockedProduct<cpu::Order::k_last, B, V, W>::most_depth);
  if (g.k <= kernel_depth) return multiply_blocked<cpu::Order::k_last, B, kernel_levels>(rank, g, site);
  const Workspace sum(rank, g.accumulate ? g.m * g.n * cpu::bytes_of<V> : 0, site);
  V* const addend = std::exchange(g.accumulate, false) ? std::exchange(g.c, reinterpret_cast<V*>(sum.data())) : nullptr;
  cpu::Gemm<V, W> rest = g;
  g.k = static_cast<Index>(std::bit_floor(to_size(g.k - 1)));
  rest.k -= g.k;
  rest.a += g.k;
  rest.b = cpu::element_at<B>(g.b, g.ldb, 0, g.k);
  rest.accumulate = true;
  multiply_pairwise<B>(rank, g, site);
  multiply_pairwise<B>(rank, rest, site);
  if (addend != nullptr) add_arrays(rank.queue(), g.m * g.n, addend, addend, g.c);
}

// Of a [m, k] and b, for each of the segments, none of which is empty.
template <std::floating_point V, Floating W>
void multiply_segments(Rank& rank, Transpose how, const cpu::Gemm<V, W>& g, std::span<const Segment<V>> segments,
                       const CallSite& site) {
  if constexpr (std::same_as<V, float>) {
    constexpr Index width = FewRows<W>::columns;
    if (how == Transpose::nt && g.m <= FewRows<W>::most_rows && g.n >= width) {
      const FewRows<W> kernel{g, segments};
      return cpu::in_parallel(
          g.n / width, ceil_div(cpu::least_share, width * max(g.k, 1)), [&](Index begin, Index end) {
            cpu::dispatch<FewRows<W>>(&kernel, begin * width, end == g.n / width ? g.n : end * width);
          });
    }
  }
  for (const Segment<V>& segment : segments) {
    cpu::Gemm<V, W> part = g;
    part.k = segment.depth;
    part.a += segment.first;
    part.b += segment.first * (how == Transpose::nt ? 1 : g.ldb);
    part.c = segment.c;
    (how == Transpose::nt ? multiply_pairwise<cpu::Order::k_last, V, W>
                          : multiply_pairwise<cpu::Order::k_first, V, W>)(rank, part, site);
  }
}

// c [m, n] gets, or gains, the sum over the rows of a [rows, m] and b [rows, n].
template <std::floating_point V>
void multiply_batch(Rank& rank, Index m, Index n, Index rows, const V* a, const V* b, V* c, bool accumulate,
                    const CallSite& site) {
  if (m == 0 || n == 0) return;
  if (rows == 0 && !accumulate) cpu::fill_zero(c, m * n);
  for (Index row = 0; row < rows; row += kernel_depth, accumulate = true) {
    const cpu::Gemm<V, V> g{m, n,         min(kernel_depth, rows - row), a + row * m, m, b + row * n, n, nullptr, c,
                            n, accumulate};
    multiply_blocked<cpu::Order::k_first, cpu::Order::k_first, batch_levels>(rank, g, site);
  }
}

}  // namespace typeshard::detail::reproducible
