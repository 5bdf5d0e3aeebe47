// Encodes and decodes MXFP8 blocks in vectors.
#pragma once

#include <cstdint>

#include "typeshard/backend/cpu/gemm_pack.hpp"
#include "typeshard/quant/mxfp8/block.hpp"
#include "typeshard/runtime/rank.hpp"

namespace typeshard::detail {
namespace cpu {

#ifdef __x86_64__
// g++ 12 splits these conversions into many steps.
TYPESHARD_AVX2 inline void sign_extend(const Vec<std::int8_t, 16>& from, Vec<std::uint16_t, 16>& to) {
  asm("vpmovsxbw {%1, %0|%0, %1}" : "=x"(to) : "xm"(from));
}
#endif

// mx::scale_value of every scale, since a load is broadcast for free.
struct ScaleValues {
  float at[256] = {};

  constexpr ScaleValues() {
    for (std::uint32_t scale = 0; scale < 256; ++scale) at[scale] = mx::scale_value(scale);
  }
};
inline constexpr ScaleValues scale_values;

// The processor's own prefetcher stops at each page, so blocks are asked for this many bytes ahead.
inline constexpr Index prefetch_distance = 2048;

// A block's values without their scale, and too small by `half_factor`.
template <int W>
TYPESHARD_INLINE void decode_values(const mx::Block& block, Vec<float, W> (&out)[mx::block_values / W]) {
  constexpr int run = implies_avx2<W> ? 16 : 8;
  using Halves = Vec<std::uint16_t, run>;
  TYPESHARD_UNROLL
  for (int i = 0; i < mx::block_values; i += run) {
    Vec<std::int8_t, run> bytes;
    __builtin_memcpy(&bytes, block.values + i, sizeof bytes);
    Halves halves;
    if constexpr (implies_avx2<W>) {
      sign_extend(bytes, halves);
    } else {
      halves = __builtin_convertvector(bytes, Halves);
    }
    // The exponent's top bit now repeats the sign. Adding one to the magnitude carries into it only for NaN.
    halves <<= 7;
    halves ^= (halves + 0x80) & 0x4000;
    if constexpr (W == run) {
      out[i / W] = decode<f16, W>(halves);
    } else {
      out[i / W] = decode<f16, W>(half_of<0>(halves));
      out[i / W + 1] = decode<f16, W>(half_of<1>(halves));
    }
  }
}

// mx::encode_value of each lane, in its low byte.
template <int W>
TYPESHARD_INLINE Vec<std::int32_t, W> encode_values(const Vec<float, W>& v) {
  using Bits = Vec<std::int32_t, W>;
  const Bits bits = same_bits<Bits>(v);
  const Bits any = bits & 0x7fffffff;
  const Bits largest = broadcast<W>(static_cast<std::int32_t>(bits_of(448.0F)));
  const Bits magnitude = any < largest ? any : largest;
  const Bits power = vmax(magnitude & 0x7f800000, broadcast<W>(static_cast<std::int32_t>(bits_of(0x1p-6F))));
  // Floats 2^20 times as large are spaced like the values of this power, so the sum's low bits count those steps.
  const Bits steps =
      same_bits<Bits>(same_bits<Vec<float, W>>(magnitude) + same_bits<Vec<float, W>>(power + (20 << 23)));
  return (steps + (power >> 20) - (121 << 3)) | ((bits >> 24) & 0x80);
}

// Quantises `count` dense blocks of x, whose results lie `step` blocks apart.
struct EncodeBlocks {
  template <int Bytes, mx::Quantizable T>
  TYPESHARD_INLINE static void run(Index count, const T* x, BlockScaling rule, mx::Block* out, Index step) {
    constexpr int w = Bytes / 4;
    constexpr int vectors = mx::block_values / w;
    using Bits = Vec<std::int32_t, w>;
    for (Index b = 0; b < count; ++b) {
      mx::Block& block = out[b * step];
      Vec<float, w> v[vectors];
      Bits amax{};
      prefetch(x + b * mx::block_values, prefetch_distance);
      prefetch(x + b * mx::block_values + mx::block_values / 2, prefetch_distance);
      TYPESHARD_UNROLL
      for (int i = 0; i < vectors; ++i) {
        v[i] = load<w>(x + b * mx::block_values + Index{i} * w);
        amax = vmax(amax, same_bits<Bits>(v[i]) & 0x7fffffff);
      }
      const std::uint32_t scale = mx::scale_for(static_cast<std::uint32_t>(horizontal_max(amax)), rule);
      block.scale = static_cast<std::uint8_t>(scale);
      if (scale == mx::nan_scale) {
        __builtin_memset(block.values, mx::nan_value, sizeof block.values);
        continue;
      }
      const float inverse = scale_values.at[254 - scale];
      TYPESHARD_UNROLL
      for (int i = 0; i < vectors; ++i) {
        // Narrowing in one step would be done lane by lane.
        const auto halves = __builtin_convertvector(encode_values<w>(v[i] * inverse), Vec<std::uint16_t, w>);
        const auto bytes = __builtin_convertvector(halves, Vec<std::uint8_t, w>);
        __builtin_memcpy(block.values + Index{i} * w, &bytes, sizeof bytes);
      }
    }
  }
};

struct DecodeBlocks {
  template <int Bytes, mx::Quantizable T>
  TYPESHARD_INLINE static void run(Index count, const mx::Block* x, T* out) {
    constexpr int w = Bytes / 4;
    for (Index b = 0; b < count; ++b) {
      Vec<float, w> v[mx::block_values / w];
      prefetch(x + b, prefetch_distance);
      decode_values<w>(x[b], v);
      const float scale = scale_values.at[x[b].scale];
      TYPESHARD_UNROLL
      for (int i = 0; i < mx::block_values / w; ++i) {
        store<w>(out + b * mx::block_values + Index{i} * w, v[i] * mx::half_factor * scale);
      }
    }
  }
};

}  // namespace cpu

template <mx::Quantizable T>
void launch_kernel(Cpu /*device*/, Queue& /*queue*/, const mx::Quantization<T>& p) {
  const cpu::Isa isa = cpu::best_isa();
  const Index blocks = p.blocks();
  if (!p.is_transposed && p.length % mx::block_values == 0) {
    cpu::dispatch_on<cpu::EncodeBlocks>(isa, p.rows * blocks, p.x, p.rule, p.out, Index{1});
    return;
  }
  // One block of each of some rows at a time is laid out densely.
  constexpr Index tile_rows = 64;
  alignas(cpu::cache_line) float tile[tile_rows * mx::block_values];
  for (Index row = 0; row < p.rows; row += tile_rows) {
    const Index rows = min(tile_rows, p.rows - row);
    for (Index b = 0; b < blocks; ++b) {
      const Index first = b * mx::block_values;
      const Index length = min(mx::block_values, p.length - first);
      if (length < mx::block_values) cpu::fill_zero(tile, rows * mx::block_values);
      if (p.is_transposed) {
        cpu::transpose_block(isa, length, rows, p.x + first * p.rows + row, p.rows, tile, mx::block_values);
      } else {
        cpu::copy_block(isa, rows, length, p.x + row * p.length + first, p.length, tile, mx::block_values);
      }
      cpu::dispatch_on<cpu::EncodeBlocks>(isa, rows, static_cast<const float*>(tile), p.rule, p.out + row * blocks + b,
                                          blocks);
    }
  }
}

template <mx::Quantizable T>
void launch_kernel(Cpu /*device*/, Queue& /*queue*/, const mx::Dequantization<T>& p) {
  cpu::in_parallel(p.blocks, 1024, [&](Index begin, Index end) {
    cpu::dispatch<cpu::DecodeBlocks>(end - begin, p.x + begin, p.out + begin * mx::block_values);
  });
}

}  // namespace typeshard::detail
