// The plain values that every device's kernels for grouped MLPs and for dispatch take.
#pragma once

#include <cstdint>

#include "typeshard/core/kernel_arguments.hpp"

namespace typeshard::detail {

// Numbers one of a rank's rows, or one of the choices that they make.
using Slot = std::int32_t;
inline constexpr Slot no_slot = -1;
inline constexpr Index max_slots = INT32_MAX;

// out(r, j) = silu(gate) * up * scale[r]. In a row, each run of `block` gates starts 2 * `block` after the one before.
template <Floating T>
struct Glu {
  Index rows, features, block;
  const T* gate;
  const T* up;
  Index stride;
  // May be null.
  const Wide<T>* scale;
  T* out;
  Index out_stride;
};

// `pairs` and its gradient are [rows, features / block, 2, block]. `scale` and its gradient may be null.
template <Floating T>
struct GluGradient {
  Index rows, features, block;
  const T* pairs;
  const Wide<T>* scale;
  const T* g;
  T* d_pairs;
  Wide<T>* d_scale;
};

// Row i of `out` is the sum, in order, of rows places[i, 0...terms) of `source`, less those that are `no_slot`. With
// one term it is a gather, and so it is its own gradient, which needs no atomics.
template <Floating T>
struct RowSum {
  Index rows, length, terms;
  const Slot* places;
  const T* source;
  T* out;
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

// The rows that pass between this rank and one member of its group, on their way out.
struct RaggedLane {
  Index sent, received;
  // Where our rows start among those that the member sends: on the way out, and on the way back.
  Index first_out, first_back;
  // Of the counts that the member sends to all, and so the same on every rank.
  Index longest;
  std::uint64_t digest;
};

}  // namespace typeshard::detail
