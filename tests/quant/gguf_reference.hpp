// Random weights in each format, with their values by the formats' own definitions, and a GGUF file of them.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <random>
#include <string>
#include <vector>

#include "support/ranks.hpp"
#include "typeshard/quantized_files.hpp"

namespace gguf_reference {

using typeshard::Index;
using typeshard::QuantType;

struct Type {
  QuantType type;
  const char* name;
  std::uint32_t id;
  int values, bytes;
  // Where a block's f16 fields are; -1 for none.
  int halves[2];
};

inline constexpr Type types[] = {
    {QuantType::q8_0, "Q8_0", 8, 32, 34, {0, -1}},      {QuantType::q4_0, "Q4_0", 2, 32, 18, {0, -1}},
    {QuantType::q4_1, "Q4_1", 3, 32, 20, {0, 2}},       {QuantType::q5_0, "Q5_0", 6, 32, 22, {0, -1}},
    {QuantType::q5_1, "Q5_1", 7, 32, 24, {0, 2}},       {QuantType::q4_k, "Q4_K", 12, 256, 144, {0, 2}},
    {QuantType::q5_k, "Q5_K", 13, 256, 176, {0, 2}},    {QuantType::q6_k, "Q6_K", 14, 256, 210, {208, -1}},
    {QuantType::iq4_nl, "IQ4_NL", 20, 32, 18, {0, -1}}, {QuantType::mxfp4, "MXFP4", 39, 32, 17, {-1, -1}},
    {QuantType::f16, "F16", 1, 1, 2, {0, -1}},          {QuantType::bf16, "BF16", 30, 1, 2, {-1, -1}},
    {QuantType::f32, "F32", 0, 1, 4, {-1, -1}}};

template <class T>
float number_at(const std::uint8_t* bytes) {
  T value;
  std::memcpy(static_cast<void*>(&value), bytes, sizeof value);
  return static_cast<float>(value);
}

inline float k_value(const std::uint8_t* b, int i, bool has_fifth) {
  const std::uint8_t* s = b + 4;
  const int j = i / 32;
  const int scale = j < 4 ? s[j] % 64 : s[j + 4] % 16 + s[j - 4] / 64 * 16;
  const int min = j < 4 ? s[j + 4] % 64 : s[j + 4] / 16 + s[j] / 64 * 16;
  const int byte = b[(has_fifth ? 48 : 16) + 32 * (i / 64) + i % 32];
  const int q = (j % 2 == 0 ? byte % 16 : byte / 16) + (has_fifth && (b[16 + i % 32] & 1 << j) != 0 ? 16 : 0);
  return number_at<typeshard::f16>(b) * float(scale) * float(q) - number_at<typeshard::f16>(b + 2) * float(min);
}

inline float value_of(QuantType type, const std::uint8_t* b, int i) {
  using typeshard::f16;
  const auto low = [&](int at) { return i < 16 ? b[at + i] % 16 : b[at + i - 16] / 16; };
  const auto five = [&](int at) { return low(at + 4) + ((b[at + i / 8] & 1 << i % 8) != 0 ? 16 : 0); };
  constexpr float levels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  constexpr float e2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
  const float d = number_at<f16>(b);
  switch (type) {
    case QuantType::q8_0:
      return d * number_at<std::int8_t>(b + 2 + i);
    case QuantType::q4_0:
      return d * float(low(2) - 8);
    case QuantType::q4_1:
      return d * float(low(4)) + number_at<f16>(b + 2);
    case QuantType::q5_0:
      return d * float(five(2) - 16);
    case QuantType::q5_1:
      return d * float(five(4)) + number_at<f16>(b + 2);
    case QuantType::q4_k:
      return k_value(b, i, false);
    case QuantType::q5_k:
      return k_value(b, i, true);
    case QuantType::q6_k: {
      const int h = i / 128, g = i % 128 / 32, l = i % 32, byte = b[64 * h + 32 * (g % 2) + l];
      const int q = (g < 2 ? byte % 16 : byte / 16) + 16 * (b[128 + 32 * h + l] >> 2 * g & 3);
      return number_at<f16>(b + 208) * number_at<std::int8_t>(b + 192 + i / 16) * float(q - 32);
    }
    case QuantType::iq4_nl:
      return d * levels[low(2)];
    case QuantType::mxfp4:
      return std::ldexp(e2m1[low(1)], b[0] - 127);
    case QuantType::f16:
      return d;
    case QuantType::bf16:
      return number_at<typeshard::bf16>(b);
    default:
      return number_at<float>(b);
  }
}

struct Weight {
  std::string name;
  std::uint32_t id;
  std::vector<Index> shape;
  std::vector<std::uint8_t> bytes{};
  std::vector<float> values{};
};

// Of magnitudes up to about 1. Some of the scales are negative, and some subnormal.
inline Weight random_weight(std::string name, const Type& type, std::vector<Index> shape, unsigned seed = 1) {
  Weight weight{std::move(name), type.id, std::move(shape)};
  std::mt19937 random(seed * 100 + type.id);
  const auto uniform = [&] { return float(random() % 2001) / 1000 - 1; };
  const bool is_wide = type.type == QuantType::q8_0 || type.type == QuantType::iq4_nl;
  const float scale = type.values == 1 ? 1 : (type.values == 256 ? 4e-4F : (is_wide ? 0.008F : 0.06F));
  for (Index n = 0; n < *typeshard::detail::checked_element_count(weight.shape); n += type.values) {
    std::array<std::uint8_t, 256> block{};
    for (int i = 0; i < type.bytes; ++i) block[std::size_t(i)] = std::uint8_t(random());
    const auto put = [&](int at, auto value) { std::memcpy(&block[std::size_t(at)], &value, sizeof value); };
    for (const int at : type.halves) {
      if (at >= 0) put(at, typeshard::f16(uniform() * scale));
    }
    if (type.type == QuantType::mxfp4) block[0] = std::uint8_t(random() % 9 == 0 ? random() % 3 : 122 + random() % 3);
    if (type.type == QuantType::bf16) put(0, typeshard::bf16(uniform()));
    if (type.type == QuantType::f32) put(0, uniform());
    weight.bytes.insert(weight.bytes.end(), block.begin(), block.begin() + type.bytes);
    for (int i = 0; i < type.values; ++i) weight.values.push_back(value_of(type.type, block.data(), i));
  }
  return weight;
}

inline void write_gguf(const std::string& path, const std::vector<Weight>& weights) {
  std::string head = "GGUF", data;
  const auto put = [&](auto value) { head.append(reinterpret_cast<const char*>(&value), sizeof value); };
  put(3), put(weights.size()), put(Index{0});
  for (const Weight& weight : weights) {
    put(weight.name.size());
    head += weight.name;
    put(int(weight.shape.size()));
    for (std::size_t d = weight.shape.size(); d > 0; --d) put(weight.shape[d - 1]);
    put(weight.id), put(data.size());
    data.append(weight.bytes.begin(), weight.bytes.end());
    data.resize((data.size() + 31) / 32 * 32);
  }
  head.resize((head.size() + 31) / 32 * 32);
  std::ofstream(path, std::ios::binary) << head << data;
}

}  // namespace gguf_reference
