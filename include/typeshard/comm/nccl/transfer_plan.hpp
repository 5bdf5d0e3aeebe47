// Plans a transfer between GPUs: pack boxes into contiguous runs, communicate them, and unpack or reduce them. Dry runs
// use this too, so it needs no CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "typeshard/backend/cuda/workspace.hpp"
#include "typeshard/comm/transport.hpp"

namespace typeshard::detail::gpu {

// What reduces: our own kernel, after the terms are sent to it; or NCCL, on the terms as they are or widened to fp32.
enum class Reducer : std::uint8_t { kernel, nccl, nccl_in_fp32 };

// Whether other groups compute the same sums, along an axis on which the result is replicated.
inline bool is_repeated_by_other_groups(const Transfer& transfer) {
  for (int a = 0; a < transfer.from.axes; ++a) {
    const bool is_sliced = transfer.to.axes == transfer.from.axes && transfer.to.placement[a].is_shard();
    if (transfer.from.size[a] > 1 && transfer.from.placement[a].is_replicate() && !is_sliced) return true;
  }
  return false;
}

// NCCL rounds 16-bit sums at every step, and its floating-point maximum and minimum drop NaN. Its order of summation
// follows each communicator's topology, so two groups could round the same terms to different bits.
inline Reducer reducer_with_nccl(const Transfer& transfer, bool may_round) {
  const DType type = transfer.from.dtype;
  if (!is_one_of(type, kinds::standard)) return Reducer::kernel;
  if (!is_floating(type)) return Reducer::nccl;
  if (reduction_of(transfer.from) != Reduction::sum) return Reducer::kernel;
  if (size_of(type) == 2 && may_round) return Reducer::nccl;
  if (is_repeated_by_other_groups(transfer)) return Reducer::kernel;
  return size_of(type) == 2 ? Reducer::nccl_in_fp32 : Reducer::nccl;
}

// One communication step: a contiguous run to each member, and one from each. All members have the same kind. Unless
// that is `exchange`, the runs are equal and adjacent, or are all the same run where the collective has only one.
struct CommOp {
  Collective kind = Collective::none;
  std::vector<Range> sent{};
  std::vector<Range> received{};
  // The longest run between any two members; for an exchange among many, an upper bound.
  Index longest = 0;
  // The elements are sent as fp32, though the tensor's have 16 bits.
  bool is_widened = false;
  bool is_second = false;
};

// The boxes of a buffer as contiguous runs: in place if possible, or else staged in the workspace.
struct Runs {
  std::vector<Range> ranges;
  // The copies between the buffer and the workspace; none if the runs are in place.
  std::vector<Copy> boxes;
  Index staged = 0;
};

// In each copy, side `buffer` is the tensor's memory and the other side is contiguous.
inline Runs runs_of(const std::vector<Copy>& boxes, int buffer, bool must_adjoin) {
  Runs runs;
  bool in_place = true;
  for (const Copy& box : boxes) {
    const bool adjoins = runs.ranges.empty() || box.offset[buffer] == runs.ranges.back().offset + box.size();
    in_place = in_place && (box.size() == 0 || is_one_run(box)) && (adjoins || !must_adjoin);
    runs.ranges.push_back({box.offset[buffer], box.size()});
  }
  for (std::size_t i = 0; i < boxes.size() && !in_place; ++i) {
    runs.ranges[i].offset = runs.staged;
    if (boxes[i].size() == 0) continue;
    runs.boxes.push_back(boxes[i]);
    runs.boxes.back().offset[1 - buffer] = runs.staged;
    runs.staged += boxes[i].size();
  }
  return runs;
}

struct TransferPlan {
  TYPESHARD_COLD TransferPlan(const Transfer& transfer, Reducer reducer) : size_(transfer.element_size) {
    if (transfer.is_ragged() || transfer.message_list) {
      transfer.is_ragged() ? take_runs(transfer) : pack_messages(transfer);
      return;
    }
    const std::vector<Member>& members = transfer.members;
    const Member& own = transfer.own();
    bool need_same_box = true;
    for (const Member& to : members) need_same_box = need_same_box && coincide(to.needed, own.needed);
    const bool is_even = measure(transfer, need_same_box);
    if (first.longest == 0) return;
    first.kind = kind_for(transfer.kind, is_even, need_same_box, reducer == Reducer::nccl);

    std::vector<Copy> boxes;
    boxes.reserve(members.size());
    for (std::size_t i = 0; i < (need_same_box ? 1 : members.size()); ++i) {
      boxes.push_back(copy_between(own.held, intersect(own.held, members[i].needed)));
    }
    if (reducer == Reducer::nccl_in_fp32 && reduces(transfer.kind) && is_worth_padding(boxes)) {
      plan_widening(transfer, boxes);
      return;
    }
    outgoing = runs_of(boxes, 0, first.kind != Collective::exchange);
    first.sent = outgoing.ranges;
    first.sent.resize(members.size(), outgoing.ranges[0]);

    if (reduces(first.kind)) {
      first.received.assign(members.size(), {0, own.needed.count});
    } else if (reduces(transfer.kind)) {
      plan_combining(transfer);
    } else {
      boxes.clear();
      for (const Member& from : members) boxes.push_back(copy_between(intersect(from.held, own.needed), own.needed));
      incoming = runs_of(boxes, 1, first.kind != Collective::exchange);
      first.received = incoming.ranges;
    }
  }

