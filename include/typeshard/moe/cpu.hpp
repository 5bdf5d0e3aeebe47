// The CPU's kernels for grouped MLPs and for dispatch.
#pragma once

#include <concepts>
#include <cstddef>

#include "typeshard/backend/cpu/fold.hpp"
#include "typeshard/backend/cpu/glu.hpp"
#include "typeshard/core/device.hpp"
#include "typeshard/moe/arguments.hpp"

namespace typeshard::detail::cpu {

struct SumRows {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const RowSum<T>* arguments, Index begin, Index end) {
    constexpr int w = width<Bytes, T>;
    const RowSum<T> p = *arguments;
    for (Index row = begin; row < end; ++row) {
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

struct ExpertKernels : GluKernels {
  // At inference FC1 is computed a tile of this many rows and pairs at a time, which the second-level cache holds.
  static constexpr Index tile_rows = 384;
  static constexpr Index tile_features = 64;

  template <std::invocable<Index> Step>
  static void each(Queue& /*queue*/, Index count, const Step& step) {
    const Step own = step;
    for (Index i = 0; i < count; ++i) own(i);
  }

  template <Floating T>
  static void sum_rows(Queue& /*queue*/, const RowSum<T>& p) {
    if (p.length == 0) return;
    in_parallel(p.rows, ceil_div(least_share, p.length),
                [&](Index begin, Index end) { dispatch<SumRows>(&p, begin, end); });
  }

  static Index sort_scratch_bytes(const SlotSort& p) { return p.bins * Index{sizeof(Slot)}; }

  static void sort(Queue& /*queue*/, const SlotSort& p, std::byte* workspace) {
    auto* next = reinterpret_cast<Slot*>(workspace);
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
