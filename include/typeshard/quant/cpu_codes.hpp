// What the CPU's kernels for quantised weights do with one group: a lane has one row of the weight.
#pragma once

#include <concepts>
#include <cstdint>

#include "typeshard/backend/cpu/gemm_problem.hpp"
#include "typeshard/quant/cpu_activations.hpp"
#include "typeshard/quant/cpu_dots.hpp"

namespace typeshard::detail::cpu {

// A group of a panel for many rows of activations, which then need not each take it apart.
template <int Words>
struct UnpackedGroup {
  std::uint32_t words[Words][quant::panel_rows];
  float scales[2][quant::panel_rows];
  // Of its values, without their min.
  float sum[quant::panel_rows];
};

// As quant::RowReader, for W rows.
template <int W>
struct LaneReader {
  const std::byte* words;
  Index lane;

  TYPESHARD_INLINE Vec<std::uint32_t, W> operator()(int i) const { return load<W>(at<std::uint32_t>(words, i)); }

  template <class T>
  TYPESHARD_INLINE Vec<float, W> operator()(T /*type*/, const std::byte* fields, int i) const {
    if constexpr (Floating<T>) {
      return load<W>(at<T>(fields, i));
    } else {
      Vec<std::int32_t, W> bytes;
      sign_extend(at<T>(fields, i), bytes);
      if constexpr (std::same_as<T, quant::E8m0>) {
        const auto e = bytes & 255;
        return same_bits<Vec<float, W>>(e << 23 | ((((e + 1) & 255) - 2) >> 31 & 0x400000));
      } else {
        return __builtin_convertvector(bytes, Vec<float, W>);
      }
    }
  }

  template <class T>
  TYPESHARD_INLINE const T* at(const std::byte* fields, int i) const {
    return reinterpret_cast<const T*>(fields) + i * quant::panel_rows + lane;
  }
};

// visit(r, v) for a tile of R rows of activations by V vectors.
template <int R, int V, class Visit>
TYPESHARD_INLINE void each(const Visit& visit) {
  TYPESHARD_UNROLL
  for (int i = 0; i < R * V; ++i) visit(i / V, i % V);
}

// For one row of activations. Spread over a group's steps, since a burst of prefetches stalls the core. About 8 KiB are
// under way over all of a tile's panels.
template <bool IsWanted, int W, int V>
TYPESHARD_INLINE void prefetch_word(const LaneReader<W> (&read)[V], int word) {
  constexpr int per_panel = quant::panel_rows / W;
  TYPESHARD_UNROLL
  for (int v = 0; IsWanted && v < V; v += per_panel)
    prefetch(read[v].words, Index{8192} * per_panel / V + word * quant::word_stride);
}

// Takes a group's codes apart, for W rows.
template <class Dots, int Bits, bool HasTable = false>
struct PackedCodes {
  using Words = typename Dots::Words;
  static constexpr int bits = Bits;
  // Of what `step` gives.
  static constexpr int code_bits = HasTable ? 8 : Bits;

  template <int W>
  TYPESHARD_INLINE static Words step(const quant::Encoding& e, const LaneReader<W>& read, int number) {
    Words codes = quant::codes_of<Bits>(read, number);
    if constexpr (HasTable) {
      Words table{};
      for (int i = 0; i < W; i += 4) __builtin_memcpy(reinterpret_cast<std::uint32_t*>(&table) + i, e.table, 16);
      Dots::look_up(codes, table);
    }
    return codes;
  }
};

// Each of the two structs below adds one group's dot products to a tile. a(r) is the group of row r.
template <class Dots, class Packed, int Bits = Packed::code_bits>
struct IntegerCodes {
  using Operand = RoundedGroup;
  using Unpacked = UnpackedGroup<8>;
  using Words = typename Dots::Words;
  static constexpr int bits = Packed::bits;
  static constexpr int halves = Bits == 6 ? 2 : 1;