  // Outgoing runs come first in workspace memory.
  Index incoming_offset() const { return room_for(outgoing.staged * size_); }
  Index scratch_bytes() const { return incoming_offset() + incoming.staged * size_; }

  // Straight from the source to the result.
  std::vector<Copy> local;
  Runs outgoing;
  CommOp first;
  Runs incoming;
  // The part of the result that we reduce ourselves from the incoming runs, or round from NCCL's sums in fp32.
  Range combined;
  // All-gathers the reduced parts, in place in the result.
  CommOp second{.is_second = true};

 private:
  // Sets `first.longest`, and returns whether all runs are equal. In a built-in collective a run's length is a sender's
  // factor times a receiver's, so the runs of the largest sender and of the largest receiver are enough to check.
  bool measure(const Transfer& transfer, bool need_same_box) {
    constexpr std::size_t few_members = 64;
    const std::vector<Member>& members = transfer.members;
    const bool is_irregular = transfer.kind == Collective::exchange && !need_same_box;
    if (is_irregular && members.size() > few_members) {
      first.longest = largest_overlap(transfer);
      return false;
    }
    std::size_t sender = 0;
    std::size_t receiver = 0;
    for (std::size_t i = 0; i < members.size(); ++i) {
      if (members[i].held.count > members[sender].held.count) sender = i;
      if (members[i].needed.count > members[receiver].needed.count) receiver = i;
    }
    Index shortest = max_elements;
    for (std::size_t to = 0; to < members.size(); ++to) {
      const bool checks_all = to == receiver || members.size() <= few_members;
      for (std::size_t from = checks_all ? 0 : sender; from < (checks_all ? members.size() : sender + 1); ++from) {
        const Index count = intersect(members[from].held, members[to].needed).count;
        shortest = min(shortest, count);
        first.longest = max(first.longest, count);
      }
    }
    return shortest == first.longest;
  }

  static Collective kind_for(Collective wanted, bool is_even, bool need_same_box, bool backend_reduces) {
    if (!is_even) return Collective::exchange;
    if (reduces(wanted) && backend_reduces) return need_same_box ? Collective::all_reduce : Collective::reduce_scatter;
    return need_same_box ? Collective::all_gather : Collective::all_to_all;
  }

  void take_runs(const Transfer& transfer) {
    first.longest = transfer.longest_run;
    if (first.longest > 0) first.kind = Collective::exchange;
    for (const Member& member : transfer.members) {
      first.sent.push_back(member.sent);
      first.received.push_back({member.incoming.offset[1], member.incoming.size()});
    }
  }

