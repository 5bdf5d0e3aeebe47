// How the GPU's products divide their work and their workspace memory. Dry runs read it too, so it needs no CUDA.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/core/kernel.hpp"

namespace typeshard::detail::gpu {

// Parts of workspace memory start where cuBLASLt likes its matrices to.
inline Index room_for(Index bytes) { return ceil_div(bytes, 256) * 256; }

// Up to this many rows, reading 16-bit weights as they are beats widening them for cuBLASLt.
inline constexpr int few_rows = 8;

template <Transpose B, class X, class W>
inline constexpr bool has_few_rows_kernel = B == Transpose::nt && std::same_as<X, float> && Half<W>;

// Where fp32 copies lie in a product's workspace memory, so that the sum is in fp32 and is rounded once. cuBLASLt wants
// a and b of one type, and a bias of the result's.
struct Widened {
  Index a = 0, b = 0, c = 0, bytes = 0;
  bool has_c = false;

  template <Floating X, Floating W>
  explicit Widened(const Product<X, W>& p) {
    constexpr bool is_mixed = !std::same_as<X, W>;
    if (p.m == 0 || p.n == 0 || p.k == 0) return;
    if (is_mixed && Half<X>) a = take(p.m * p.k);
    if (is_mixed && Half<W>) b = take(p.n * p.k);
    has_c = Half<X> && (is_mixed || p.bias != nullptr);
    if (has_c) c = take(p.m * p.n);
  }

 private:
  Index take(Index floats) { return std::exchange(bytes, bytes + room_for(floats * 4)); }
};

template <Transpose B, Element X, Element W>
Index product_workspace([[maybe_unused]] const Product<X, W>& p) {
  if constexpr (Integer<X>) {
    return 0;
  } else {
    return has_few_rows_kernel<B, X, W> && p.m <= few_rows ? 0 : Widened(p).bytes;
  }
}

}  // namespace typeshard::detail::gpu
