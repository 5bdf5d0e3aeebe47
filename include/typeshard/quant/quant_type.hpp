// Names the formats of quantised weights.
#pragma once

#include <cstdint>

namespace typeshard {

/// How a `QuantizedTensor` is stored. The first ten are GGUF's types of those names. `fp8_block` is E4M3 with a float
/// scale for each 128 × 128 tile. The last three are plain, as some matrices of a quantised model are.
enum class QuantType : std::uint8_t {
  q8_0,
  q4_0,
  q4_1,
  q5_0,
  q5_1,
  q4_k,
  q5_k,
  q6_k,
  iq4_nl,
  mxfp4,
  mxfp8,
  fp8_block,
  f16,
  bf16,
  f32
};

}  // namespace typeshard
