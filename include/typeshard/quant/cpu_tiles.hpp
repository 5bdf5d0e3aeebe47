// The CPU's kernels for quantised weights. A lane has one row of the weight, and adds that row's groups in order, so no
// result depends on the shape of a tile or on the width of a vector.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "typeshard/backend/cpu/gemm_problem.hpp"
#include "typeshard/quant/cpu_activations.hpp"
#include "typeshard/quant/cpu_dots.hpp"

namespace typeshard::detail::cpu {

// A group of a panel for many rows of activations, which then need not each take it apart.
struct UnpackedGroup {
  std::uint32_t steps[8][quant::panel_rows];
  float scales[2][quant::panel_rows];
};

// The product of all the rows of `a` with the weight's rows from `begin` to `end`, which go to c's first columns.
struct PanelProduct {
  quant::Panels b;
  Index begin, end;
  // [tiles, groups, the rows of a tile]
  const void* a;
  Index rows;
  const float* bias;
  float* c;
  Index stride;
  // For many rows and integer codes: unpacks a panel, to every `step`-th group; and room for a tile's panels.
  void (*unpack)(const quant::Panels* b, const std::byte* panel, UnpackedGroup* out, Index step);
  UnpackedGroup* unpacked;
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
template <int R, int W, int V>
TYPESHARD_INLINE void prefetch_word(const LaneReader<W> (&read)[V], int word) {
  constexpr int per_panel = quant::panel_rows / W;
  TYPESHARD_UNROLL
  for (int v = 0; R == 1 && v < V; v += per_panel)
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

  template <int Bytes>
  TYPESHARD_INLINE static void run(const quant::Panels* panels, const std::byte* panel, UnpackedGroup* out,
                                   Index apart) {
    constexpr int W = Bytes / 4;
    const quant::Panels b = *panels;
    for (const quant::GroupPlace* at = b.places; at != b.places + b.groups; ++at, out += apart) {
      for (Index lane = 0; lane < quant::panel_rows; lane += W) {
        const LaneReader<W> read{panel + at->words, lane};
        Vec<float, W> first, second;
        quant::scales_of(b.encoding.scales, read, read.words + Bits * quant::word_stride, panel + at->shared, first,
                         second);
        store<W>(out->scales[0] + lane, first);
        store<W>(out->scales[1] + lane, second);
        TYPESHARD_UNROLL
        for (int i = 0; i < 8; ++i) store<W>(out->steps[i] + lane, step(b.encoding, read, i));
      }
    }
  }
};

// Each of the two structs below adds one group's terms to a tile, except for those of its mins.
template <class Dots, class Packed, int Bits = Packed::code_bits>
struct IntegerCodes {
  using Operand = RoundedGroup;
  using Words = typename Dots::Words;
  static constexpr int bits = Packed::bits;
  static constexpr int halves = Bits == 6 ? 2 : 1;

  template <int W, int R, int V>
  TYPESHARD_INLINE static void add(Vec<float, W> (&sums)[R][V], const quant::Encoding& e, const Operand* a,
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
        if (is_unsigned && v == 0) broadcast_word(a[r].start[half], x);
        dots[r][v] = x;
      });
      TYPESHARD_UNROLL
      for (int step = half * steps; step < (half + 1) * steps; ++step) {
        if (step <= bits) prefetch_word<R>(read, step);
        if (step == 7 && bits == 8) prefetch_word<R>(read, 8);
        Words codes[V];
        TYPESHARD_UNROLL
        for (int v = 0; v < V; ++v) codes[v] = Packed::step(e, read[v], step) ^ (is_unsigned ? 0U : 0x80808080U);
        each<R, V>([&](int r, int v) TYPESHARD_KERNEL_LAMBDA {
          if (v == 0) broadcast_word(a[r].steps[step], x);
          Dots::template add<Bits>(run > 0 ? narrow[r][v] : dots[r][v], codes[v], x);
          if constexpr (run > 0) {
            if ((step + 1) % run != 0) return;
            Dots::widen(narrow[r][v]);
            dots[r][v] += narrow[r][v];
            narrow[r][v] = Words{};
          }
        });
      }
      each<R, V>([&](int r, int v) TYPESHARD_KERNEL_LAMBDA {
        const auto dot = __builtin_convertvector(same_bits<Vec<std::int32_t, W>>(dots[r][v]), Vec<float, W>);
        sums[r][v] += dot * (scales[half][v] * a[r].scale);
      });
    }
  }
};

template <quant::Codes Kind, int Bits>
struct FloatCodes {
  using Operand = PlainGroup;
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

  template <int W, int R, int V>
  TYPESHARD_INLINE static void add(Vec<float, W> (&sums)[R][V], const quant::Encoding& /*e*/, const Operand* a,
                                   const LaneReader<W> (&read)[V], const Vec<float, W> (&scales)[2][V]) {
    Vec<float, W> dots[R][V] = {};
    if (Bits == 8) prefetch_word<R>(read, 8);
    for (int word = 0; word < Bits; ++word) {
      prefetch_word<R>(read, word);
      TYPESHARD_UNROLL
      for (int i = 0; i < 32 / Bits; ++i) {
        TYPESHARD_UNROLL
        for (int v = 0; v < V; ++v) {
          const auto w = value<W>(read[v](word), i);
          TYPESHARD_UNROLL
          for (int r = 0; r < R; ++r) dots[r][v] += w * a[r].values[word * (32 / Bits) + i];
        }
      }
    }
    TYPESHARD_UNROLL
    for (int i = 0; i < R * V; ++i) {
      sums[i / V][i % V] += (Bits == 8 ? dots[i / V][i % V] * 256.0F : dots[i / V][i % V]) * scales[0][i % V];
    }
  }
};

