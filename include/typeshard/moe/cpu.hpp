// The CPU's kernels for dispatching tokens to experts.
#pragma once

#include <concepts>
#include <cstddef>

#include "typeshard/backend/cpu/fold.hpp"
#include "typeshard/backend/cpu/shares.hpp"
#include "typeshard/core/device.hpp"
#include "typeshard/moe/arguments.hpp"

namespace typeshard::detail {
namespace cpu {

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

}  // namespace cpu

template <Floating T>
void launch_kernel(Cpu /*device*/, Queue& /*queue*/, const RowSum<T>& p) {
  cpu::in_parallel(p.rows, ceil_div(cpu::least_share, max(p.length, 1)), [&](Index begin, Index end) {
    if (p.length > 0) cpu::dispatch<cpu::SumRows>(&p, begin, end);
  });
}

template <>
struct SlotSorter<Cpu> {
  static Index workspace_bytes(const SlotSort& p) { return p.bins * Index{sizeof(Slot)}; }

  static void run(Queue& /*queue*/, const SlotSort& p, std::byte* workspace) {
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

}  // namespace typeshard::detail
