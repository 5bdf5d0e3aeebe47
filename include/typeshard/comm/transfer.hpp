// One step of a redistribution: its members, and the box that each holds and needs.
#pragma once

#include <vector>

#include "typeshard/comm/members.hpp"
#include "typeshard/core/hash.hpp"
#include "typeshard/layout/box.hpp"
#include "typeshard/layout/describe.hpp"
#include "typeshard/sharding/redistribution.hpp"

namespace typeshard::detail {

// One step of a plan, as one rank sees it. Every member gets what it needs of what each member holds: copied, or
// combined in member order if the kind reduces.
struct Transfer {
  Collective kind = Collective::none;
  Index element_size = 0;
  Members members;
  int self = 0;
  // Equal on ranks that mean the same members, in the same order.
  Digest group = 0;
  // Equal on ranks that mean the same transfer.
  Digest signature = 0;

  // The whole redistribution that this is a step of, for messages.
  Mask axes = 0;
  Layout from{};
  Layout to{};
  AxisNames from_names{};
  AxisNames to_names{};

  // The launch's ranks as `from` arranges them, and that device_mesh's digest: where the other groups of this step lie.
  const std::vector<int>* order = nullptr;
  Digest mesh = 0;

  // Set for an all-to-all of runs whose lengths depend on data, which no boxes describe: the most elements that any
  // member sends to one. Of the boxes, only our own counts hold then, and no plan is worth keeping.
  Index longest_run = dyn;

  bool is_ragged() const { return longest_run != dyn; }
  const Member& own() const { return members.stored(to_size(self)); }
};

// No member needs more than this from any other.
inline Index largest_overlap(const Transfer& transfer) {
  if (transfer.is_ragged()) return transfer.longest_run;
  Box held;
  Box needed;
  for (const Member& member : transfer.members) {
    for (int d = 0; d < max_dims; ++d) {
      held.extent[d] = max(held.extent[d], member.held.extent[d]);
      needed.extent[d] = max(needed.extent[d], member.needed.extent[d]);
    }
  }
  Index count = 1;
  for (int d = 0; d < transfer.own().held.dims; ++d) count *= min(held.extent[d], needed.extent[d]);
  return count;
}

}  // namespace typeshard::detail
