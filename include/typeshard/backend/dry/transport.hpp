// Collectives that move nothing: each is counted under its axes, and given the time that the stated links would take.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "typeshard/backend/dry/queue.hpp"
#include "typeshard/comm/nccl/transfer_plan.hpp"
#include "typeshard/comm/transport.hpp"

namespace typeshard::detail::dry {

// Bytes by the kind of link that they cross.
struct Load {
  double within = 0;
  double between = 0;

  void add(bool is_on_host, Index bytes) { (is_on_host ? within : between) += static_cast<double>(bytes); }
};

// Axes of size 1 are left out, unless there are no others.
inline std::string axes_name(const Transfer& transfer) {
  Mask axes = 0;
  for (int a = 0; a < max_axes; ++a) axes |= transfer.from.size[a] == 1 ? 0 : transfer.axes & bit(a);
  return describe_axes(axes != 0 ? axes : transfer.axes, transfer.from_names);
}

// Intra-host and inter-host links work in parallel. Gathers and reductions take a tree's number of steps, and cross to
// a host only once, over the ports of all its members together; in an exchange, every message goes straight to its
// peer. A reduction sends `widening` times the bytes of its elements.
inline double seconds_for(const Transfer& transfer, const Hardware& hardware, double widening) {
  const Member& own = transfer.own();
  const auto members = static_cast<double>(transfer.members.size());
  const bool is_direct = transfer.kind == Collective::exchange || transfer.kind == Collective::all_to_all;
  double local_members = 0;
  Load in;
  Load out;
  for (const Member& member : transfer.members) {
    const bool is_on_host = member.rank / hardware.ranks_per_host == own.rank / hardware.ranks_per_host;
    local_members += is_on_host ? 1 : 0;
    if (!is_direct || &member == &own) continue;
    in.add(is_on_host, member.incoming.size() * transfer.element_size);
    const bool is_listed = transfer.is_ragged() || transfer.message_list;
    const Index sent = is_listed ? member.sent.extent : intersect(own.held, member.needed).count;
    out.add(is_on_host, sent * transfer.element_size);
  }
  Load load{std::max(in.within, out.within), std::max(in.between, out.between)};
  double steps = 1;
  if (!is_direct) {
    const double bytes = widening * static_cast<double>(bytes_received_by(transfer));
    load.between = bytes * (members / local_members - 1) / (members - 1);
    load.within = bytes - load.between;
    steps = static_cast<double>(std::bit_width(transfer.members.size() - 1));
    if (transfer.kind == Collective::all_reduce) steps *= 2;
  }
  const bool leaves_host = is_direct ? load.between > 0 : local_members < members;
  return steps * (leaves_host ? hardware.between_hosts : hardware.within_host).latency +
         std::max(load.within / hardware.within_host.bytes_per_second,
                  load.between / hardware.between_hosts.bytes_per_second);
}

// As on a real rank, collectives run one after another, each once the work queued before it has ended.
class DryTransport final : public Transport {
 public:
  explicit DryTransport(DryQueue& queue) : queue_(queue) {}

  Index scratch_bytes(const Transfer& transfer) override { return cost_of(transfer).scratch_bytes; }

  ChunkSize chunk_size(const ProcessGroups& groups) override {
    const Hardware& hardware = queue_.hardware();
    if (hardware.is_gpu) return gpu_chunk_size;
    const auto [known, is_new] = spans_hosts_.try_emplace(mix(groups.mesh, groups.axes));
    if (is_new) known->second = groups.span_hosts([&](int rank) { return rank / hardware.ranks_per_host; });
    return known->second ? cpu_chunk_size : ChunkSize{};
  }

  Ticket start(const Call& call, Overlap overlap) override {
    const Transfer& transfer = *call.transfer;
    if (transfer.kind == Collective::none) {
      queue_.stream(transfer.own().incoming.size(), 2 * transfer.element_size);
      return 0;
    }
    const Cost& cost = cost_of(transfer);
    queue_.label(call.workspace, Holding::workspace);
    AxisTraffic& axis = axes_[cost.axis];
    axis.collectives += transfer.continues ? 0 : 1;
    axis.bytes_received += cost.bytes_received;
    axis.seconds += cost.seconds;
    pending_.push_back({std::max(queue_.now(), pending_.empty() ? 0 : pending_.back().end) + cost.seconds, cost.axis});
    const Ticket ticket = awaited_ + pending_.size();
    if (overlap == Overlap::none || !cost.can_overlap) wait(ticket);
    return ticket;
  }

  void wait(Ticket ticket) override {
    for (; awaited_ < ticket; ++awaited_, pending_.pop_front()) {
      const Pending& first = pending_.front();
      axes_[first.axis].exposed_seconds += std::max(first.end - queue_.now(), 0.0);
      queue_.wait_until(first.end);
    }
  }

  void restart() {
    for (AxisTraffic& axis : axes_) axis = AxisTraffic{axis.axes};
  }

  std::vector<AxisTraffic> report() const {
    std::vector<AxisTraffic> used = axes_;
    std::erase_if(used, [](const AxisTraffic& axis) { return axis.collectives == 0; });
    return used;
  }

 private:
  struct Cost {
    std::size_t axis = 0;
    Index bytes_received = 0;
    Index scratch_bytes = 0;
    double seconds = 0;
    // Within a host, a CPU rank copies the bytes itself.
    bool can_overlap = false;
  };

  struct Pending {
    double end;
    std::size_t axis;
  };

  const Cost& cost_of(const Transfer& transfer) {
    const Digest key =
        mix_index(mix_index(transfer.cache_key(), transfer.own().held.count), transfer.own().needed.count);
    const auto [known, is_new] = costs_.try_emplace(key);
    Cost& cost = known->second;
    if (!is_new || transfer.kind == Collective::none) return cost;

    const std::string name = axes_name(transfer);
    while (cost.axis < axes_.size() && axes_[cost.axis].axes != name) ++cost.axis;
    if (cost.axis == axes_.size()) axes_.push_back(AxisTraffic{name});
    if (transfer.members.size() < 2) return cost;
    const Hardware& hardware = queue_.hardware();
    cost.can_overlap = hardware.is_gpu;
    for (std::size_t m = 0; m < transfer.members.size() && !cost.can_overlap; ++m) {
      cost.can_overlap =
          transfer.members.rank(m) / hardware.ranks_per_host != transfer.own().rank / hardware.ranks_per_host;
    }
    double widening = 1;
    if (hardware.is_gpu) {
      const gpu::TransferPlan plan(transfer, gpu::reducer_with_nccl(transfer, false));
      cost.scratch_bytes = plan.scratch_bytes();
      // 16-bit terms are sent as fp32, but sums that are gathered afterwards are sent in 16 bits.
      if (plan.first.is_widened) widening = plan.second.kind == Collective::none ? 2 : 1.5;
    }
    cost.bytes_received = bytes_received_by(transfer);
    cost.seconds = seconds_for(transfer, hardware, widening) +
                   2 * static_cast<double>(cost.scratch_bytes) / hardware.memory_bytes_per_second;
    return cost;
  }

  DryQueue& queue_;
  std::map<Digest, Cost> costs_;
  std::map<Digest, bool> spans_hosts_;
  std::vector<AxisTraffic> axes_;
  // The collectives after ticket `awaited_`.
  std::deque<Pending> pending_;
  Ticket awaited_ = 0;
};

}  // namespace typeshard::detail::dry
