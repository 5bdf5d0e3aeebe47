// The plain values that every device's kernels for dispatching tokens to experts take.
#pragma once

#include <cstdint>

#include "typeshard/core/kernel.hpp"

namespace typeshard::detail {

// Numbers one of a rank's rows, or one of the choices that they make.
using Slot = std::int32_t;
inline constexpr Slot no_slot = -1;
inline constexpr Index max_slots = INT32_MAX;

// Row i of `out` is the sum, in order, of rows places[i, 0...terms) of `source`, less those that are `no_slot`. With
// one term it is a gather, and so it is its own gradient, which needs no atomics.
template <Floating T>
struct RowSum {
  Index rows, length, terms;
  const Slot* places;
  const T* source;
  T* out;

  Index bytes() const { return rows * length * (terms + 1) * Index{sizeof(T)}; }
};

// A stable sort of `count` slots, `width` to a row, by their keys. A key of `bins` drops its slot.
struct SlotSort {
  Index count, width, bins;
  const Slot* keys;
  // [bins]
  Slot* counts;
  // Where each slot goes, or `no_slot`; and the slot and the row that each place gets.
  Slot* places;
  Slot* slots;
  Slot* rows;
};

// Each device specialises this, with `workspace_bytes(sort)` and `run(queue, sort, workspace)`.
template <Device D>
struct SlotSorter;

}  // namespace typeshard::detail
