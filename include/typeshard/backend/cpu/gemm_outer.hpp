// A weight's gradient from a few rows: a short sum of outer products, whose time goes on writing C.
#pragma once

#include <cstdint>
#include <utility>

#include "typeshard/backend/cpu/copy.hpp"
#include "typeshard/backend/cpu/gemm_pack.hpp"
#include "typeshard/backend/cpu/gemm_problem.hpp"
#include "typeshard/backend/cpu/simd.hpp"
#include "typeshard/core/index.hpp"

namespace typeshard::detail::cpu {

// C is written one row after another. Non-temporal stores run at a third of their speed if rows take turns.
struct WriteOuterProducts {
  static constexpr Index most_depth = 16;

  // `g->b` holds dense panels of k x widest_panel, one after another.
  template <int Bytes>
  TYPESHARD_INLINE static void run(const Gemm<float, float>* g, bool streams) {
    if constexpr (implies_avx2<Bytes / 4>) {
      const Gemm<float, float> block = *g;
      for (Index i = 0; i < block.m; ++i) write_row<Bytes / 4>(block, i, streams);
    }
  }

  template <int Width>
  TYPESHARD_INLINE static void write_row(const Gemm<float, float>& g, Index i, bool streams) {
    constexpr int vectors = widest_panel<float> / Width;
    float a[most_depth];
    for (Index p = 0; p < g.k; ++p) a[p] = g.a[p * g.lda + i];
    const float* b = g.b;
    for (Index j = 0; j < g.n; j += widest_panel<float>) {
      Vec<float, Width> sums[vectors];
      TYPESHARD_UNROLL
      for (Index v = 0; v < vectors; ++v) sums[v] = Vec<float, Width>{};
      for (Index p = 0; p < g.k; ++p, b += widest_panel<float>) {
        TYPESHARD_UNROLL
        for (Index v = 0; v < vectors; ++v) sums[v] += load<Width>(b + v * Width) * a[p];
      }
      float* out = g.c + i * g.ldc + j;
      if (streams) {
        TYPESHARD_UNROLL
        for (Index v = 0; v < vectors; ++v) store_non_temporal(out + v * Width, sums[v]);
      } else {
        TYPESHARD_UNROLL
        for (Index v = 0; v < vectors; ++v) store<Width>(out + v * Width, sums[v]);
      }
    }
  }
};

// A is [k, m] and B is [k, n].
class OuterProducts {
  static constexpr Index panel = widest_panel<float>;
  // A block of B stays in the first-level cache.
  static constexpr Index block_elements = 8192;

 public:
  // Threads write whole rows faster than parts of each, so a cut between columns is priced high.
  static constexpr Sharing sharing{line_of<float>, panel, 256};

  // Each multiplication needs a load, so past 8 of them the general kernel is faster, unless it waits for memory.
  static bool suits(const Gemm<float, float>& g, Isa isa) {
    return vector_bytes(isa) >= 32 && g.k <= (is_large(g) ? WriteOuterProducts::most_depth : 8) && g.n % panel == 0 &&
           !g.accumulate && g.bias == nullptr;
  }

  explicit OuterProducts(const Gemm<float, float>& g)
      : g_(g), block_columns_(even_block(g.n, block_elements / g.k & -panel, panel)) {}

  [[nodiscard]] Index workspace_elements() const { return g_.k * block_columns_; }

  void run(Isa isa, float* workspace) const {
    const auto alignment = reinterpret_cast<std::uintptr_t>(g_.c) | to_size(g_.ldc * bytes_of<float>);
    const bool streams = is_large(g_) && alignment % cache_line == 0;
    Gemm<float, float> block = g_;
    block.b = workspace;
    for (Index j = 0; j < g_.n; j += block_columns_) {
      block.n = min(block_columns_, g_.n - j);
      block.c = g_.c + j;
      for (Index c = 0; c < block.n; c += panel) {
        copy_block(isa, g_.k, panel, g_.b + j + c, g_.ldb, workspace + c * g_.k, panel);
      }
      dispatch_on<WriteOuterProducts>(isa, &std::as_const(block), streams);
    }
    if (streams) fence_non_temporal_stores();
  }

 private:
  // Such a C would not stay in the cache, so it is not worth reading in before it is written.
  static bool is_large(const Gemm<float, float>& g) { return g.m * g.n * bytes_of<float> >= 4 << 20; }

  const Gemm<float, float>& g_;
  Index block_columns_;
};

}  // namespace typeshard::detail::cpu
