// The CPU's kernels for quantised weights. A lane adds its row's groups in order, so no result depends on the shape of
// a tile or on the width of a vector.
#pragma once

#include <concepts>

#include "typeshard/quant/cpu_codes.hpp"

namespace typeshard::detail::cpu {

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
  // For many rows: unpacks a panel, to every `step`-th group; and room for a tile's panels.
  void (*unpack)(const quant::Panels* b, const std::byte* panel, void* out, Index step);
  void* unpacked;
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
    constexpr bool is_integer = std::same_as<typename Codes::Operand, RoundedGroup>;
    constexpr int W = Bytes / 4, R = IsOneRow ? 1 : panel_tile_rows(Bytes);
    // One row of floats needs four chains of multiply-adds to keep up with memory.
    constexpr int V = Bytes == 16 || (IsOneRow && !is_integer) ? 4 : 2;
    constexpr int per_panel = quant::panel_rows / W, streams = V / per_panel;
    const PanelProduct p = *arguments;
    [[maybe_unused]] auto* unpacked = static_cast<typename Codes::Unpacked*>(p.unpacked);
    [[maybe_unused]] RoundedGroup ones{};
    if constexpr (is_integer) ones = Codes::ones(p.b.encoding);
    const Index first = p.begin / quant::panel_rows, last = (p.end - 1) / quant::panel_rows;
    const Index tiles = (last - first) / streams + 1;
    const Index share = ceil_div(streams * p.b.panel_bytes, ceil_div(p.rows, R) * p.b.groups * cache_line);
    for (Index tile = 0; tile < tiles; ++tile) {
      Index numbers[streams];
      const std::byte* panels[streams];
      for (int s = 0; s < streams; ++s) {
        numbers[s] = first + (IsOneRow ? s * tiles + tile : tile * streams + s);
        panels[s] = p.b.data + min(numbers[s], last) * p.b.panel_bytes;
        if constexpr (!IsOneRow) p.unpack(&arguments->b, panels[s], unpacked + s, streams);
      }
      const auto* a = static_cast<const typename Codes::Operand*>(p.a);
      Index ahead = streams * p.b.panel_bytes;
      for (Index row = 0; row < p.rows; row += R) {
        Vec<float, W> sums[R][V] = {};
        // For one row: the terms of its two factors.
        [[maybe_unused]] Vec<float, W> terms[2][V] = {};
        for (Index g = 0; g < p.b.groups; ++g, a += R) {
          LaneReader<W> read[V];
          Vec<float, W> scales[2][V];
          TYPESHARD_UNROLL
          for (int v = 0; v < V; ++v) {
            const Index lane = Index{v % per_panel} * W;
            if constexpr (!IsOneRow) {
              const auto& group = unpacked[g * streams + v / per_panel];
              read[v] = {reinterpret_cast<const std::byte*>(group.words), lane};
              scales[0][v] = load<W>(group.scales[0] + lane);
              scales[1][v] = is_integer ? load<W>(group.scales[1] + lane) : scales[0][v];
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
          if constexpr (is_integer && IsOneRow) {
            Vec<float, W> both[2][V] = {};
            each<1, V>([&](int /*r*/, int v) TYPESHARD_KERNEL_LAMBDA { both[0][v] = sums[0][v]; });
            Codes::template add<true>(
                both, p.b.encoding, [&](int r) TYPESHARD_KERNEL_LAMBDA { return r == 0 ? a : &ones; }, read, scales);
            each<1, V>([&](int /*r*/, int v) TYPESHARD_KERNEL_LAMBDA {
              sums[0][v] = both[0][v];
              terms[0][v] += both[1][v] * a->factors[0];
              terms[1][v] += scales[1][v] * a->factors[1];
            });
          } else {
            Codes::template add<IsOneRow>(
                sums, p.b.encoding, [&](int r) TYPESHARD_KERNEL_LAMBDA { return a + r; }, read, scales);
          }
        }
        for (int factor = 0; is_integer && factor < (p.b.encoding.has_min() ? 2 : 1); ++factor) {
          if constexpr (is_integer && !IsOneRow) {
            add_terms<W>(sums, p, a - p.b.groups * R, factor);
          } else {
            each<1, V>([&](int /*r*/, int v)
                           TYPESHARD_KERNEL_LAMBDA { sums[0][v] += factor == 0 ? terms[0][v] : terms[1][v]; });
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

  // Those of one of the activations' factors. They take a pass of their own, since the first has no registers to spare.
  template <int W, int R, int V>
  TYPESHARD_INLINE static void add_terms(Vec<float, W> (&sums)[R][V], const PanelProduct& p, const RoundedGroup* a,
                                         int factor) {
    constexpr int per_panel = quant::panel_rows / W;
    Vec<float, W> terms[R][V] = {};
    for (Index g = 0; g < p.b.groups; ++g, a += R) {
      each<R, V>([&](int r, int v) TYPESHARD_KERNEL_LAMBDA {
        const auto& group = static_cast<const UnpackedGroup<8>*>(p.unpacked)[g * (V / per_panel) + v / per_panel];
        terms[r][v] +=
            load<W>((factor == 0 ? group.sum : group.scales[1]) + Index{v % per_panel} * W) * a[r].factors[factor];
      });
    }
    each<R, V>([&](int r, int v) TYPESHARD_KERNEL_LAMBDA { sums[r][v] += terms[r][v]; });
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
