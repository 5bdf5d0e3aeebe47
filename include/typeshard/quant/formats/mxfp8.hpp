// MXFP8: an exponent e, and 32 E4M3 bytes q. A value is 2^(e - 127) * q.
#pragma once

#include <cstdint>

#include "typeshard/quant/format.hpp"

namespace typeshard {

/// How a block's scale follows from its largest magnitude, `amax`.
enum class BlockScaling : std::uint8_t {
  /// Transformer Engine's: `amax / 448`, rounded up to a power of two.
  round_up,
  /// The OCP specification's: `2^(floor(log2(amax)) - 8)`, under which the largest values may saturate.
  floor,
};

namespace detail::mx {

inline constexpr std::uint32_t nan_value = 0x7f;
inline constexpr std::uint32_t nan_scale = 0xff;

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

}  // namespace detail::mx

namespace detail::quant {

inline void quantize_mxfp8(const float* values, Group& out) {
  const std::uint32_t scale = mx::scale_for(bits_of(extreme_of(values)) & 0x7fffffffU, BlockScaling::round_up);
  out.own[0] = static_cast<std::uint8_t>(scale);
  out.set_codes<8>([&](int i) {
    return scale == mx::nan_scale ? mx::nan_value : mx::encode_value(values[i] * mx::inverse_scale(scale));
  });
}

inline constexpr Format mxfp8{"MXFP8", {8, Codes::e4m3, Scales::e8m0}, 32, 0, nullptr, quantize_mxfp8};

}  // namespace detail::quant
}  // namespace typeshard
