// The interface for moving data between GPUs, and its two back ends that need no NCCL.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "typeshard/backend/cuda/queue.hpp"
#include "typeshard/comm/nccl/channel.hpp"
#include "typeshard/comm/nccl/transfer_plan.hpp"

namespace typeshard::detail::gpu {

// A CommOp with its buffers. `call` gives the element type, the reduction and the text of any error.
struct DeviceTransfer {
  Call call;
  // Also keeps the call's transfer and `op` alive.
  std::shared_ptr<const ProcessGroup> group;
  const CommOp& op;
  const std::byte* from;
  std::byte* to;
  cudaStream_t stream;

  Comparison comparison() const { return {group, call, call.signature}; }
  Index size() const { return op.is_widened ? Index{sizeof(float)} : call.transfer->element_size; }
  const std::byte* sent(std::size_t member) const { return from + op.sent[member].offset * size(); }
  std::byte* received(std::size_t member) const { return to + op.received[member].offset * size(); }
};

class CommBackend {
 public:
  explicit CommBackend(HostChannel& channel) : channel_(channel) {}
  virtual ~CommBackend() = default;

  // Work put on the stream afterwards sees what was received, and may overwrite what was sent.
  virtual void execute(const DeviceTransfer& transfer) = 0;
  // For a collective in which this rank moves nothing: checks that its peers made the same call.
  virtual void compare(const DeviceTransfer& transfer) { channel_.barrier(*transfer.group, tag_of(transfer.call)); }

  virtual void replay(const CapturedGraph& capture) {
    for (const Comparison& step : capture.comparisons()) channel_.barrier(*step.group, step.tag());
    capture.launch();
  }

  virtual Reducer reducer(const Transfer& /*transfer*/) const { return Reducer::kernel; }
  // Whether a CUDA graph can capture `execute`.
  virtual bool is_capturable() const { return false; }
  // Throws if a collective has failed, or if `waited` seconds exceed the timeout.
  virtual void check_health(double /*waited*/) {}
  // Called after the last collective has succeeded. Otherwise the destructor cancels what is in flight.
  virtual void finish() {}

 protected:
  HostChannel& channel_;
};

// For ranks that are threads of one process: each copies from its peers' memory, ordered with them by events.
class CopyBackend final : public CommBackend {
 public:
  // `devices` lists every rank's GPU.
  CopyBackend(HostChannel& channel, std::mutex& process_mutex, std::vector<int> devices, int rank)
      : CommBackend(channel),
        process_mutex_(process_mutex),
        devices_(std::move(devices)),
        device_(devices_[to_size(rank)]) {}

  // After a failure, peers may have queued copies from memory that we are about to free.
  ~CopyBackend() override {
    if (!peers_may_read_) return;
    for (const int device : std::set(devices_.begin(), devices_.end())) {
      SharedGpu::of(device).between_captures([&] {
        const std::lock_guard lock(process_mutex_);
        cudaSetDevice(device);
        cudaDeviceSynchronize();
      });
    }
    cudaSetDevice(device_);
  }

  void execute(const DeviceTransfer& t) override {
    const CallTag tag = tag_of(t.call);
    const std::size_t members = t.group->ranks.size();
    const auto self = to_size(t.group->self);
    record(ready_.get(), t.stream);
    std::vector<HostChannel::Word> own{word_of(ready_.get()), word_of(done_.get())};
    for (std::size_t i = 0; i < members; ++i) own.push_back(word_of(t.sent(i)));
    peers_may_read_ = true;
    const std::vector<HostChannel::Word> all = channel_.all_gather(*t.group, own, tag);

    with_peers(members, [&](std::size_t i) {
      const HostChannel::Word* theirs = &all[i * own.size()];
      const auto* source = pointer_of<const std::byte*>(theirs[2 + self]);
      const std::size_t bytes = to_size(t.op.received[i].extent * t.size());
      if (bytes == 0 || source == t.received(i)) return;
      if (i != self) stream_wait_event(t.stream, pointer_of<cudaEvent_t>(theirs[0]));
      const int device = devices_[to_size(t.group->ranks[i])];
      check(device == device_ ? cudaMemcpyAsync(t.received(i), source, bytes, cudaMemcpyDeviceToDevice, t.stream)
                              : cudaMemcpyPeerAsync(t.received(i), device_, source, device, bytes, t.stream),
            "copying from another rank");
    });
    record(done_.get(), t.stream);
    // cudaStreamWaitEvent waits for the event's latest record at the time of the call. So the first barrier lets all
    // ranks record, and the second keeps them from recording again, or destroying the event, before all have called.
    channel_.barrier(*t.group, tag);
    with_peers(members, [&](std::size_t i) {
      if (i != self) stream_wait_event(t.stream, pointer_of<cudaEvent_t>(all[i * own.size() + 1]));
    });
    channel_.barrier(*t.group, tag);
    peers_may_read_ = false;
  }

 private:
  static HostChannel::Word word_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

  template <class Pointer>
  static Pointer pointer_of(HostChannel::Word word) {
    return reinterpret_cast<Pointer>(word);  // NOLINT(performance-no-int-to-ptr)
  }

  // A peer that has failed takes this lock before it destroys its events and memory.
  template <std::invocable<std::size_t> Visit>
  void with_peers(std::size_t members, Visit visit) {
    const std::lock_guard lock(process_mutex_);
    channel_.poll();
    for (std::size_t i = 0; i < members; ++i) visit(i);
  }

  std::mutex& process_mutex_;
  std::vector<int> devices_;
  int device_;
  OwnedEvent ready_ = make_event();
  OwnedEvent done_ = make_event();
  bool peers_may_read_ = false;
};

// For processes that cannot use NCCL: stages through host memory, synchronising the stream. Slow.
class HostBackend final : public CommBackend {
 public:
  HostBackend(HostChannel& channel, DeviceQueue& queue) : CommBackend(channel), queue_(queue) {}

  void execute(const DeviceTransfer& t) override {
    const std::size_t members = t.group->ranks.size();
    const std::size_t share = to_size(ceil_div(t.op.longest * t.size(), sizeof(HostChannel::Word)));
    std::vector<HostChannel::Word> words(members * share);
    limit_cache();
    queue_.synchronize(t.stream);
    for (std::size_t i = 0; i < members; ++i) {
      copy(t, &words[i * share], t.sent(i), t.op.sent[i].extent, cudaMemcpyDeviceToHost);
    }
    queue_.synchronize(t.stream);
    words = channel_.all_to_all(*t.group, words, tag_of(t.call));
    for (std::size_t i = 0; i < members; ++i) {
      copy(t, t.received(i), &words[i * share], t.op.received[i].extent, cudaMemcpyHostToDevice);
    }
    queue_.synchronize(t.stream);
  }

 private:
  // Another process that runs out of memory on this GPU cannot make this one empty its cache.
  void limit_cache() {
    constexpr std::size_t most_idle_bytes = std::size_t{256} << 20;
    std::size_t idle = 0;
    SharedGpu::of(queue_.device()).for_each_pool([&](Pool& pool) { idle += pool.idle_bytes(); });
    if (idle > most_idle_bytes) queue_.empty_caches();
  }

  static void copy(const DeviceTransfer& t, void* to, const void* from, Index count, cudaMemcpyKind kind) {
    if (count > 0) check(cudaMemcpyAsync(to, from, to_size(count * t.size()), kind, t.stream), "copying via the host");
  }

  DeviceQueue& queue_;
};

}  // namespace typeshard::detail::gpu
