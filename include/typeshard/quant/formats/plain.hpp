// Matrices that are not quantised, among those that are.
#pragma once

#include "typeshard/quant/format.hpp"

namespace typeshard::detail::quant {

template <Floating T>
void store_plain(const float* values, Group& out) {
  T stored[group_values];
  for (int i = 0; i < group_values; ++i) stored[i] = T(values[i]);
  std::memcpy(out.words, stored, sizeof stored);
}

template <Floating T>
void read_plain(const std::uint8_t* block, int /*g*/, Group& out) {
  std::memcpy(out.words, block, group_values * sizeof(T));
}

inline constexpr Format plain_f16{"F16", {16, Codes::f16, Scales::none}, 32, 64, read_plain<f16>, store_plain<f16>};
inline constexpr Format plain_bf16{"BF16",           {16, Codes::bf16, Scales::none}, 32, 64, read_plain<bf16>,
                                   store_plain<bf16>};
inline constexpr Format plain_f32{
    "F32", {32, Codes::f32, Scales::none}, 32, 128, read_plain<float>, store_plain<float>};

}  // namespace typeshard::detail::quant
