// The CPU's kernels for grouped MLPs and for dispatch.
#pragma once

#include <concepts>
#include <cstddef>

#include "typeshard/core/device.hpp"
#include "typeshard/core/expert_arguments.hpp"
#include "typeshard/cpu/fold.hpp"
#include "typeshard/cpu/math.hpp"

namespace typeshard::detail::cpu {

struct GateRows {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const Glu<T>* arguments) {
    constexpr int w = width<Bytes, T>;
    const Glu<T> p = *arguments;
    for (Index row = 0; row < p.rows; ++row) {
      const Wide<T> scale = p.scale != nullptr ? p.scale[row] : 1;
      for (Index start = 0; start < p.features; start += p.block) {
        const Index at = row * p.stride + 2 * start;
        T* out = p.out + row * p.out_stride + start;
        for (Index i = 0, left = p.block; left > 0; i += w, left -= w) {
          store_next<w>(out + i, left,
                        vsilu(load_next<w>(p.gate + at + i, left)) * load_next<w>(p.up + at + i, left) * scale);
        }
      }
    }
  }
};

struct GateRowsGradient {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const GluGradient<T>* arguments) {
    constexpr int w = width<Bytes, T>;
    const GluGradient<T> p = *arguments;
    for (Index row = 0; row < p.rows; ++row) {
      const Wide<T> scale = p.scale != nullptr ? p.scale[row] : 1;
      Vec<Wide<T>, w> dot{};
      for (Index start = row * p.features; start < (row + 1) * p.features; start += p.block) {
        for (Index i = 0, left = p.block; left > 0; i += w, left -= w) {
          const Index at = 2 * start + i;
          const auto gate = load_next<w>(p.pairs + at, left);
          const auto up = load_next<w>(p.pairs + at + p.block, left);
          const auto open = vsigmoid(gate);
          const auto passed = load_next<w>(p.g + start + i, left) * open;
          dot += passed * gate * up;
          store_next<w>(p.d_pairs + at, left, passed * scale * up * (1 + gate * (1 - open)));
          store_next<w>(p.d_pairs + at + p.block, left, passed * scale * gate);
        }
      }
      if (p.d_scale != nullptr) p.d_scale[row] = horizontal_sum(dot);
    }
  }
};

struct SumRows {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const RowSum<T>* arguments) {
    constexpr int w = width<Bytes, T>;
    const RowSum<T> p = *arguments;
    for (Index row = 0; row < p.rows; ++row) {
      const Slot* places = p.places + row * p.terms;
      T* out = p.out + row * p.length;
      if (p.terms == 1 && places[0] != no_slot) {
        __builtin_memcpy(out, p.source + places[0] * p.length, to_size(p.length) * sizeof(T));
        continue;
      }
      for (Index i = 0, left = p.length; left > 0; i += w, left -= w) {
        Vec<Wide<T>, w> sum{};
        for (Index j = 0; j < p.terms; ++j) {
          if (places[j] != no_slot) sum += load_next<w>(p.source + places[j] * p.length + i, left);
        }
        store_next<w>(out + i, left, sum);
      }
    }
  }
};

struct ExpertKernels {
  // At inference FC1 is computed a tile of this many rows and pairs at a time, which the second-level cache holds.
  static constexpr Index tile_rows = 384;
  static constexpr Index tile_features = 64;

  template <std::invocable<Index> Step>
  static void each(Queue& /*queue*/, Index count, const Step& step) {
    const Step own = step;
    for (Index i = 0; i < count; ++i) own(i);
  }

  template <Floating T>
  static void glu(Queue& /*queue*/, const Glu<T>& p) {
    dispatch<GateRows>(&p);
  }

  template <Floating T>
  static void glu_gradient(Queue& /*queue*/, const GluGradient<T>& p) {
    dispatch<GateRowsGradient>(&p);
  }

  template <Floating T>
  static void sum_rows(Queue& /*queue*/, const RowSum<T>& p) {
    if (p.length > 0) dispatch<SumRows>(&p);
  }

  static Index sort_scratch_bytes(const SlotSort& p) { return p.bins * Index{sizeof(Slot)}; }

  static void sort(Queue& /*queue*/, const SlotSort& p, std::byte* scratch) {
    auto* next = reinterpret_cast<Slot*>(scratch);
    for (Index bin = 0; bin < p.bins; ++bin) p.counts[bin] = 0;
    for (Index i = 0; i < p.count; ++i) {
      if (p.keys[i] < p.bins) ++p.counts[p.keys[i]];
    }
    for (Slot bin = 0, start = 0; bin < p.bins; start += p.counts[bin++]) next[bin] = start;
    for (Slot row = 0, slot = 0; slot < p.count; ++row) {
      for (Index j = 0; j < p.width; ++j, ++slot) {
        const Slot place = p.places[slot] = p.keys[slot] < p.bins ? next[p.keys[slot]]++ : no_slot;
        if (place == no_slot) continue;
        p.slots[place] = slot;
        p.rows[place] = row;
      }
    }
  }
};

}  // namespace typeshard::detail::cpu
