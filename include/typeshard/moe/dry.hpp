// Sorting tokens in a dry run.
#pragma once

#include "typeshard/backend/dry/kernels.hpp"
#include "typeshard/moe/arguments.hpp"
#include "typeshard/runtime/rank.hpp"

namespace typeshard::detail {

// CUB's workspace is taken to be a second copy of the keys and the slots.
inline void stable_sort(Dry /*device*/, Rank& rank, const SlotSort& p, const CallSite& /*site*/) {
  Queue& queue = rank.queue();
  dry::queue_of(queue).use_workspace((Kernels<Dry>::is_gpu(queue) ? 3 * p.count : p.bins) * Index{sizeof(Slot)});
  dry::pass(queue, p.count, p.keys, p.destinations, p.slots, p.rows);
}

}  // namespace typeshard::detail
