// Collectives of device memory: packs, delivers, and unpacks or combines, in order with the compute stream.
#pragma once

#include <cstdio>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "typeshard/backend/cuda/backend.hpp"
#include "typeshard/backend/cuda/combine.hpp"
#include "typeshard/comm/nccl/backends.hpp"
#include "typeshard/comm/trace.hpp"
#include "typeshard/runtime/rank.hpp"

namespace typeshard::detail::gpu {

// Overlapped collectives run on the communication stream, and others on the compute stream once those have ended. So
// a rank has one launch order across all its communicators, which NCCL needs in order not to deadlock.
class DeviceTransport final : public Transport {
 public:
  DeviceTransport(DeviceQueue& queue, std::unique_ptr<Channel> channel, bool is_process)
      : queue_(queue),
        channel_(std::move(channel)),
        is_process_(is_process),
        stream_(make_stream(highest_priority())) {}
  DeviceTransport(const DeviceTransport&) = delete;
  DeviceTransport& operator=(const DeviceTransport&) = delete;

  TYPESHARD_COLD ~DeviceTransport() override {
    if (cpu_rank_) cpu_rank_->close();
    if (carrier_) complete_quietly();
    carrier_.reset();
    if (!pending_.empty()) cudaStreamWaitEvent(queue_.stream(), pending_.back().get(), 0);
    queue_.retire();
  }

  Channel& channel() const { return *channel_; }

  void set_carrier(std::unique_ptr<CommBackend> carrier) {
    carrier_ = std::move(carrier);
    const auto compare = [this] {
      channel_->await_comparisons();
      // Without a background thread, a comparison that failed has left nothing to wait for.
      if (channel_->has_thrown()) poll();
    };
    queue_.set_watch(compare, [this](double waited) {
      carrier_->watch(waited);
      poll();
    });
  }

  // Asked after every collective: whether the program's own allocator is in use, which may call cudaFree at any time.
  void set_allocator_test(std::function<bool()> is_adopted) { has_adopted_allocator_ = std::move(is_adopted); }

  // The same rank as a CPU, whose collectives go through `channel()`. Empty until it is asked for.
  Ref<Rank>& cpu_rank() { return cpu_rank_; }

  Index scratch_bytes(const Transfer& transfer) override {
    return transfer.members.size() > 1 ? route_of(transfer)->itinerary.scratch_bytes() : 0;
  }

  Ticket start(const Call& call, Overlap overlap) override {
    // A graph that is cut at each delivery cannot leave work on a second stream.
    if (overlap == Overlap::none || (queue_.recording() != nullptr && !carrier_->is_capturable())) {
      join();
      perform(call, queue_.stream());
      return 0;
    }
    if (spare_.empty()) spare_.push_back(make_event());
    cudaEvent_t event = spare_.back().get();
    record(event, queue_.stream());
    follow(stream_.get(), event);
    perform(call, stream_.get());
    record(event, stream_.get());
    pending_.push_back(std::move(spare_.back()));
    spare_.pop_back();
    return awaited_ + pending_.size();
  }

  void wait(Ticket ticket) override {
    if (ticket <= awaited_) return;
    follow(queue_.stream(), pending_[ticket - awaited_ - 1].get());
    for (; awaited_ < ticket; ++awaited_) {
      spare_.push_back(std::move(pending_.front()));
      pending_.pop_front();
    }
  }

  // Puts the compute stream after every collective that has been started.
  void join() { wait(awaited_ + pending_.size()); }

  void replay(const Recording& recording) {
    join();
    carrier_->replay(recording);
    if (has_adopted_allocator_()) await_peer_launches();
  }

  // The events of a capture that failed cannot be waited for.
  void forget_pending() {
    awaited_ += pending_.size();
    pending_.clear();
  }

  void poll() override { channel_->poll(); }

  TYPESHARD_COLD void finish() override {
    // A disagreement found in the background has been thrown by no rank yet.
    if (!channel_->has_thrown()) channel_->await_comparisons();
    try {
      poll();
    } catch (const Error&) {
      // The failure is another rank's to report, or one that this rank's function has dealt with.
      return;
    }
    join();
    queue_.wait();
    channel_->finish();
    carrier_->finish();
  }

 private:
  struct Route {
    Transfer transfer;
    Group group;
    TransferPlan itinerary;
  };

  static constexpr std::size_t max_routes = 1024;

