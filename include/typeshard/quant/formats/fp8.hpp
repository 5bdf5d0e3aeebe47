// E4M3 values, as safetensors files have them, beside a tensor of scales.
#pragma once

#include "typeshard/quant/format.hpp"

namespace typeshard::detail::quant {

// Each row keeps its own copy of its tile's scale.
inline constexpr Format fp8_block{"FP8_BLOCK", {8, Codes::e4m3, Scales::shared_f32}, 128};

}  // namespace typeshard::detail::quant
