// Q4_0: an f16 d, and 32 nibbles q. A value is d * (q - 8).
#pragma once

#include "typeshard/quant/format.hpp"

namespace typeshard::detail::quant {

// As ggml does, to the bit.
inline void quantize_q4_0(const float* values, Group& out) {
  const auto scaled = scaled_by(extreme_of(values) / -8, values, out);
  out.set_codes<4>([&](int i) { return min(15, static_cast<int>(scaled(i) + 8.5F)); });
}

inline constexpr Format q4_0{"Q4_0", {4, Codes::integer, Scales::f16, 8}, 32, 18, read_nibbles<2>, quantize_q4_0};

}  // namespace typeshard::detail::quant
