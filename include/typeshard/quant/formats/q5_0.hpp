// Q5_0: an f16 d, and 32 codes q of five bits. A value is d * (q - 16).
#pragma once

#include "typeshard/quant/format.hpp"

namespace typeshard::detail::quant {

inline constexpr Format q5_0{"Q5_0", {5, Codes::integer, Scales::f16, 16}, 32, 22, read_five_bits<2>};

}  // namespace typeshard::detail::quant