  // Lets communication take its few processors while a long kernel still has blocks to run.
  static int highest_priority() {
    int least = 0;
    int greatest = 0;
    check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "creating a stream");
    return greatest;
  }

  // A mesh that no launch owns ends without `finish`, and its peers still need the collectives that it has started.
  // A disagreement that no wait has thrown can only be printed.
  TYPESHARD_COLD void complete_quietly() noexcept {
    bool is_unreported = is_process_ && !channel_->has_thrown() && std::uncaught_exceptions() == 0;
    try {
      channel_->await_comparisons();
      is_unreported = false;
      join();
      queue_.drain(queue_.stream());
    } catch (const std::exception& error) {
      if (is_unreported) std::fprintf(stderr, "%s\n", error.what());
    }
  }

  // Shared, because a recording keeps those that it uses, as does a comparison that is under way.
  std::shared_ptr<const Route> route_of(const Transfer& transfer) {
    if (transfer.is_ragged()) {
      return std::make_shared<const Route>(
          Route{transfer, group_of(transfer), TransferPlan(transfer, Reducer::kernel)});
    }
    const Digest key = mix_index(mix(transfer.signature, transfer.group), static_cast<Index>(transfer.kind));
    if (const auto known = routes_.find(key); known != routes_.end()) return known->second;
    if (routes_.size() == max_routes) routes_.clear();
    const TransferPlan itinerary(transfer, carrier_->reducer(transfer));
    return routes_[key] = std::make_shared<const Route>(Route{transfer, group_of(transfer), itinerary});
  }

  void perform(Call call, cudaStream_t stream) {
    const Index size = call.transfer->element_size;
    if (call.transfer->members.size() == 1) {
      copy_boxes(stream, {&call.transfer->own().incoming, 1}, size, call.source, call.result);
      return;
    }
    const Traced traced = collective_span(call);
    const std::shared_ptr<const Route> route = route_of(*call.transfer);
    call.transfer = &route->transfer;
    const TransferPlan& plan = route->itinerary;
    const std::shared_ptr<const Group> group(route, &route->group);
    if (Recording* recording = queue_.recording()) recording->note_collective({group, call, call.signature});
    if (plan.first.kind == Collective::none) {
      carrier_->compare({call, group, plan.first, nullptr, nullptr, stream});
      return;
    }

    const Layout& layout = route->transfer.from;
    std::byte* combined = call.result + plan.combined.offset * size;
    if (plan.first.is_widened) {
      const DeviceTransfer sums{call, group, plan.first, call.workspace, call.workspace, stream};
      widen_terms(stream, layout.dtype, plan.outgoing.boxes, call.source, call.workspace);
      deliver(sums);
      narrow_sums(stream, layout.dtype, plan.combined.extent, combined, sums.received(0));
    } else {
      const std::byte* from = plan.outgoing.staged > 0 ? call.workspace : call.source;
      std::byte* to = plan.incoming.staged > 0 ? call.workspace + plan.incoming_offset() : call.result;
      copy_boxes(stream, plan.outgoing.boxes, size, call.source, call.workspace);
      deliver({call, group, plan.first, from, to, stream});
      copy_boxes(stream, plan.incoming.boxes, size, to, call.result);
      combine_terms(stream, layout.dtype, reduction_of(layout), static_cast<Index>(group->ranks.size()),
                    plan.combined.extent, combined, to);
    }
    if (plan.second.kind != Collective::none) deliver({call, group, plan.second, call.result, call.result, stream});
    if (has_adopted_allocator_()) await_peer_launches();
  }

  void deliver(const DeviceTransfer& shipment) {
    if (queue_.recording() == nullptr || carrier_->is_capturable()) {
      carrier_->deliver(shipment);
    } else {
      queue_.recording()->interrupt([this, shipment] { carrier_->deliver(shipment); });
    }
  }

  DeviceQueue& queue_;
  std::unique_ptr<Channel> channel_;
  bool is_process_;
  std::function<bool()> has_adopted_allocator_;
  OwnedStream stream_;
  std::unique_ptr<CommBackend> carrier_;
  Ref<Rank> cpu_rank_;
  std::map<Digest, std::shared_ptr<const Route>> routes_;
  // The ends of the collectives after ticket `awaited_`.
  std::deque<OwnedEvent> pending_;
  Ticket awaited_ = 0;
  std::vector<OwnedEvent> spare_;
};

inline DeviceTransport& transport_of(Rank& rank) { return static_cast<DeviceTransport&>(rank.transport()); }

}  // namespace typeshard::detail::gpu
