// What delivers runs of elements between ranks' devices, and the two ways of doing so that need no NCCL.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "typeshard/backend/cuda/copy.hpp"
#include "typeshard/backend/cuda/queue.hpp"
#include "typeshard/comm/nccl/channel.hpp"
#include "typeshard/comm/nccl/transfer_plan.hpp"

namespace typeshard::detail::gpu {

// A delivery with its buffers. The call gives the element type, the reduction and the words of any failure.
struct DeviceTransfer {
  Call call;
  // Also keeps the call's transfer and the delivery alive.
  std::shared_ptr<const Group> group;
  const Delivery& delivery;
  const std::byte* from;
  std::byte* to;
  cudaStream_t stream;

  Comparison comparison() const { return {group, call, call.signature}; }
  Index size() const { return delivery.is_widened ? Index{sizeof(float)} : call.transfer->element_size; }
  const std::byte* sent(std::size_t member) const { return from + delivery.sent[member].offset * size(); }
  std::byte* received(std::size_t member) const { return to + delivery.received[member].offset * size(); }
};

class CommBackend {
 public:
  explicit CommBackend(Channel& channel) : channel_(channel) {}
  virtual ~CommBackend() = default;

  // Work put on the stream afterwards sees what was received, and may overwrite what was sent.
  virtual void deliver(const DeviceTransfer& shipment) = 0;
  // For a collective in which nothing moves, as far as this rank knows: its peers must think so too.
  virtual void compare(const DeviceTransfer& shipment) { channel_.meet(*shipment.group, occasion_of(shipment.call)); }

  virtual void replay(const Recording& recording) {
    for (const Comparison& step : recording.comparisons()) channel_.meet(*step.group, step.occasion());
    recording.launch();
  }

  virtual Reducer reducer(const Transfer& /*transfer*/) const { return Reducer::kernel; }
  // Whether a graph can hold its deliveries.
  virtual bool is_capturable() const { return false; }
  // Throws if a delivery has failed, or should have ended after so many seconds.
  virtual void watch(double /*waited*/) {}
  // After the last delivery has ended well. Without this, the destructor cancels what is under way.
  virtual void finish() {}

 protected:
  Channel& channel_;
};

// For ranks that are threads of one process: each copies from its peers' memory, ordered with them by events.
class CopyBackend final : public CommBackend {
 public:
  // `devices` lists every rank's.
  CopyBackend(Channel& channel, std::mutex& neighbours, std::vector<int> devices, int rank)
      : CommBackend(channel), neighbours_(neighbours), devices_(std::move(devices)), device_(devices_[to_size(rank)]) {}
  CopyBackend(const CopyBackend&) = delete;
  CopyBackend& operator=(const CopyBackend&) = delete;

  // After a failure, peers may have queued copies from memory that we are about to free.
  ~CopyBackend() override {
    if (!is_lending_) return;
    for (const int device : std::set(devices_.begin(), devices_.end())) {
      SharedGpu::of(device).between_captures([&] {
        const std::lock_guard lock(neighbours_);
        cudaSetDevice(device);
        cudaDeviceSynchronize();
      });
    }
    cudaSetDevice(device_);
  }

  void deliver(const DeviceTransfer& s) override {
    const CallTag occasion = occasion_of(s.call);
    const std::size_t members = s.group->ranks.size();
    const auto self = to_size(s.group->self);
    record(ready_.get(), s.stream);
    std::vector<Channel::Word> own{word_of(ready_.get()), word_of(done_.get())};
    for (std::size_t i = 0; i < members; ++i) own.push_back(word_of(s.sent(i)));
    is_lending_ = true;
    const std::vector<Channel::Word> all = channel_.all_gather(*s.group, own, occasion);

    with_peers(members, [&](std::size_t i) {
      const Channel::Word* theirs = &all[i * own.size()];
      const auto* source = pointer_of<const std::byte*>(theirs[2 + self]);
      const std::size_t bytes = to_size(s.delivery.received[i].extent * s.size());
      if (bytes == 0 || source == s.received(i)) return;
      if (i != self) follow(s.stream, pointer_of<cudaEvent_t>(theirs[0]));
      const int device = devices_[to_size(s.group->ranks[i])];
      check(device == device_ ? cudaMemcpyAsync(s.received(i), source, bytes, cudaMemcpyDeviceToDevice, s.stream)
                              : cudaMemcpyPeerAsync(s.received(i), device_, source, device, bytes, s.stream),
            "copying from another rank");
    });
    record(done_.get(), s.stream);
    // A stream waits for what an event had recorded at the time of the call: so not before everyone has recorded it,
    // and nobody may record it again, or destroy it, before everyone has called.
    channel_.meet(*s.group, occasion);
    with_peers(members, [&](std::size_t i) {
      if (i != self) follow(s.stream, pointer_of<cudaEvent_t>(all[i * own.size() + 1]));
    });
    channel_.meet(*s.group, occasion);
    is_lending_ = false;
  }

 private:
  static Channel::Word word_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

  template <class Pointer>
  static Pointer pointer_of(Channel::Word word) {
    return reinterpret_cast<Pointer>(word);  // NOLINT(performance-no-int-to-ptr)
  }

  // A peer that has failed takes the lock before its events and memory go.
  template <std::invocable<std::size_t> Visit>
  void with_peers(std::size_t members, Visit visit) {
    const std::lock_guard lock(neighbours_);
    channel_.poll();
    for (std::size_t i = 0; i < members; ++i) visit(i);
  }

  std::mutex& neighbours_;
  std::vector<int> devices_;
  int device_;
  OwnedEvent ready_ = make_event();
  OwnedEvent done_ = make_event();
  bool is_lending_ = false;
};

// For processes that cannot use NCCL: through host memory, waiting for the device. Slow.
class HostBackend final : public CommBackend {
 public:
  HostBackend(Channel& channel, DeviceQueue& queue) : CommBackend(channel), queue_(queue) {}

  void deliver(const DeviceTransfer& s) override {
    const std::size_t members = s.group->ranks.size();
    const std::size_t share = to_size(ceil_div(s.delivery.longest * s.size(), sizeof(Channel::Word)));
    std::vector<Channel::Word> words(members * share);
    limit_cache();
    queue_.drain(s.stream);
    for (std::size_t i = 0; i < members; ++i) {
      copy(s, &words[i * share], s.sent(i), s.delivery.sent[i].extent, cudaMemcpyDeviceToHost);
    }
    queue_.drain(s.stream);
    words = channel_.all_to_all(*s.group, words, occasion_of(s.call));
    for (std::size_t i = 0; i < members; ++i) {
      copy(s, s.received(i), &words[i * share], s.delivery.received[i].extent, cudaMemcpyHostToDevice);
    }
    queue_.drain(s.stream);
  }

 private:
  // Another process that runs out of memory on this GPU cannot ask for it.
  void limit_cache() {
    constexpr std::size_t most_idle_bytes = std::size_t{256} << 20;
    std::size_t idle = 0;
    SharedGpu::of(queue_.device()).for_each_pool([&](Pool& pool) { idle += pool.idle_bytes(); });
    if (idle > most_idle_bytes) queue_.empty_caches();
  }

  static void copy(const DeviceTransfer& s, void* to, const void* from, Index count, cudaMemcpyKind kind) {
    if (count > 0) check(cudaMemcpyAsync(to, from, to_size(count * s.size()), kind, s.stream), "copying via the host");
  }

  DeviceQueue& queue_;
};

}  // namespace typeshard::detail::gpu
