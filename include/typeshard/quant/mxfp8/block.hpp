// MXFP8 blocks in a row, as operands are rounded to them, and the plain values that every device's kernels for those
// take.
#pragma once

#include <concepts>
#include <cstdint>

#include "typeshard/core/device.hpp"
#include "typeshard/quant/formats/mxfp8.hpp"

namespace typeshard {

namespace detail::mx {

inline constexpr int block_values = quant::group_values;

// E4M3 values and their E8M0 scale. Kernels also name an operand that is a `quant::Piece` by this type.
struct Block {
  std::uint8_t values[block_values];
  std::uint8_t scale;
};

}  // namespace detail::mx

namespace detail {

// It stands for 32 elements.
template <>
inline constexpr bool is_plain_data<mx::Block> = false;

}  // namespace detail

namespace detail::mx {

inline constexpr Index block_bytes = sizeof(Block);
static_assert(block_bytes == block_values + 1);

template <class T>
concept Quantizable = Half<T> || std::same_as<T, float>;

// Kernels decode a value by moving its fields into an f16, which is then too small by this factor, subnormals included.
inline constexpr float half_factor = 256;

// `out` is [rows, ceil(length / 32)], with zeros after each row's end. x is [rows, length], or, if transposed,
// [length, rows].
template <Quantizable T>
struct Quantization {
  Index rows, length;
  const T* x;
  bool is_transposed;
  BlockScaling rule;
  Block* out;

  TYPESHARD_HOST_DEVICE Index blocks() const { return ceil_div(length, block_values); }
  Index bytes() const { return rows * blocks() * (block_bytes + block_values * Index{sizeof(T)}); }
};

template <Quantizable T>
struct Dequantization {
  Index blocks;
  const Block* x;
  T* out;

  Index bytes() const { return blocks * (block_bytes + block_values * Index{sizeof(T)}); }
};

// c [m, n] = a [m, blocks] times the transpose of b [n, blocks], summed in fp32. No size is 0. Each device overloads
// `scaled_mm` for it.
template <Quantizable X>
struct Product {
  Index m, n, blocks;
  const Block* a;
  const Block* b;
  X* c;
  // Between the rows of c.
  Index stride;
};

}  // namespace detail::mx
}  // namespace typeshard
