// How quantised rows lie in any device's memory. 16 rows make a panel, which has one group of all its rows after
// another. Each word and each field of a group lies side by side for the 16, so that one vector holds it for them all.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "typeshard/quant/encoding.hpp"

namespace typeshard::detail::quant {

inline constexpr Index panel_rows = 16;
inline constexpr Index word_stride = 4 * panel_rows;

// Groups start at multiples of 32 in the whole tensor's rows. A rank keeps each group of which it has a part, whole.
struct GroupColumns {
  // The column, in the rank's piece, of the group's value number `begin`. It has those from there to `end`.
  std::int32_t column;
  std::int16_t begin, end;
};

// Where a group's words and its shared fields are in a panel. Its own fields follow its words.
struct GroupPlace : GroupColumns {
  std::int32_t words, shared;
};

// Rows of one format. The last panel is filled up with zeros.
struct Panels {
  Encoding encoding;
  Index groups;
  Index panel_bytes;
  const GroupPlace* places;
  std::byte* data;

  TYPESHARD_HOST_DEVICE std::byte* panel_of(Index row) const { return data + row / panel_rows * panel_bytes; }
};

TYPESHARD_KERNEL float value_of_e4m3(std::uint32_t code) {
  const std::uint32_t magnitude = code & 0x7fU;
  const float normal = float_of(magnitude == 0x7fU ? 0x7fc00000U : (magnitude << 20U) + (120U << 23U));
  return float_of(bits_of(magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F : normal) | (code & 0x80U) << 24U);
}

// Reads the words and fields of one of a panel's rows.
struct RowReader {
  const std::byte* words;
  Index lane;

  TYPESHARD_KERNEL std::uint32_t operator()(int i) const { return field<std::uint32_t>(words, i); }

  template <class T>
  TYPESHARD_KERNEL float operator()(T /*type*/, const std::byte* fields, int i) const {
    if constexpr (std::same_as<T, E8m0>) {
      const std::uint32_t e = field<std::uint8_t>(fields, i);
      return float_of(e << 23U | (e == 0 || e == 255 ? 0x400000U : 0U));
    } else if constexpr (Half<T>) {
      return half<T>(field<std::uint16_t>(fields, i));
    } else {
      return static_cast<float>(field<T>(fields, i));
    }
  }

  template <class T>
  TYPESHARD_KERNEL T field(const std::byte* fields, int i) const {
    return reinterpret_cast<const T*>(fields)[i * panel_rows + lane];
  }

  template <Half T>
  TYPESHARD_KERNEL static float half(std::uint32_t bits) {
    return std::same_as<T, f16> ? Binary16Format::decode(bits & 0xffffU) : Bfloat16Format::decode(bits);
  }

  template <int Bits>
  TYPESHARD_KERNEL void bytes(const Encoding& e, float* out) const {
    for (int step = 0; step < 8; ++step) {
      const std::uint32_t codes = codes_of<Bits>(*this, step);
      for (int i = 0; i < 4; ++i) {
        const std::uint32_t code = codes >> (8 * i) & 255U;
        const int integer = static_cast<int>(Bits == 4 && e.codes == Codes::table ? e.table[code] : code) - e.zero;
        out[4 * step + i] = Bits == 8 && e.codes == Codes::e4m3 ? value_of_e4m3(code) : static_cast<float>(integer);
      }
    }
  }
};

// The 32 values of group g of a row.
TYPESHARD_KERNEL void decode_group(const Panels& p, Index row, Index g, float* out) {
  const Encoding& e = p.encoding;
  const std::byte* panel = p.panel_of(row);
  const RowReader read{panel + p.places[g].words, row % panel_rows};
  if (e.bits == 4) read.bytes<4>(e, out);
  if (e.bits == 5) read.bytes<5>(e, out);
  if (e.bits == 6) read.bytes<6>(e, out);
  if (e.bits == 8) read.bytes<8>(e, out);
  for (int i = 0; e.bits == 16 && i < group_values; ++i) {
    const std::uint32_t bits = read(i / 2) >> (i % 2 * 16);
    out[i] = e.codes == Codes::f16 ? RowReader::half<f16>(bits) : RowReader::half<bf16>(bits);
  }
  for (int i = 0; e.bits == 32 && i < group_values; ++i) out[i] = float_of(read(i));
  float first = 0, second = 0;
  scales_of(e.scales, read, read.words + e.bits * word_stride, panel + p.places[g].shared, first, second);
  // Each product with a min is exact, so it does not matter whether the addition is fused.
  for (int i = 0; i < group_values; ++i) out[i] *= e.has_halves() && i >= group_values / 2 ? second : first;
  for (int i = 0; e.has_min() && i < group_values; ++i) out[i] += second;
}

// Writes those that the piece has to their columns of `out`.
template <Floating T>
TYPESHARD_KERNEL void decode_columns(const Panels& p, Index row, Index g, T* out, Index first_column = 0) {
  float values[group_values];
  decode_group(p, row, g, values);
  const GroupColumns at = p.places[g];
  for (int i = at.begin; i < at.end; ++i) out[at.column - first_column + i - at.begin] = convert<T>(values[i]);
}

// For each of some rows' groups: `out` has a row of `stride` for each, whose first column is that of `first_group`.
template <Floating T>
struct DecodeTile {
  Panels panels;
  Index first_row, first_group, groups, stride;

  TYPESHARD_KERNEL void operator()(Index i, T* out) const {
    decode_columns(panels, first_row + i / groups, first_group + i % groups, out + i / groups * stride,
                   panels.places[first_group].column);
  }
};

struct Prepared;

// c [m, n] = a [m, k] times the transpose of rows [first_row, first_row + n) of b, plus bias [n] if that is not null.
// The rows of c lie `stride` apart. No size is 0. Each device overloads `quantized_mm` for it.
template <Floating X>
struct Product {
  Index m, n, k;
  const X* a;
  Panels b;
  Index first_row;
  const float* bias;
  X* c;
  Index stride;
  // May be null.
  Prepared* prepared = nullptr;
};

}  // namespace typeshard::detail::quant