  // The messages for each member become one run in the workspace. Those for this rank itself are copied directly.
  void pack_messages(const Transfer& transfer) {
    const Messages& messages = *transfer.messages();
    const auto pack = [&](const FixedArray<Messages::Message>& list, int packed, Runs& runs) {
      runs.ranges.resize(transfer.members.size());
      for (const auto& [member, copy] : list) {
        if (member == to_size(transfer.self)) {
          local.push_back(copy);
          continue;
        }
        if (runs.ranges[member].extent == 0) runs.ranges[member].offset = runs.staged;
        runs.boxes.push_back(with_dense_side(copy, packed, runs.staged));
        runs.ranges[member].extent += copy.size();
        runs.staged += copy.size();
      }
      return runs.ranges;
    };
    first = {messages.longest > 0 ? Collective::exchange : Collective::none, pack(messages.sends, 1, outgoing),
             pack(messages.receives, 0, incoming), messages.longest};
  }

  // NCCL reduces only equal runs. A few short ones among many empty ones are better sent as they are.
  bool is_worth_padding(const std::vector<Copy>& boxes) const {
    Index total = 0;
    for (const Copy& box : boxes) total += box.size();
    return static_cast<Index>(boxes.size()) * first.longest <= 2 * total;
  }

  // Widens the boxes into the workspace, each padded to the longest, for NCCL to reduce in place. An all-reduce, which
  // has one box, becomes a reduce-scatter and a 16-bit all-gather if the bytes saved are worth a second launch.
  void plan_widening(const Transfer& transfer, const std::vector<Copy>& boxes) {
    constexpr Index min_split_elements = Index{1} << 18;
    const auto members = static_cast<Index>(transfer.members.size());
    size_ = sizeof(float);
    first.is_widened = true;
    outgoing.staged = static_cast<Index>(boxes.size()) * first.longest;
    for (std::size_t i = 0; i < boxes.size(); ++i) add_widened(boxes[i], static_cast<Index>(i) * first.longest);
    combined = {0, transfer.own().needed.count};

    const bool splits = boxes.size() == 1 && combined.extent >= min_split_elements && combined.extent % members == 0;
    if (splits) {
      second.kind = Collective::all_gather;
      first.longest = second.longest = combined.extent / members;
      combined = {transfer.self * first.longest, first.longest};
      second.sent.assign(to_size(members), combined);
      for (Index i = 0; i < members; ++i) second.received.push_back({i * first.longest, first.longest});
    }
    const bool scatters = splits || boxes.size() > 1;
    first.kind = scatters ? Collective::reduce_scatter : Collective::all_reduce;
    for (Index i = 0; i < members; ++i) first.sent.push_back({scatters ? i * first.longest : 0, first.longest});
    first.received.assign(to_size(members), first.sent[to_size(transfer.self)]);
  }

  // Merges runs that are adjacent in both the source and the workspace.
  void add_widened(Copy box, Index offset) {
    if (box.size() == 0) return;
    box.offset[1] = offset;
    if (!outgoing.boxes.empty()) {
      Copy& last = outgoing.boxes.back();
      if (is_one_run(last) && is_one_run(box) && last.offset[0] + last.size() == box.offset[0] &&
          last.offset[1] + last.size() == offset) {
        last = dense_copy(last.size() + box.size(), last.offset[0], last.offset[1]);
        return;
      }
    }
    outgoing.boxes.push_back(box);
  }

  void plan_combining(const Transfer& transfer) {
    const auto members = static_cast<Index>(transfer.members.size());
    const Range all{0, transfer.own().needed.count};
    combined = all;
    // Two-shot all-reduce, except for two members or one element, where reducing everything receives no more.
    if (first.kind == Collective::all_gather && members > 2 && all.extent > 1) {
      const bool is_even = all.extent % members == 0;
      const Range whole = first.sent[0];
      combined = piece_of(all, members, transfer.self);
      first.kind = is_even ? Collective::all_to_all : Collective::exchange;
      second.kind = is_even ? Collective::all_gather : Collective::exchange;
      first.longest = second.longest = ceil_div(all.extent, members);
      for (Index i = 0; i < members; ++i) {
        const bool stays = !is_even && i == transfer.self;
        first.sent[to_size(i)] = piece_of(whole, members, i);
        second.sent.push_back(stays ? Range{} : combined);
        second.received.push_back(stays ? Range{} : piece_of(all, members, i));
      }
    }
    for (Index i = 0; i < members; ++i) first.received.push_back({i * combined.extent, combined.extent});
    incoming.staged = members * combined.extent;
  }

  // The size of an element in the workspace.
  Index size_;
};

}  // namespace typeshard::detail::gpu
