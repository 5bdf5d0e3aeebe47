// Q8_0: an f16 d, and 32 signed bytes q. A value is d * q.
#pragma once

#include "typeshard/quant/format.hpp"

namespace typeshard::detail::quant {

inline void read_q8_0(const std::uint8_t* block, int /*g*/, Group& out) {
  std::memcpy(out.own, block, 2);
  out.set_codes<8>([&](int i) { return block[2 + i] ^ 128; });
}

// As ggml does, to the bit.
inline void quantize_q8_0(const float* values, Group& out) {
  const auto scaled = scaled_by(__builtin_fabsf(extreme_of(values)) / 127, values, out);
  out.set_codes<8>([&](int i) {
    const double q = scaled(i);
    return static_cast<int>(q + __builtin_copysign(0.5, q)) + 128;
  });
}

inline constexpr Format q8_0{"Q8_0", {8, Codes::integer, Scales::f16, 128}, 32, 34, read_q8_0, quantize_q8_0};

}  // namespace typeshard::detail::quant
