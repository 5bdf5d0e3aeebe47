// The plain values that every device's kernels for dispatching tokens to experts take.
#pragma once

#include <cstdint>

#include "typeshard/core/kernel.hpp"

namespace typeshard::detail {

// The index of one of a rank's rows, or of one of their (token, expert) assignments.
using Slot = std::int32_t;
inline constexpr Slot no_slot = -1;
inline constexpr Index max_slots = INT32_MAX;

// Row i of `out` is the sum, in order, of rows indices[i, 0...width) of `source`, less those that are `no_slot`. That
// unpermutes tokens, and with a width of 1 permutes them; each is the other's gradient, so neither needs atomics.
template <Floating T>
struct RowSum {
  Index rows, length, width;
  const Slot* indices;
  const T* source;
  T* out;

  Index bytes() const { return rows * length * (width + 1) * Index{sizeof(T)}; }
};

// A stable sort of `count` slots, `width` to a row, by their keys. A key of `bins` drops its slot. Each device
// overloads `stable_sort` for it.
struct SlotSort {
  Index count, width, bins;
  const Slot* keys;
  // [bins]
  Slot* counts;
  // Where each slot goes, or `no_slot`; and the slot and the row that each destination gets.
  Slot* destinations;
  Slot* slots;
  Slot* rows;
};

}  // namespace typeshard::detail
