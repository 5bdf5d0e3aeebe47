// Q5_K: as Q4_K, with 32 bytes of fifth bits before the nibbles.
#pragma once

#include "typeshard/quant/formats/q4_k.hpp"

namespace typeshard::detail::quant {

inline void read_q5_k(const std::uint8_t* block, int g, Group& out) {
  read_k_scales(block, g, out);
  out.set_codes<5>([&](int i) { return k_nibble(block + 48, g, i) | (block[16 + i] >> g & 1) << 4; });
}

inline constexpr Format q5_k{"Q5_K", {5, Codes::integer, Scales::k_and_min}, 256, 176, read_q5_k};

}  // namespace typeshard::detail::quant
