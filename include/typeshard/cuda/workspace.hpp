// How the GPU's kernels divide their work and their scratch memory. Dry runs read it too, so it needs no CUDA.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/core/attention_arguments.hpp"
#include "typeshard/core/kernel_arguments.hpp"

namespace typeshard::detail::gpu {

// Up to this many rows, reading 16-bit weights as they are beats widening them for cuBLASLt.
inline constexpr int few_rows = 8;

template <RightOperand B, class X, class W>
inline constexpr bool has_few_rows_kernel = B == RightOperand::weight && std::same_as<X, float> && Half<W>;

// Where fp32 copies lie in a product's scratch memory, so that the sum is in fp32 and is rounded once. cuBLASLt wants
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
  Index take(Index floats) { return std::exchange(bytes, bytes + ceil_div(floats * 4, 256) * 256); }
};

template <RightOperand B, Element X, Element W>
Index product_workspace([[maybe_unused]] const Product<X, W>& p) {
  if constexpr (Integer<X>) {
    return 0;
  } else {
    return has_few_rows_kernel<B, X, W> && p.m <= few_rows ? 0 : Widened(p).bytes;
  }
}

namespace attention {

// Up to this many rows of queries are not packed, and take the keys `span_keys` at a time.
inline constexpr Index few_query_rows = 16;
inline constexpr int span_keys = 128;

// Operands are padded to what tensor cores take. A tile has about twice as many scores as the queries and keys have
// elements, so memory is linear in the tokens.
struct Tiling {
  static constexpr Index tile_unit = 128;

  explicit Tiling(const AttentionSizes& n)
      : matrices_(n.batch * n.heads),
        head_dim_(padded(n.head_dim)),
        value_dim_(padded(n.value_dim)),
        keys_(padded(n.keys)) {
    constexpr Index most_scores = Index{1} << 25;
    const Index scores = lesser(2 * (n.rows() + keys_) * greater(head_dim_, value_dim_), most_scores / matrices_);
    tile_rows_ = lesser(n.rows(), whole_units(scores / lesser(keys_, 2048)));
    tile_keys_ = lesser(keys_, whole_units(scores / tile_rows_));
  }

  static Index padded(Index length) { return greater(ceil_div(length, 8), 1) * 8; }
  static Index whole_units(Index most) { return greater(most / tile_unit, 1) * tile_unit; }
  Index tile_scores() const { return matrices_ * tile_rows_ * tile_keys_; }

  Index matrices_;
  // Padded.
  Index head_dim_, value_dim_, keys_;
  Index tile_rows_ = 0, tile_keys_ = 0;
};

}  // namespace attention
}  // namespace typeshard::detail::gpu
