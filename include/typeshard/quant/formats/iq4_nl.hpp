// IQ4_NL: an f16 d, and 32 nibbles q. A value is d * table[q].
#pragma once

#include "typeshard/quant/format.hpp"

namespace typeshard::detail::quant {

inline constexpr Format iq4_nl{
    "IQ4_NL",
    {4, Codes::table, Scales::f16, 128, {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241}},
    32,
    18,
    read_nibbles<2>};

}  // namespace typeshard::detail::quant
