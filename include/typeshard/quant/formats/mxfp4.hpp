// MXFP4: an exponent e, and 32 E2M1 nibbles q. A value is 2^(e - 127) * q.
#pragma once

#include "typeshard/quant/format.hpp"

namespace typeshard::detail::quant {

// The table has twice the values, which are integers, so the scale is halved. A bf16 holds it exactly.
inline void read_mxfp4(const std::uint8_t* block, int g, Group& out) {
  read_nibbles<1>(block, g, out);
  const auto half = static_cast<std::uint16_t>(block[0] < 2 ? 0x20 << block[0] : (block[0] - 1) << 7);
  std::memcpy(out.own, &half, sizeof half);
}

inline constexpr Format mxfp4{"MXFP4",
                              {4,
                               Codes::table,
                               Scales::bf16,
                               128,
                               {128, 129, 130, 131, 132, 134, 136, 140, 128, 127, 126, 125, 124, 122, 120, 116}},
                              32,
                              17,
                              read_mxfp4};

}  // namespace typeshard::detail::quant
