// Puts activations into the groups that the CPU's kernels for quantised weights read.
#pragma once

#include <cstdint>
#include <utility>

#include "typeshard/backend/cpu/gemm_pack.hpp"
#include "typeshard/quant/panels.hpp"

namespace typeshard::detail::cpu {

// A group of a row of activations in 8 bits, for integer codes. A value is its byte times the scale, plus the offset.
struct RoundedGroup {
  std::uint32_t steps[8];
  float scale;
  // The offset, which multiplies the sum of a weight's group; and the sum of the values, which multiplies its min.
  float factors[2];
  // What takes the codes' zero off each dot product: those of the two halves, or that of the whole.
  std::uint32_t start[2];
};

// The same for other codes.
struct PlainGroup {
  float values[quant::group_values];
};

// Copies or rounds tiles [begin, end) of x [rows, length] into [tiles, groups, tile_rows]. The last row is repeated to
// fill its tile.
template <Floating X>
struct PrepareRows {
  quant::Panels b;
  const X* x;
  Index rows, length, tile_rows;
  void* out;

  // W groups at a time, so that each has a lane for its scale and its sums.
  template <int Bytes>
  TYPESHARD_INLINE static void run(const PrepareRows* arguments, Index begin, Index end) {
    constexpr int W = Bytes / 4;
    const PrepareRows p = *arguments;
    const Index per_tile = p.b.groups * p.tile_rows;
    X padded[W][quant::group_values];
    const X* from[W] = {};
    Index next = begin * per_tile, count = 0;
    for (Index tile = begin; tile < end; ++tile) {
      for (Index g = 0; g < p.b.groups; ++g) {
        const quant::GroupColumns at = p.b.places[g];
        for (Index row = tile * p.tile_rows; row < (tile + 1) * p.tile_rows; ++row) {
          from[count] = p.x + min(row, p.rows - 1) * p.length + at.column;
          if (at.end - at.begin < quant::group_values) from[count] = pad(from[count], at, padded[count]);
          ++count;
          if (count < W && next + count < end * per_tile) continue;
          for (Index i = count; i < W; ++i) from[i] = from[0];
          if (p.b.encoding.is_integer()) {
            round<W>(from, count, p.b.encoding, static_cast<RoundedGroup*>(p.out) + next);
          } else {
            for (Index i = 0; i < count * quant::group_values; i += W) {
              store<W>(static_cast<PlainGroup*>(p.out)[next + i / quant::group_values].values + i % quant::group_values,
                       load<W>(from[i / quant::group_values] + i % quant::group_values));
            }
          }
          next += std::exchange(count, 0);
        }
      }
    }
  }

  [[gnu::noinline]] static const X* pad(const X* values, quant::GroupColumns at, X* group) {
    for (int i = 0; i < quant::group_values; ++i) group[i] = i >= at.begin && i < at.end ? values[i - at.begin] : X(0);
    return group;
  }

  // Lane i of v[0] becomes the largest, or the sum, of the lanes of v[i].
  template <bool IsSum, int Run = 1, int W>
  TYPESHARD_INLINE static void fold(Vec<std::int32_t, W> (&v)[W]) {
    TYPESHARD_UNROLL
    for (int i = 0; i < W; i += 2 * Run) {
      exchange_runs<Run>(v[i], v[i + Run], std::make_integer_sequence<int, W>{});
      v[i] = IsSum ? v[i] + v[i + Run] : vmax(v[i], v[i + Run]);
    }
    if constexpr (2 * Run < W) fold<IsSum, 2 * Run, W>(v);
  }

  // To 255 levels between the least and the largest, of which one is 0. A group's extreme often lies far from the
  // others, so that is much finer than levels about 0. An infinity or a NaN makes the scale a NaN.
  template <int W>
  TYPESHARD_INLINE static void round(const X* const (&from)[W], Index count, const quant::Encoding& e,
                                     RoundedGroup* out) {
    using Ints = Vec<std::int32_t, W>;
    using Floats = Vec<float, W>;
    constexpr int half = quant::group_values / 2;
    const auto nearest = [](const Floats& v) TYPESHARD_KERNEL_LAMBDA {
      return same_bits<Ints>(same_bits<Vec<std::uint32_t, W>>(v + 0x1.8p23F) << 16U) >> 16;
    };
    // The magnitudes, as bits, on each side of 0.
    Ints folded[W], below[W];
    for (int i = 0; i < W; ++i) {
      folded[i] = below[i] = Ints{};
      TYPESHARD_UNROLL
      for (int k = 0; k < quant::group_values; k += W) {
        const Ints bits = same_bits<Ints>(load<W>(from[i] + k));
        folded[i] = vmax(folded[i], bits);
        below[i] = vmax(below[i], bits ^ INT32_MIN);
      }
    }
    fold<false, 1, W>(folded);
    fold<false, 1, W>(below);
    const Ints is_infinite = (0x7f7fffff - vmax(folded[0], below[0])) >> 31;
    const Floats up = same_bits<Floats>(folded[0]) * 0.5F, down = same_bits<Floats>(below[0]) * 0.5F;
    // Below that, 127 over it would overflow.
    const auto radius = same_bits<Floats>(vmax(same_bits<Ints>(up + down), same_bits<Ints>(broadcast<W>(0x1p-120F))));
    const Floats inverse = 127.0F / radius;
    const Ints zero = nearest((down - up) * inverse);
    for (Index i = 0; i < count; ++i) {
      folded[i] = Ints{};
      TYPESHARD_UNROLL
      for (int k = 0; k < quant::group_values; k += W) {
        Ints q = vmax(nearest(load<W>(from[i] + k) * inverse[i]) + zero[i], Ints{} - 127);
        q = q < 127 ? q : 127;
        store<W>(reinterpret_cast<std::int8_t*>(out[i].steps) + k, q);
        // The two halves' sums share a lane.
        folded[i] += k < half ? q : q * 65536;
      }
    }
    // The lanes past `count` must not overflow.
    for (Index i = count; i < W; ++i) folded[i] = folded[0];
    fold<true, 1, W>(folded);
    const Ints high = (folded[0] + 32768) >> 16, low = folded[0] - high * 65536;
    const auto scales = same_bits<Floats>(same_bits<Ints>(radius * (1.0F / 127)) | is_infinite);
    const Floats offsets = scales * __builtin_convertvector(-zero, Floats);
    const Floats sums = scales * __builtin_convertvector(low + high - zero * quant::group_values, Floats);
    const Ints first = (e.has_halves() ? low : low + high) * -e.zero, second = high * -e.zero;
    for (Index i = 0; i < count; ++i) {
      out[i].scale = scales[i];
      out[i].factors[0] = offsets[i];
      out[i].factors[1] = sums[i];
      out[i].start[0] = static_cast<std::uint32_t>(first[i]);
      out[i].start[1] = static_cast<std::uint32_t>(second[i]);
    }
  }
};

}  // namespace typeshard::detail::cpu
