// Products in MXFP8. Each rounds its operands from the originals, in blocks along the dimension that it contracts.
#pragma once

#include <concepts>
#include <cstddef>

#include "typeshard/quant/mxfp8/array.hpp"
#include "typeshard/quant/mxfp8/cpu.hpp"
#include "typeshard/runtime/context.hpp"

namespace typeshard::detail::mx {

// A quantised copy of a matrix, for the length of one product.
template <Device D>
class QuantizedMatrix {
 public:
  template <Quantizable T>
  QuantizedMatrix(Rank& rank, Quantization<T> p, const CallSite& site)
      : memory_(rank, ceil_div(p.rows * p.blocks() * block_bytes, 4) * 4, site) {
    p.out = reinterpret_cast<Block*>(memory_.data());
    run_kernel<D>(rank.queue(), p);
  }

  const Block* blocks() const { return reinterpret_cast<const Block*>(memory_.data()); }

 private:
  Workspace memory_;
};

// Takes the place of `DefaultGemm`. Blocks start at each matrix's first element, so groups share no scale.
template <BlockScaling Rule>
struct Gemm {
  // Rounding is not linear.
  static constexpr PartialGradient partial_gradient = PartialGradient::reduced;

  template <Device D, Transpose B, Quantizable X, Quantizable W>
  static void run(Rank& rank, const detail::Product<X, W>& p, const CallSite& site) {
    if (p.m == 0 || p.n == 0) return;
    if (p.k == 0) return rank.queue().fill(reinterpret_cast<std::byte*>(p.c), p.m * p.n, sizeof(X), 0);
    const QuantizedMatrix<D> a(rank, Quantization<X>{p.m, p.k, p.a, B == Transpose::tn, Rule, nullptr}, site);
    // With few rows, a CPU multiplies by b's blocks while they are in its cache.
    const Index step = std::same_as<D, Cpu> && B == Transpose::nt && p.m <= 4 ? 16 * cpu::team_size() : p.n;
    for (Index j = 0; j < p.n; j += step) {
      const Quantization<W> part{min(step, p.n - j), p.k, p.b + j * p.k, B != Transpose::nt, Rule, nullptr};
      const QuantizedMatrix<D> b(rank, part, site);
      scaled_mm(D{}, rank, Product<X>{p.m, part.rows, part.blocks(), a.blocks(), b.blocks(), p.c + j, p.n}, site);
    }
  }

  // `quant::multiply` of x as it is rounded, which an f16 might not hold.
  template <Device D, Quantizable X>
  [[gnu::noinline]] static void multiply(Rank& rank, const quant::Piece& w, Range rows, Index m, const X* x, X* y,
                                         const CallSite& site) {
    using V = std::conditional_t<std::same_as<X, f16>, float, X>;
    if (m == 0) return;
    const QuantizedMatrix<D> blocks(rank, Quantization<X>{m, w.width, x, false, Rule, nullptr}, site);
    const Workspace values(rank, m * (w.width + (std::same_as<X, V> ? 0 : rows.extent)) * Index{sizeof(V)}, site);
    V* a = reinterpret_cast<V*>(values.data());
    run_kernel<D>(rank.queue(), Dequantization<V>{m * w.width / block_values, blocks.blocks(), a});
    if constexpr (std::same_as<X, V>) {
      quant::multiply<D>(rank, w, rows, m, a, nullptr, y, site);
    } else {
      quant::multiply<D>(rank, w, rows, m, a, nullptr, a + m * w.width, site);
      Kernels<D>::map(rank.queue(), Identity{}, DenseLoop{m * rows.extent}, y, Input<V>{a + m * w.width});
    }
  }

  // A stored weight has no original to round along its outputs, so the input's gradient takes its values as they are.
  template <Device D, Quantizable X>
  static void multiply_transposed(Rank& rank, const quant::Piece& w, Range rows, Index m, const X* dy, X* dx,
                                  const CallSite& site) {
    using W = std::conditional_t<Half<X>, bf16, float>;
    const auto dense = [&](Index n, const W* b, X* c) {
      gemm<D, Transpose::nn>(rank, detail::Product<X, W>{m, n, rows.extent, dy, b, nullptr, c}, site);
    };
    quant::multiply_transposed<D, W>(rank, w, rows, m, dx, dense, site);
  }
};

}  // namespace typeshard::detail::mx
