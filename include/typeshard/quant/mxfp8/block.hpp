// The MXFP8 format, and the plain values that every device's kernels for it take. cpu.hpp, cuda.cuh and dry.hpp
// hold those, so that only programs that use MXFP8 parse them.
#pragma once

#include <concepts>
#include <cstdint>

#include "typeshard/core/device.hpp"
#include "typeshard/core/element.hpp"

namespace typeshard {

/// How a block's scale follows from its largest magnitude, `amax`.
enum class BlockScaling : std::uint8_t {
  /// Transformer Engine's: `amax / 448`, rounded up to a power of two.
  round_up,
  /// The OCP specification's: `2^(floor(log2(amax)) - 8)`, under which the largest values may saturate.
  floor,
};

namespace detail::mx {

inline constexpr int block_values = 32;

// E4M3 values and their E8M0 scale. They lie together, so that one transfer moves both.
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

inline constexpr std::uint32_t nan_value = 0x7f;
inline constexpr std::uint32_t nan_scale = 0xff;

template <class T>
concept Quantizable = Half<T> || std::same_as<T, float>;

// `amax` is the largest of the magnitudes' bits, which is a NaN's if there is one.
TYPESHARD_HOST_DEVICE constexpr std::uint32_t scale_for(std::uint32_t amax, BlockScaling rule) {
  if (amax >= 0x7f800000U) return amax == 0x7f800000U ? nan_scale - 1 : nan_scale;
  if (rule == BlockScaling::floor) return amax >> 23U > 8 ? (amax >> 23U) - 8 : 0;
  const std::uint32_t ratio = bits_of(float_of(amax) * (1.0F / 448.0F));
  return ratio <= 0x400000U ? 0 : (ratio + 0x7fffffU) >> 23U;
}

// 2^(scale - 127), of which the least is subnormal.
TYPESHARD_HOST_DEVICE constexpr float scale_value(std::uint32_t scale) {
  return float_of((scale << 23U) | (scale == 0 || scale == nan_scale ? 0x400000U : 0U));
}

// Not of NaN.
TYPESHARD_HOST_DEVICE constexpr float inverse_scale(std::uint32_t scale) { return scale_value(254 - scale); }

// To the nearest even, saturating. Not of NaN.
TYPESHARD_HOST_DEVICE constexpr std::uint32_t encode_value(float x) {
  const std::uint32_t sign = (bits_of(x) >> 24U) & 0x80U;
  const std::uint32_t magnitude = bits_of(x) & 0x7fffffffU;
  if (magnitude >= bits_of(448.0F)) return sign | 0x7eU;
  // Floats near 2^14 are spaced like subnormal values, so the addition does the rounding.
  if (magnitude < bits_of(0x1p-6F)) return sign | (bits_of(float_of(magnitude) + 0x1p14F) - bits_of(0x1p14F));
  return sign | (((magnitude + 0x7ffffU + ((magnitude >> 20U) & 1U)) >> 20U) - (120U << 3U));
}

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

// `out` is dense, and takes the first `blocks` of each row; rows lie `stride` blocks apart.
template <Quantizable T>
struct Dequantization {
  Index rows, blocks;
  const Block* x;
  Index stride;
  T* out;

  Index bytes() const { return rows * blocks * (block_bytes + block_values * Index{sizeof(T)}); }
};

// c [m, n] = a [m, blocks] times the transpose of b [n, blocks], summed in fp32. No size is 0. Each device overloads
// `scaled_mm` for it.
template <Quantizable X>
struct Product {
  Index m, n, blocks;
  const Block* a;
  const Block* b;
  X* c;
};

}  // namespace detail::mx
}  // namespace typeshard
