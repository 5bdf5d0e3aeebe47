// The transport for GPU memory: packs, communicates, and unpacks or reduces, ordered with the compute stream.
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

// Asynchronous collectives run on the communication stream, and others on the compute stream once those have ended. So
// a rank has one launch order across all its communicators, which NCCL needs in order not to deadlock.
class DeviceTransport final : public Transport {
 public:
  DeviceTransport(DeviceQueue& queue, std::unique_ptr<HostChannel> channel, bool is_process)
      : queue_(queue),
        channel_(std::move(channel)),
        is_process_(is_process),
        stream_(make_stream(highest_priority())) {}

  TYPESHARD_COLD ~DeviceTransport() override {
    if (cpu_rank_) cpu_rank_->close();
    if (backend_) complete_quietly();
    backend_.reset();
    if (!pending_.empty()) cudaStreamWaitEvent(queue_.stream(), pending_.back().get(), 0);
    queue_.shut_down();
  }

  HostChannel& channel() const { return *channel_; }

  void set_backend(std::unique_ptr<CommBackend> backend) {
    backend_ = std::move(backend);
    const auto compare = [this] {
      channel_->await_comparisons();
      // Without a worker thread, a failed comparison leaves nothing to wait for, so poll for its error.
      if (channel_->has_thrown()) poll();
    };
    queue_.set_wait_hooks(compare, [this](double waited) {
      backend_->check_health(waited);
      poll();
    });
  }

  // `is_adopted` says whether the program's own allocator, which may call cudaFree at any time, is in use.
  void set_allocator_test(std::function<bool()> is_adopted) { has_adopted_allocator_ = std::move(is_adopted); }

  // This rank on the CPU, whose collectives go through `channel()`. Null until first use.
  Ref<Rank>& cpu_rank() { return cpu_rank_; }

  Index scratch_bytes(const Transfer& transfer) override {
    return transfer.members.size() > 1 ? plan_for(transfer)->plan.scratch_bytes() : 0;
  }

  ChunkSize chunk_size(const ProcessGroups& /*groups*/) override { return gpu_chunk_size; }

  Ticket start(const Call& call, Overlap overlap) override {
    // A capture that is split at each collective cannot leave work on a second stream.
    if (overlap == Overlap::none || (queue_.capture() != nullptr && !backend_->is_capturable())) {
      join();
      perform(call, queue_.stream());
      return 0;
    }
    if (free_events_.empty()) free_events_.push_back(make_event());
    cudaEvent_t event = free_events_.back().get();
    record(event, queue_.stream());
    stream_wait_event(stream_.get(), event);
    perform(call, stream_.get());
    record(event, stream_.get());
    pending_.push_back(std::move(free_events_.back()));
    free_events_.pop_back();
    return awaited_ + pending_.size();
  }

  void wait(Ticket ticket) override {
    if (ticket <= awaited_) return;
    stream_wait_event(queue_.stream(), pending_[ticket - awaited_ - 1].get());
    for (; awaited_ < ticket; ++awaited_) {
      free_events_.push_back(std::move(pending_.front()));
      pending_.pop_front();
    }
  }

  // Makes the compute stream wait for every collective that has been started.
  void join() { wait(awaited_ + pending_.size()); }

  void replay(const CapturedGraph& capture) {
    join();
    backend_->replay(capture);
    if (has_adopted_allocator_()) await_peer_launches();
  }

  // The events of a capture that failed cannot be waited for.
  void forget_pending() {
    awaited_ += pending_.size();
    pending_.clear();
  }

  void poll() override { channel_->poll(); }

  TYPESHARD_COLD void finish() override {
    // A mismatch found in the background may not have been thrown by any rank yet.
    if (!channel_->has_thrown()) channel_->await_comparisons();
    try {
      poll();
    } catch (const Error&) {
      // Another rank reports this failure, or this rank's function has already handled it.
      return;
    }
    join();
    queue_.wait();
    channel_->finish();
    backend_->finish();
  }

 private:
  struct CachedPlan {
    Transfer transfer;
    ProcessGroup group;
    TransferPlan plan;
  };

  static constexpr std::size_t max_plans = 1024;

