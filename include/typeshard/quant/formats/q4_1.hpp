// Q4_1: f16s d and m, and 32 nibbles q. A value is d * q + m.
#pragma once

#include "typeshard/quant/format.hpp"

namespace typeshard::detail::quant {

inline constexpr Format q4_1{"Q4_1", {4, Codes::integer, Scales::f16_and_min}, 32, 20, read_nibbles<4>};

}  // namespace typeshard::detail::quant
