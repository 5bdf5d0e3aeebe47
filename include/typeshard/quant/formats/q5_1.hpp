// Q5_1: f16s d and m, and 32 codes q of five bits. A value is d * q + m.
#pragma once

#include "typeshard/quant/format.hpp"

namespace typeshard::detail::quant {

inline constexpr Format q5_1{"Q5_1", {5, Codes::integer, Scales::f16_and_min}, 32, 24, read_five_bits<4>};

}  // namespace typeshard::detail::quant
