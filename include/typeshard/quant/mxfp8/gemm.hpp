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

// Of a [m, k] and b [n, k], both in blocks along k.
template <Device D, Quantizable X>
[[gnu::noinline]] void block_gemm(Rank& rank, Index m, Index n, Index k, const Block* a, const Block* b, X* c,
                                  const CallSite& site) {
  if (m == 0 || n == 0) return;
  if (k == 0) return rank.queue().fill(reinterpret_cast<std::byte*>(c), m * n, sizeof(X), 0);
  scaled_mm(D{}, rank, Product<X>{m, n, ceil_div(k, block_values), a, b, c}, site);
}

// Takes the place of `DefaultGemm`. Blocks start at each matrix's first element, so groups share no scale.
template <BlockScaling Rule>
struct Gemm {
  // Rounding is not linear.
  static constexpr PartialGradient partial_gradient = PartialGradient::reduced;

  template <Device D, Transpose B, Quantizable X, Quantizable W>
  static void run(Rank& rank, const detail::Product<X, W>& p, const CallSite& site) {
    const QuantizedMatrix<D> b(rank, Quantization<W>{p.n, p.k, p.b, B != Transpose::nt, Rule, nullptr}, site);
    const QuantizedMatrix<D> a(rank, Quantization<X>{p.m, p.k, p.a, B == Transpose::tn, Rule, nullptr}, site);
    block_gemm<D>(rank, p.m, p.n, p.k, a.blocks(), b.blocks(), p.c, site);
  }

  // With a stored weight. For the input's gradient it has no original to round along its outputs, so its values are
  // used as they are, a few columns at a time.
  template <Device D, Transpose B, Quantizable X>
  static void run(Rank& rank, const detail::Product<X, Block>& p, const CallSite& site) {
    if constexpr (B == Transpose::nt) {
      const QuantizedMatrix<D> a(rank, Quantization<X>{p.m, p.k, p.a, false, Rule, nullptr}, site);
      block_gemm<D>(rank, p.m, p.n, p.k, a.blocks(), p.b, p.c, site);
    } else {
      using W = std::conditional_t<Half<X>, bf16, float>;
      const Index blocks = p.n / block_values;
      const Index width = min(blocks, max(2, (Index{1} << 16) / max(p.k, 1)));
      const Workspace panel(rank, p.k * width * block_values * Index{sizeof(W)}, site);
      const Workspace tile(rank, p.m * width * block_values * Index{sizeof(X)}, site);
      for (Index first = 0; p.m > 0 && first < blocks; first += width) {
        const Dequantization<W> part{p.k, min(width, blocks - first), p.b + first, blocks,
                                     reinterpret_cast<W*>(panel.data())};
        const Index columns = part.blocks * block_values;
        run_kernel<D>(rank.queue(), part);
        gemm<D, B>(rank,
                   detail::Product<X, W>{p.m, columns, p.k, p.a, part.out, nullptr, reinterpret_cast<X*>(tile.data())},
                   site);
        rank.queue().copy(strided_rows(p.m, columns, columns, p.n), sizeof(X), tile.data(),
                          reinterpret_cast<std::byte*>(p.c + first * block_values));
      }
    }
  }

  template <class W>
  static const W* advance(const W* b, Index elements) {
    return b + (std::same_as<W, Block> ? elements / block_values : elements);
  }
};

}  // namespace typeshard::detail::mx