  // Lets communication kernels get their few SMs while a long kernel still has blocks to run.
  static int highest_priority() {
    int least = 0;
    int greatest = 0;
    check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "creating a stream");
    return greatest;
  }

  // An adopted mesh ends without `finish`, and its peers still need the collectives that it has started. A mismatch
  // that no wait has thrown can only be printed.
  TYPESHARD_COLD void complete_quietly() noexcept {
    bool is_unreported = is_process_ && !channel_->has_thrown() && std::uncaught_exceptions() == 0;
    try {
      channel_->await_comparisons();
      is_unreported = false;
      join();
      queue_.synchronize(queue_.stream());
    } catch (const std::exception& error) {
      if (is_unreported) std::fprintf(stderr, "%s\n", error.what());
    }
  }

  // A shared_ptr, because captured graphs and pending comparisons keep the plans that they use.
  std::shared_ptr<const CachedPlan> plan_for(const Transfer& transfer) {
    if (transfer.is_ragged()) {
      return std::make_shared<const CachedPlan>(
          CachedPlan{transfer, group_of(transfer), TransferPlan(transfer, Reducer::kernel)});
    }
    const Digest key = transfer.cache_key();
    if (const auto known = plans_.find(key); known != plans_.end()) return known->second;
    if (plans_.size() == max_plans) plans_.clear();
    const TransferPlan plan(transfer, backend_->reducer(transfer));
    return plans_[key] = std::make_shared<const CachedPlan>(CachedPlan{transfer, group_of(transfer), plan});
  }

  void perform(Call call, cudaStream_t stream) {
    const Index size = call.transfer->element_size;
    if (call.transfer->members.size() == 1) {
      copy_boxes(stream, {&call.transfer->own().incoming, 1}, size, call.source, call.result);
      return;
    }
    const Traced traced = collective_span(call);
    const std::shared_ptr<const CachedPlan> cached = plan_for(*call.transfer);
    call.transfer = &cached->transfer;
    const TransferPlan& plan = cached->plan;
    const std::shared_ptr<const ProcessGroup> group(cached, &cached->group);
    if (CapturedGraph* capture = queue_.capture()) capture->note_collective({group, call, call.signature});
    copy_boxes(stream, plan.local, size, call.source, call.result);
    if (plan.first.kind == Collective::none) {
      backend_->compare({call, group, plan.first, nullptr, nullptr, stream});
      return;
    }

    const Layout& layout = cached->transfer.from;
    std::byte* combined = call.result + plan.combined.offset * size;
    if (plan.first.is_widened) {
      const DeviceTransfer sums{call, group, plan.first, call.workspace, call.workspace, stream};
      widen_terms(stream, layout.dtype, plan.outgoing.boxes, call.source, call.workspace);
      execute(sums);
      narrow_sums(stream, layout.dtype, plan.combined.extent, combined, sums.received(0));
    } else {
      const std::byte* from = plan.outgoing.staged > 0 ? call.workspace : call.source;
      std::byte* to = plan.incoming.staged > 0 ? call.workspace + plan.incoming_offset() : call.result;
      copy_boxes(stream, plan.outgoing.boxes, size, call.source, call.workspace);
      execute({call, group, plan.first, from, to, stream});
      copy_boxes(stream, plan.incoming.boxes, size, to, call.result);
      combine_terms(stream, layout.dtype, reduction_of(layout), static_cast<Index>(group->ranks.size()),
                    plan.combined.extent, combined, to);
    }
    if (plan.second.kind != Collective::none) execute({call, group, plan.second, call.result, call.result, stream});
    if (has_adopted_allocator_()) await_peer_launches();
  }

  void execute(const DeviceTransfer& transfer) {
    if (queue_.capture() == nullptr || backend_->is_capturable()) {
      backend_->execute(transfer);
    } else {
      queue_.capture()->add_host_step([this, transfer] { backend_->execute(transfer); });
    }
  }

  DeviceQueue& queue_;
  std::unique_ptr<HostChannel> channel_;
  bool is_process_;
  std::function<bool()> has_adopted_allocator_;
  OwnedStream stream_;
  std::unique_ptr<CommBackend> backend_;
  Ref<Rank> cpu_rank_;
  std::map<Digest, std::shared_ptr<const CachedPlan>> plans_;
  // The end events of the collectives after ticket `awaited_`.
  std::deque<OwnedEvent> pending_;
  Ticket awaited_ = 0;
  std::vector<OwnedEvent> free_events_;
};

inline DeviceTransport& transport_of(Rank& rank) { return static_cast<DeviceTransport&>(rank.transport()); }

}  // namespace typeshard::detail::gpu
