// A format: its encoding, and the ways into it. formats/ has one header for each, and formats.hpp lists them.
#pragma once

#include <cstdint>
#include <cstring>

#include "typeshard/quant/encoding.hpp"

namespace typeshard::detail::quant {

struct Format {
  const char* name;
  Encoding encoding;
  // The values of a row that have the same shared fields, and their bytes in a GGUF file.
  int block_values = group_values;
  int block_bytes = 0;
  // Reads group g of such a block. Null if GGUF has no such type.
  void (*read)(const std::uint8_t* block, int g, Group& out) = nullptr;
  // Null if the library does not quantise to the format.
  void (*quantize)(const float* values, Group& out) = nullptr;
};

// For GGUF's blocks of 32, whose first 16 codes are the low nibbles. That is their order in a Group too.
inline int nibble(const std::uint8_t* nibbles, int i) { return nibbles[i % 16] >> (i / 16 * 4) & 15; }

// Fields, and then 16 bytes of nibbles.
template <std::size_t FieldBytes>
void read_nibbles(const std::uint8_t* block, int /*g*/, Group& out) {
  std::memcpy(out.own, block, FieldBytes);
  std::memcpy(out.words, block + FieldBytes, 16);
}

// Fields, the fifth bits, and the nibbles.
template <std::size_t FieldBytes>
void read_five_bits(const std::uint8_t* block, int /*g*/, Group& out) {
  const std::uint8_t* fifth = block + FieldBytes;
  std::memcpy(out.own, block, FieldBytes);
  out.set_codes<5>([&](int i) { return nibble(fifth + 4, i) | (fifth[i / 8] >> (i % 8) & 1) << 4; });
}

// The value of the largest magnitude, the first of equals; or a NaN, if there is one.
inline float extreme_of(const float* values) {
  int at = 0;
  for (int i = 1; i < group_values; ++i) {
    if ((bits_of(values[i]) & 0x7fffffffU) > (bits_of(values[at]) & 0x7fffffffU)) at = i;
  }
  return values[at];
}

// Stores `scale` as an f16, and returns values / scale, or zeros where that is not finite.
inline auto scaled_by(float scale, const float* values, Group& out) {
  const f16 stored(scale);
  std::memcpy(out.own, &stored, sizeof stored);
  const float inverse = 1 / scale;
  const bool is_finite = __builtin_isfinite(scale) && __builtin_isfinite(inverse);
  return [=](int i) {
    // Rounded before anything is added to it, whatever the compiler would fuse.
    const volatile float scaled = is_finite ? values[i] * inverse : 0;
    return static_cast<float>(scaled);
  };
}

}  // namespace typeshard::detail::quant