// The rows of a tile, where there is more than one.
constexpr int panel_tile_rows(int vector_bytes) { return vector_bytes == 64 ? 8 : 4; }

// With a few rows of activations, taken one at a time, memory sets the pace, and a core reads several long runs of it
// faster than one. So a tile's panels lie far apart. With more, the next panels are prefetched while all the rows pass
// over these.
template <class Codes, bool IsOneRow>
struct MultiplyPanels {
  template <int Bytes>
  TYPESHARD_INLINE static void run(const PanelProduct* arguments) {
    constexpr bool is_integer = std::same_as<typename Codes::Operand, RoundedGroup>, unpacks = is_integer && !IsOneRow;
    constexpr int W = Bytes / 4, R = IsOneRow ? 1 : panel_tile_rows(Bytes);
    // One row of floats needs four chains of multiply-adds to keep up with memory.
    constexpr int V = Bytes == 16 || (IsOneRow && (Bytes == 32 || !is_integer)) ? 4 : 2;
    constexpr int per_panel = quant::panel_rows / W, streams = V / per_panel;
    const PanelProduct p = *arguments;
    const Index first = p.begin / quant::panel_rows, last = (p.end - 1) / quant::panel_rows;
    const Index tiles = (last - first) / streams + 1;
    const Index share = ceil_div(streams * p.b.panel_bytes, ceil_div(p.rows, R) * p.b.groups * cache_line);
    for (Index tile = 0; tile < tiles; ++tile) {
      Index numbers[streams];
      const std::byte* panels[streams];
      for (int s = 0; s < streams; ++s) {
        numbers[s] = first + (IsOneRow ? s * tiles + tile : tile * streams + s);
        panels[s] = p.b.data + min(numbers[s], last) * p.b.panel_bytes;
        if constexpr (unpacks) p.unpack(&arguments->b, panels[s], p.unpacked + s, streams);
      }
      const auto* a = static_cast<const typename Codes::Operand*>(p.a);
      Index ahead = streams * p.b.panel_bytes;
      for (Index row = 0; row < p.rows; row += R) {
        Vec<float, W> sums[R][V] = {};
        [[maybe_unused]] Vec<float, W> mins[R][V] = {};
        for (Index g = 0; g < p.b.groups; ++g, a += R) {
          LaneReader<W> read[V];
          Vec<float, W> scales[2][V];
          TYPESHARD_UNROLL
          for (int v = 0; v < V; ++v) {
            const Index lane = Index{v % per_panel} * W;
            if constexpr (unpacks) {
              const UnpackedGroup& group = p.unpacked[g * streams + v / per_panel];
              read[v] = {reinterpret_cast<const std::byte*>(group.steps), lane};
              scales[0][v] = load<W>(group.scales[0] + lane);
              scales[1][v] = load<W>(group.scales[1] + lane);
            } else {
              const std::byte* panel = panels[v / per_panel];
              read[v] = {panel + p.b.places[g].words, lane};
              quant::scales_of(p.b.encoding.scales, read[v], read[v].words + Codes::bits * quant::word_stride,
                               panel + p.b.places[g].shared, scales[0][v], scales[1][v]);
            }
          }
          for (Index line = 0; !IsOneRow && line < share && ahead < p.b.panel_bytes * 2 * streams; ++line) {
            prefetch<2>(panels[0], ahead);
            ahead += cache_line;
          }
          Codes::add(sums, p.b.encoding, a, read, scales);
          if constexpr (is_integer && IsOneRow)
            each<1, V>([&](int /*r*/, int v) TYPESHARD_KERNEL_LAMBDA { mins[0][v] += scales[1][v] * a->sum; });
        }
        if constexpr (is_integer) {
          if (p.b.encoding.has_min()) {
            // A pass of their own, since the first has no registers to spare.
            for (Index g = 0; unpacks && g < p.b.groups; ++g) {
              each<R, V>([&](int r, int v) TYPESHARD_KERNEL_LAMBDA {
                mins[r][v] += load<W>(p.unpacked[g * streams + v / per_panel].scales[1] + Index{v % per_panel} * W) *
                              a[(g - p.b.groups) * R + r].sum;
              });
            }
            each<R, V>([&](int r, int v) TYPESHARD_KERNEL_LAMBDA { sums[r][v] += mins[r][v]; });
          }
        }
        alignas(cache_line) float results[R][V * W];
        TYPESHARD_UNROLL
        for (int i = 0; i < R * V; ++i) store<W>(results[i / V] + Index{i % V} * W, sums[i / V][i % V]);
        for (Index r = 0; r < min(R, p.rows - row); ++r) {
          for (int s = 0; s < streams; ++s)
            write<W>(p, row + r, numbers[s] * quant::panel_rows, results[r] + s * quant::panel_rows);
        }
      }
    }
  }

  // A panel's results, of which the first is that of the weight's row `from`.
  template <int W>
  TYPESHARD_INLINE static void write(const PanelProduct& p, Index row, Index from, const float* results) {
    float* c = p.c + row * p.stride;
    const Index column = from - p.begin;
    if (column >= 0 && from + quant::panel_rows <= p.end && p.bias == nullptr) {
      for (Index i = 0; i < quant::panel_rows; i += W) store<W>(c + column + i, load<W>(results + i));
    } else {
      write_some(max(-column, 0), min(quant::panel_rows, p.end - from), c, column, results, p.bias);
    }
  }

  [[gnu::noinline]] static void write_some(Index begin, Index end, float* c, Index column, const float* results,
                                           const float* bias) {
    for (Index i = begin; i < end; ++i) c[column + i] = bias != nullptr ? results[i] + bias[column + i] : results[i];
  }
};

}  // namespace typeshard::detail::cpu
