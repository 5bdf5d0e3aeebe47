// Q6_K: 256 codes q of six bits; a signed byte of scale for each 16; an f16 d. A value is d * scale * (q - 32).
#pragma once

#include "typeshard/quant/format.hpp"

namespace typeshard::detail::quant {

inline void read_q6_k(const std::uint8_t* block, int g, Group& out) {
  const int low = g / 4 * 64 + g % 2 * 32, high = 128 + g / 4 * 32, scales = 192 + 2 * g;
  std::memcpy(out.own, block + scales, 2);
  std::memcpy(out.shared, block + 208, 2);
  out.set_codes<6>(
      [&](int i) { return (block[low + i] >> (g % 4 / 2 * 4) & 15) | (block[high + i] >> (g % 4 * 2) & 3) << 4; });
}

inline constexpr Format q6_k{"Q6_K", {6, Codes::integer, Scales::k_halves, 32}, 256, 210, read_q6_k};

}  // namespace typeshard::detail::quant
