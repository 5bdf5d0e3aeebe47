// The CPU's kernels for quantised weights. A lane has one row of the weight, and adds that row's groups in order, so no
// result depends on the shape of a tile or on the width of a vector.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "typeshard/backend/cpu/gemm_problem.hpp"
#include "typeshard/quant/cpu_dots.hpp"
#include "typeshard/quant/panels.hpp"

namespace typeshard::detail::cpu {

// A group of a row of activations in 8 bits, for integer codes.
struct RoundedGroup {
  std::uint32_t steps[8];
  float scale;
  // Of its values, by which a min is multiplied.
  float sum;
  // What takes the codes' zero off each dot product: those of the two halves, or that of the whole.
  std::uint32_t start[2];
};

// The same for other codes.
struct PlainGroup {
  float values[quant::group_values];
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

// Each of the two structs below adds one group's terms to a tile of R rows of activations by V vectors.
template <class Dots, int Bits, bool HasTable = false>
struct IntegerCodes {
  using Operand = RoundedGroup;
  using Words = typename Dots::Words;
  static constexpr int bits = Bits;
  static constexpr int code_bits = HasTable ? 8 : Bits;
  static constexpr int halves = Bits == 6 ? 2 : 1;

  template <int W, int R, int V>
  TYPESHARD_INLINE static void add(Vec<float, W> (&sums)[R][V], const quant::Encoding& e, const Operand* a,
                                   const LaneReader<W> (&read)[V], const Vec<float, W> (&scales)[2][V]) {
    constexpr bool is_unsigned = Dots::is_unsigned(code_bits);
    constexpr int steps = 8 / halves;
    constexpr int run = Dots::run(code_bits) > 0 ? static_cast<int>(min(Dots::run(code_bits), steps)) : 0;
    Words table{};
    for (int i = 0; HasTable && i < W; i += 4)
      __builtin_memcpy(reinterpret_cast<std::uint32_t*>(&table) + i, e.table, 16);
    TYPESHARD_UNROLL
    for (int half = 0; half < halves; ++half) {
      Words dots[R][V];
      [[maybe_unused]] Words narrow[R][V] = {};
      each<R, V>([&](int r, int v)
                     TYPESHARD_KERNEL_LAMBDA { dots[r][v] = broadcast<W>(is_unsigned ? a[r].start[half] : 0U); });
      TYPESHARD_UNROLL
      for (int step = half * steps; step < (half + 1) * steps; ++step) {
        Words codes[V];
        TYPESHARD_UNROLL
        for (int v = 0; v < V; ++v) {
          codes[v] = quant::codes_of<Bits>(read[v], step);
          if constexpr (HasTable) Dots::look_up(codes[v], table);
          if constexpr (!is_unsigned) codes[v] ^= 0x80808080U;
        }
        each<R, V>([&](int r, int v) TYPESHARD_KERNEL_LAMBDA {
          Dots::template add<code_bits>(run > 0 ? narrow[r][v] : dots[r][v], codes[v], broadcast<W>(a[r].steps[step]));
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
    if (Bits < 6 && !HasTable && e.has_min())
      each<R, V>([&](int r, int v) TYPESHARD_KERNEL_LAMBDA { sums[r][v] += scales[1][v] * a[r].sum; });
  }

  template <int R, int V, class Visit>
  TYPESHARD_INLINE static void each(const Visit& visit) {
    TYPESHARD_UNROLL
    for (int i = 0; i < R * V; ++i) visit(i / V, i % V);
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
    for (int word = 0; word < Bits; ++word) {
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

// With one row of activations, memory sets the pace, and a core reads several long runs of it faster than one. So a
// tile's panels lie far apart. With more, the next panels are prefetched while all the rows pass over these.
template <class Codes, bool IsOneRow>
struct MultiplyPanels {
  template <int Bytes>
  TYPESHARD_INLINE static void run(const PanelProduct* arguments) {
    constexpr int W = Bytes / 4, R = IsOneRow ? 1 : panel_tile_rows(Bytes), V = IsOneRow || Bytes == 16 ? 4 : 2;
    constexpr int per_panel = quant::panel_rows / W, streams = V / per_panel;
    constexpr Index lines = Codes::bits + (Codes::bits <= 8 ? 1 : 0), lead = 1024;
    const PanelProduct p = *arguments;
    const Index first = p.begin / quant::panel_rows, last = (p.end - 1) / quant::panel_rows;
    const Index tiles = (last - first) / streams + 1;
    const Index share = ceil_div(streams * lines, ceil_div(p.rows, R));
    for (Index tile = 0; tile < tiles; ++tile) {
      Index numbers[streams];
      const std::byte* panels[streams];
      for (int s = 0; s < streams; ++s) {
        numbers[s] = first + (IsOneRow ? s * tiles + tile : tile * streams + s);
        panels[s] = p.b.data + min(numbers[s], last) * p.b.panel_bytes;
      }
      const auto* a = static_cast<const typename Codes::Operand*>(p.a);
      Index ahead = streams * p.b.panel_bytes;
      for (Index row = 0; row < p.rows; row += R) {
        Vec<float, W> sums[R][V] = {};
        for (const quant::GroupPlace* at = p.b.places; at != p.b.places + p.b.groups; ++at, a += R) {
          LaneReader<W> read[V];
          Vec<float, W> scales[2][V];
          TYPESHARD_UNROLL
          for (int v = 0; v < V; ++v) {
            const std::byte* panel = panels[v / per_panel];
            read[v] = {panel + at->words, Index{v % per_panel} * W};
            quant::scales_of(p.b.encoding.scales, read[v], read[v].words + Codes::bits * quant::word_stride,
                             panel + at->shared, scales[0][v], scales[1][v]);
            if (!IsOneRow || v % per_panel != 0) continue;
            TYPESHARD_UNROLL
            for (Index line = 0; line < lines; ++line) prefetch(read[v].words, lead + line * cache_line);
          }
          for (Index line = 0; !IsOneRow && line < share && ahead < 2 * streams * p.b.panel_bytes; ++line) {
            prefetch<2>(panels[0], ahead);
            ahead += cache_line;
          }
          Codes::add(sums, p.b.encoding, a, read, scales);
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

// Copies or rounds rows [begin, end) of x [rows, length] into groups. Rows past its last are zeros.
template <Floating X>
struct PrepareRows {
  const quant::Panels& b;
  const X* x;
  Index rows, length, tile_rows;
  void* out;

  template <int Bytes>
  TYPESHARD_INLINE static void run(const PrepareRows* self, Index begin, Index end) {
    constexpr int W = Bytes / 4, vectors = quant::group_values / W;
    const quant::Panels b = self->b;
    for (Index row = begin; row < end; ++row) {
      const Index height = self->tile_rows;
      Index next = row / height * b.groups * height + row % height;
      for (const quant::GroupPlace* at = b.places; at != b.places + b.groups; ++at, next += height) {
        Vec<float, W> values[vectors] = {};
        if (row < self->rows) {
          const X* from = self->x + row * self->length + at->column;
          X padded[quant::group_values];
          if (at->end - at->begin < quant::group_values) {
            for (int i = 0; i < quant::group_values; ++i)
              padded[i] = i >= at->begin && i < at->end ? from[i - at->begin] : X(0);
            from = padded;
          }
          TYPESHARD_UNROLL
          for (int v = 0; v < vectors; ++v) values[v] = load<W>(from + Index{v} * W);
        }
        if (b.encoding.is_integer()) {
          round<W>(values, b.encoding, static_cast<RoundedGroup*>(self->out)[next]);
        } else {
          __builtin_memcpy(static_cast<PlainGroup*>(self->out) + next, values, sizeof values);
        }
      }
    }
  }

  // To the nearest multiple of the largest magnitude over 127. An infinity or a NaN makes the scale a NaN.
  template <int W>
  TYPESHARD_INLINE static void round(const Vec<float, W> (&values)[quant::group_values / W], const quant::Encoding& e,
                                     RoundedGroup& out) {
    using Ints = Vec<std::int32_t, W>;
    constexpr int vectors = quant::group_values / W;
    constexpr float rounder = 0x1.8p23F;
    Ints magnitudes{}, sums{};
    TYPESHARD_UNROLL
    for (const auto& v : values) magnitudes = vmax(magnitudes, same_bits<Ints>(v) & 0x7fffffff);
    const auto bits = static_cast<std::uint32_t>(horizontal_max(magnitudes));
    const bool is_finite = bits < 0x7f800000U;
    // Below that, 127 over it would overflow.
    const float largest = float_of(bits > bits_of(0x1p-120F) ? bits : bits_of(0x1p-120F));
    const float inverse = 127 / largest;
    TYPESHARD_UNROLL
    for (int v = 0; v < vectors; ++v) {
      const Ints q = same_bits<Ints>(values[v] * inverse + rounder) << 24 >> 24;
      store<W>(reinterpret_cast<std::int8_t*>(out.steps) + Index{v} * W, q);
      // The two halves' sums share a lane.
      sums += v < vectors / 2 ? q : q * 65536;
    }
    const std::int32_t both = horizontal_sum(sums);
    const std::int32_t low = static_cast<std::int16_t>(both), high = (both - low) / 65536;
    out.scale = is_finite ? largest * (1.0F / 127) : __builtin_nanf("");
    out.sum = out.scale * static_cast<float>(low + high);
    out.start[0] = static_cast<std::uint32_t>(-e.zero * (e.has_halves() ? low : low + high));
    out.start[1] = static_cast<std::uint32_t>(-e.zero * high);
  }
};

}  // namespace typeshard::detail::cpu
