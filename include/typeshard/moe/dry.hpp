// Sorting tokens in a dry run.
#pragma once

#include <cstddef>

#include "typeshard/backend/dry/kernels.hpp"
#include "typeshard/moe/arguments.hpp"

namespace typeshard::detail {

template <>
struct SlotSorter<Dry> {
  static Index workspace_bytes(const SlotSort& /*p*/) { return 0; }
  // CUB's workspace is taken to be a second copy of the keys and the slots.
  static void run(Queue& queue, const SlotSort& p, std::byte* /*workspace*/) {
    dry::accounts(queue).use_workspace((Kernels<Dry>::is_gpu(queue) ? 3 * p.count : p.bins) * Index{sizeof(Slot)});
    dry::pass(queue, p.count, p.keys, p.places, p.slots, p.rows);
  }
};

}  // namespace typeshard::detail
