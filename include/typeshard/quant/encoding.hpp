// What the kernels know of a format: a group of 32 values in a row is 32 codes, and scales. Every function here works
// on one row's words, on any device, and on vectors that hold those of several rows.
#pragma once

#include <cstdint>

#include "typeshard/core/kernel.hpp"

namespace typeshard::detail::quant {

inline constexpr int group_values = 32;

// What a code stands for, before it is scaled.
enum class Codes : std::uint8_t { integer, table, e4m3, f16, bf16, f32 };

// A group's own fields, and those that it shares with the others of its block, as `scales_of` reads them.
enum class Scales : std::uint8_t { none, f16, f16_and_min, bf16, e8m0, k_and_min, k_halves, shared_f32 };

struct Fields {
  int count = 0, width = 0;

  TYPESHARD_HOST_DEVICE constexpr int bytes() const { return count * width; }
};

struct Encoding {
  // Of a code, which makes as many 32-bit words of a group.
  int bits;
  Codes codes;
  Scales scales;
  // An integer code, or its entry in the table, is the value plus this.
  int zero = 0;
  std::uint8_t table[16] = {};

  TYPESHARD_HOST_DEVICE constexpr bool is_integer() const { return codes <= Codes::table; }
  // A value is its code times the first scale, plus the second.
  TYPESHARD_HOST_DEVICE constexpr bool has_min() const {
    return scales == Scales::f16_and_min || scales == Scales::k_and_min;
  }
  // The second scale is that of the last 16 values.
  TYPESHARD_HOST_DEVICE constexpr bool has_halves() const { return scales == Scales::k_halves; }

  TYPESHARD_HOST_DEVICE constexpr Fields own() const {
    constexpr Fields by_scales[] = {{}, {1, 2}, {2, 2}, {1, 2}, {1, 1}, {2, 1}, {2, 1}, {}};
    return by_scales[static_cast<int>(scales)];
  }
  TYPESHARD_HOST_DEVICE constexpr Fields shared() const {
    constexpr Fields by_scales[] = {{}, {}, {}, {}, {}, {2, 2}, {1, 2}, {1, 4}};
    return by_scales[static_cast<int>(scales)];
  }
};

// A power of two, of which the least is subnormal; or NaN.
struct E8m0 {
  std::uint8_t exponent;
};

// `Value` is a float or a vector. read(T{}, fields, i) gives field i, of type T.
template <class Value, class Read>
TYPESHARD_KERNEL void scales_of(Scales scales, const Read& read, const std::byte* own, const std::byte* shared,
                                Value& first, Value& second) {
  second = Value{};
  switch (scales) {
    case Scales::f16_and_min:
      second = read(f16{}, own, 1);
      [[fallthrough]];
    case Scales::f16:
      first = read(f16{}, own, 0);
      return;
    case Scales::bf16:
      first = read(bf16{}, own, 0);
      return;
    case Scales::e8m0:
      first = read(E8m0{}, own, 0);
      return;
    case Scales::k_and_min:
      first = read(f16{}, shared, 0) * read(std::int8_t{}, own, 0);
      second = -(read(f16{}, shared, 1) * read(std::int8_t{}, own, 1));
      return;
    case Scales::k_halves:
      first = read(f16{}, shared, 0) * read(std::int8_t{}, own, 0);
      second = read(f16{}, shared, 0) * read(std::int8_t{}, own, 1);
      return;
    case Scales::shared_f32:
      first = read(float{}, shared, 0);
      return;
    default:
      first = second + 1.0F;
  }
}

// Codes 4 * step to 4 * step + 3, a byte each, where word(i) gives the group's words. Words 0 to 3 have the low four
// bits of steps 0 to 3 in their low nibbles, and of steps 4 to 7 in their high ones. The words after them have the
// rest.
template <int Bits, class Word>
TYPESHARD_KERNEL auto codes_of(const Word& word, int step) {
  if constexpr (Bits == 8) {
    return word(step);
  } else {
    constexpr int extra = Bits - 4;
    const auto low = (word(step % 4) >> (step / 4 * 4)) & 0x0f0f0f0fU;
    if constexpr (extra == 0) {
      return low;
    } else {
      const int at = step * extra % 8;
      const auto high = word(4 + step * extra / 8);
      return low | ((at < 4 ? high << (4 - at) : high >> (at - 4)) & (extra == 1 ? 0x10101010U : 0x30303030U));
    }
  }
}

// One group of one row, apart from its neighbours: the form in which it is read, quantised and sent.
struct Group {
  std::uint8_t own[4];
  std::uint8_t shared[4];
  std::uint32_t words[32];

  // From code(i), for each of the 32.
  template <int Bits, class Code>
  void set_codes(const Code& code) {
    constexpr int extra = Bits - 4;
    std::uint8_t bytes[group_values];
    for (int i = 0; i < group_values; ++i) bytes[i] = static_cast<std::uint8_t>(code(i));
    std::uint32_t steps[8];
    __builtin_memcpy(steps, bytes, sizeof steps);
    for (int i = 0; i < Bits; ++i) words[i] = Bits == 8 ? steps[i] : 0;
    for (int step = 0; Bits < 8 && step < 8; ++step) {
      words[step % 4] |= (steps[step] & 0x0f0f0f0fU) << (step / 4 * 4);
      words[4 + step * extra / 8] |= ((steps[step] >> 4U) & 0x03030303U) << (step * extra % 8);
    }
  }
};

}  // namespace typeshard::detail::quant
