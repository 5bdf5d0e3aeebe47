// Q4_K: f16s d and dmin; a scale and a min of six bits for each of 8 groups; 256 nibbles q. A value is
// d * scale * q - dmin * min.
#pragma once

#include "typeshard/quant/format.hpp"

namespace typeshard::detail::quant {

// The last four groups have their top two bits in the first four groups' bytes.
inline void read_k_scales(const std::uint8_t* block, int g, Group& out) {
  const std::uint8_t* packed = block + 4;
  std::memcpy(out.shared, block, 4);
  for (int field = 0; field < 2; ++field) {
    const int first = packed[4 * field + g % 4];
    out.own[field] =
        static_cast<std::uint8_t>(g < 4 ? first & 63 : (packed[g + 4] >> (4 * field) & 15) | first >> 6 << 4);
  }
}

// Two groups share 32 bytes.
inline int k_nibble(const std::uint8_t* nibbles, int g, int i) { return nibbles[g / 2 * 32 + i] >> (g % 2 * 4) & 15; }

inline void read_q4_k(const std::uint8_t* block, int g, Group& out) {
  read_k_scales(block, g, out);
  out.set_codes<4>([&](int i) { return k_nibble(block + 16, g, i); });
}

inline constexpr Format q4_k{"Q4_K", {4, Codes::integer, Scales::k_and_min}, 256, 144, read_q4_k};

}  // namespace typeshard::detail::quant