  // A row whose product is the sum of a weight's group, without its min.
  static RoundedGroup ones(const quant::Encoding& e) {
    const auto start = static_cast<std::uint32_t>(-e.zero * quant::group_values / halves);
    RoundedGroup group{{}, 1, {}, {start, start}};
    for (std::uint32_t& step : group.steps) step = 0x01010101U;
    return group;
  }

  // Unpacks a panel, to every `apart`-th of `groups`.
  template <int Bytes>
  TYPESHARD_INLINE static void run(const quant::Panels* panels, const std::byte* panel, void* groups, Index apart) {
    constexpr int W = Bytes / 4;
    const quant::Panels b = *panels;
    auto* out = static_cast<Unpacked*>(groups);
    const RoundedGroup all = ones(b.encoding);
    for (const quant::GroupPlace* at = b.places; at != b.places + b.groups; ++at, out += apart) {
      for (Index lane = 0; lane < quant::panel_rows; lane += W) {
        const LaneReader<W> read[] = {{panel + at->words, lane}};
        Vec<float, W> scales[2][1], sum[1][1] = {};
        quant::scales_of(b.encoding.scales, read[0], read[0].words + bits * quant::word_stride, panel + at->shared,
                         scales[0][0], scales[1][0]);
        add<false>(sum, b.encoding, [&](int /*r*/) TYPESHARD_KERNEL_LAMBDA { return &all; }, read, scales);
        Words codes[8];
        TYPESHARD_UNROLL
        for (int i = 0; i < 8; ++i) codes[i] = Packed::step(b.encoding, read[0], i);
        TYPESHARD_UNROLL
        for (int i = 0; i < 8; ++i) store<W>(out->words[i] + lane, codes[i]);
        store<W>(out->sum + lane, sum[0][0]);
        store<W>(out->scales[0] + lane, scales[0][0]);
        store<W>(out->scales[1] + lane, scales[1][0]);
      }
    }
  }

  template <bool Prefetches, int W, int R, int V, class Rows>
  TYPESHARD_INLINE static void add(Vec<float, W> (&sums)[R][V], const quant::Encoding& e, const Rows& a,
                                   const LaneReader<W> (&read)[V], const Vec<float, W> (&scales)[2][V]) {
    constexpr bool is_unsigned = Dots::is_unsigned(Bits);
    constexpr int steps = 8 / halves;
    constexpr int run = static_cast<int>(min(Dots::run(Bits), steps));
    TYPESHARD_UNROLL
    for (int half = 0; half < halves; ++half) {
      Words dots[R][V];
      [[maybe_unused]] Words narrow[R][V] = {};
      Words x{};
      each<R, V>([&](int r, int v) TYPESHARD_KERNEL_LAMBDA {
        if (is_unsigned && run == 0 && v == 0) broadcast_word(a(r)->start[half], x);
        dots[r][v] = x;
      });
      TYPESHARD_UNROLL
      for (int step = half * steps; step < (half + 1) * steps; ++step) {
        if (step <= bits) prefetch_word<Prefetches>(read, step);
        if (step == 7 && bits == 8) prefetch_word<Prefetches>(read, 8);
        Words codes[V];
        TYPESHARD_UNROLL
        for (int v = 0; v < V; ++v) codes[v] = Packed::step(e, read[v], step) ^ (is_unsigned ? 0U : 0x80808080U);
        each<R, V>([&](int r, int v) TYPESHARD_KERNEL_LAMBDA {
          if (v == 0) broadcast_word(a(r)->steps[step], x);
          Dots::template add<Bits>(run > 0 ? narrow[r][v] : dots[r][v], codes[v], x);
          if constexpr (run > 0) {
            if ((step + 1) % run == 0) Dots::widen(dots[r][v], narrow[r][v]);
          }
        });
      }
      each<R, V>([&](int r, int v) TYPESHARD_KERNEL_LAMBDA {
        // Here it takes no register through the steps.
        if (is_unsigned && run > 0 && v == 0) broadcast_word(a(r)->start[half], x);
        if (is_unsigned && run > 0) dots[r][v] += x;
        const auto dot = __builtin_convertvector(same_bits<Vec<std::int32_t, W>>(dots[r][v]), Vec<float, W>);
        sums[r][v] += dot * (scales[half][v] * a(r)->scale);
      });
    }
  }
};

// `value` gives the values over `Factor`.
template <quant::Codes Kind, int Bits, int Factor = Kind == quant::Codes::e4m3 ? 256 : 1>
struct FloatCodes {
  using Operand = PlainGroup;
  using Unpacked = UnpackedGroup<quant::group_values>;
  using ForMany = FloatCodes<quant::Codes::f32, 32, Factor>;
  static constexpr int bits = Bits;

  // Value i of each lane's word.
  template <int W>
  TYPESHARD_INLINE static Vec<float, W> value(const Vec<std::uint32_t, W>& word, int i) {
    using Floats = Vec<float, W>;
    if constexpr (Kind == quant::Codes::f32) {
      return same_bits<Floats>(word);
    } else if constexpr (Kind == quant::Codes::bf16) {
      return same_bits<Floats>(i == 0 ? word << 16U : word & 0xffff0000U);
    } else if constexpr (Kind == quant::Codes::f16) {
      return decode<f16, W>(__builtin_convertvector(i == 0 ? word : word >> 16U, Vec<std::uint16_t, W>));
    } else {
      // The fields move into an f16, which is then 256 times too small. The carry of a NaN's fills its exponent.
      const auto both = i % 2 == 0 ? word << 8U : word;
      const auto magnitudes = (both & 0x7f007f00U) >> 1U;
      const auto halves = (both & 0x80008000U) | magnitudes | ((magnitudes + 0x00800080U) & 0x40004000U);
      return FloatCodes<quant::Codes::f16, 16>::value<W>(halves, i / 2);
    }
  }

  template <int Bytes>
  TYPESHARD_INLINE static void run(const quant::Panels* panels, const std::byte* panel, void* groups, Index apart) {
    constexpr int W = Bytes / 4, per_word = 32 / Bits;
    const quant::Panels b = *panels;
    auto* out = static_cast<Unpacked*>(groups);
    for (const quant::GroupPlace* at = b.places; at != b.places + b.groups; ++at, out += apart) {
      for (Index lane = 0; lane < quant::panel_rows; lane += W) {
        const LaneReader<W> read{panel + at->words, lane};
        Vec<float, W> scale, unused;
        quant::scales_of(b.encoding.scales, read, read.words + Bits * quant::word_stride, panel + at->shared, scale,
                         unused);
        store<W>(out->scales[0] + lane, scale);
        for (int word = 0; word < Bits; ++word) {
          const auto codes = read(word);
          TYPESHARD_UNROLL
          for (int i = 0; i < per_word; ++i)
            store<W>(out->words[word * per_word + i] + lane, same_bits<Vec<std::uint32_t, W>>(value<W>(codes, i)));
        }
      }
    }
  }

  template <bool Prefetches, int W, int R, int V, class Rows>
  TYPESHARD_INLINE static void add(Vec<float, W> (&sums)[R][V], const quant::Encoding& /*e*/, const Rows& a,
                                   const LaneReader<W> (&read)[V], const Vec<float, W> (&scales)[2][V]) {
    Vec<float, W> dots[R][V] = {};
    if (Bits == 8) prefetch_word<Prefetches>(read, 8);
    for (int word = 0; word < Bits; ++word) {
      prefetch_word<Prefetches>(read, word);
      TYPESHARD_UNROLL
      for (int i = 0; i < 32 / Bits; ++i) {
        TYPESHARD_UNROLL
        for (int v = 0; v < V; ++v) {
          const auto w = value<W>(read[v](word), i);
          TYPESHARD_UNROLL
          for (int r = 0; r < R; ++r) dots[r][v] += w * a(r)->values[word * (32 / Bits) + i];
        }
      }
    }
    TYPESHARD_UNROLL
    for (int i = 0; i < R * V; ++i) {
      sums[i / V][i % V] += dots[i / V][i % V] * float{Factor} * scales[0][i % V];
    }
  }
};

}  // namespace typeshard::detail::cpu
