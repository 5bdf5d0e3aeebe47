// One rank's GPU: its compute stream, its memory, and the waits at which errors found on the device surface.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "typeshard/core/device.hpp"
#include "typeshard/core/kernel_arguments.hpp"
#include "typeshard/core/trace.hpp"
#include "typeshard/cuda/copy.hpp"
#include "typeshard/cuda/recording.hpp"

namespace typeshard::detail::gpu {

class Blas;

// Memory is allocated and freed in the order of the compute stream, which waits for any other stream that uses it.
class DeviceQueue final : public Queue {
 public:
  // What cuBLASLt asks for on Hopper and later.
  static constexpr Index workspace_bytes = Index{32} << 20;

  // `device` is current. `adopted` may be null.
  TYPESHARD_COLD DeviceQueue(int device, cudaStream_t adopted, bool tf32)
      : device_(device),
        tf32_(tf32),
        own_stream_(make_stream()),
        stream_(adopted != nullptr ? adopted : own_stream_.get()),
        pool_(make_pool(device)),
        host_fault_(pin(sizeof(Fault))),
        fault_(reinterpret_cast<Fault*>(allocate_for_good(sizeof(Fault)))) {
    clear_fault();
  }
  DeviceQueue(const DeviceQueue&) = delete;
  DeviceQueue& operator=(const DeviceQueue&) = delete;

  TYPESHARD_COLD ~DeviceQueue() override {
    if (workspace_ != nullptr) cudaFreeAsync(workspace_, stream_);
    cudaFreeAsync(fault_, stream_);
  }

  int device() const { return device_; }
  bool allows_tf32() const { return tf32_; }
  cudaStream_t stream() const { return stream_; }
  std::shared_ptr<Blas>& blas() { return blas_; }

  // Within a process, NCCL may hand our pointers straight to a peer, and enabling peer access does not cover pools.
  TYPESHARD_COLD void open_to(int peer) {
    int can_reach = 0;
    if (peer != device_) check(cudaDeviceCanAccessPeer(&can_reach, peer, device_), "asking about peer access");
    if (can_reach == 0) return;
    cudaMemAccessDesc access{};
    access.location.type = cudaMemLocationTypeDevice;
    access.location.id = peer;
    access.flags = cudaMemAccessFlagsProtReadWrite;
    check(cudaMemPoolSetAccess(pool_.get(), &access, 1), "opening a memory pool to another GPU");
  }

  // For one operation at a time, on the compute stream.
  std::byte* workspace() {
    if (workspace_ == nullptr) workspace_ = allocate_for_good(workspace_bytes);
    return workspace_;
  }

  void* allocate(std::size_t bytes) override {
    // Allocated on a capturing stream, memory would belong to the graph.
    cudaStream_t stream = recording_ != nullptr ? aside_.get() : stream_;
    void* data = nullptr;
    const cudaError_t status = cudaMallocFromPoolAsync(&data, bytes, pool_.get(), stream);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      return nullptr;
    }
    check(status, "allocating device memory");
    if (recording_ != nullptr) check(cudaStreamSynchronize(stream), "allocating device memory");
    return data;
  }

  void deallocate(void* data, std::size_t /*bytes*/) noexcept override {
    const std::lock_guard lock(freeing_);
    // The capture began with the device idle, so nothing can be using the memory.
    cudaFreeAsync(data, recording_ != nullptr ? aside_.get() : stream_);
  }

  bool is_host() const override { return false; }

  void copy(const Copy& copy, Index size, const std::byte* from, std::byte* to) override {
    if (copy.size() > 0) copy_boxes(stream_, {&copy, 1}, size, from, to);
  }

  void fill(std::byte* to, Index count, Index size, std::uint64_t pattern) override {
    fill_elements(stream_, to, count, size, pattern);
  }

  // Through pinned memory, since a copy from pageable memory may wait for the stream.
  void upload(const Copy& copy, Index size, const std::byte* host, std::byte* to) override {
    refuse_if_recording("copy from the host");
    for (Index begin = 0, total = copy.size(); begin < total;) {
      const Index end = lesser(total, begin + chunk_bytes / size);
      const Index bytes = (end - begin) * size;
      std::byte* staged = stage(bytes);
      for_each_run(copy, begin, end, [=](Index source, Index target, Index count) {
        std::memcpy(staged + (target - begin) * size, host + source * size, to_size(count * size));
      });
      check(cudaMemcpyAsync(to + begin * size, staged, to_size(bytes), cudaMemcpyHostToDevice, stream_),
            "copying to the device");
      record(chunks_.back().sent.get(), stream_);
      begin = end;
    }
  }

  void download(const std::byte* from, std::byte* host, Index bytes) override {
    // First, because a copy to pageable memory blocks, and could not give up.
    wait();
    if (bytes == 0) return;
    check(cudaMemcpyAsync(host, from, to_size(bytes), cudaMemcpyDeviceToHost, stream_), "copying from the device");
    drain(stream_);
  }

  // Waits for the compute stream, and throws what its kernels found wrong.
  void wait() {
    refuse_if_recording("wait for the device or read from it");
    if (!guards_.empty()) {
      check(cudaMemcpyAsync(host_fault_.get(), fault_, sizeof(Fault), cudaMemcpyDeviceToHost, stream_),
            "copying from the device");
    }
    drain(stream_);
    if (guards_.empty()) return;
    const Fault fault = *static_cast<const Fault*>(host_fault_.get());
    if (fault.guard == 0) return;
    clear_fault();
    const Guard& guard = guards_[fault.guard - 1];
    guard.raise(guard, fault.value);
  }

  // Waits only.
  void drain(cudaStream_t stream) {
    await([stream] { return cudaStreamQuery(stream); });
  }

  // Guards are kept for good, since a graph may raise one at any time; a repeated call adds none.
  Alarm arm(const Guard& guard) {
    Digest key = mix_index(mix_index(0, guard.limit), guard.site.where.line);
    key = mix(key, reinterpret_cast<std::uintptr_t>(guard.raise));
    key = mix(key, reinterpret_cast<std::uintptr_t>(guard.site.where.file));
    key = mix(key, reinterpret_cast<std::uintptr_t>(guard.site.operation));
    unsigned& number = guard_numbers_[key];
    if (number == 0) {
      guards_.push_back(guard);
      number = static_cast<unsigned>(guards_.size());
    }
    return {fault_, number, guard.limit};
  }

  // Every wait keeps calling `watch(seconds waited)`, which throws to give up.
  void set_watch(std::function<void(double)> watch) { watch_ = std::move(watch); }

  Recording* recording() const { return recording_; }

  void set_recording(Recording* recording) {
    if (!aside_) aside_ = make_stream();
    const std::lock_guard lock(freeing_);
    recording_ = recording;
  }

  // Calls `action(compute stream)`, on any thread. During a capture, which began with the device idle, it gets null.
  template <std::invocable<cudaStream_t> Action>
  void with_stream(Action action) {
    const std::lock_guard lock(freeing_);
    action(recording_ != nullptr ? nullptr : stream_);
  }

  void refuse_if_recording(const char* action) const {
    if (recording_ != nullptr) fail({"a step that is being captured cannot ", action, "; do that outside the step"});
  }

  // Ends the launch. Tensors may outlive it, and with it an adopted stream, so they are freed on our own.
  TYPESHARD_COLD void retire() noexcept {
    watch_ = nullptr;
    bool is_busy = true;
    poll_until([&](double waited) {
      is_busy = cudaStreamQuery(stream_) == cudaErrorNotReady;
      return !is_busy || waited > 5;
    });
    if (is_busy) abandon_to_stuck_stream();
    blas_.reset();
    chunks_.clear();
    host_fault_.reset();
    const std::lock_guard lock(freeing_);
    stream_ = own_stream_.get();
  }

 private:
  static constexpr Index chunk_bytes = Index{4} << 20;
  static constexpr std::size_t max_chunks = 16;

  using Pinned = Owned<void*, cudaFreeHost>;
  using MemoryPool = Owned<cudaMemPool_t, cudaMemPoolDestroy>;

  struct Chunk {
    Pinned memory;
    OwnedEvent sent;
    Index used = 0;
  };

  // A pool of our own leaves the settings of the device's default one to the program.
  static MemoryPool make_pool(int device) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = device;
    cudaMemPool_t pool = nullptr;
    check(cudaMemPoolCreate(&pool, &properties), "creating a memory pool");
    return MemoryPool(pool);
  }

  static Pinned pin(Index bytes) {
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, to_size(bytes), cudaHostAllocDefault), "pinning host memory");
    return Pinned(memory);
  }

  std::byte* allocate_for_good(Index bytes) {
    void* data = DeviceQueue::allocate(to_size(bytes));
    if (data == nullptr) fail({"out of memory on GPU ", device_, ": no room for a workspace of ", bytes, " bytes"});
    return static_cast<std::byte*>(data);
  }

  void clear_fault() { check(cudaMemsetAsync(fault_, 0, sizeof(Fault), stream_), "clearing device memory"); }

  template <std::invocable Query>
  void await(Query query) {
    const Traced traced(is_tracing() && trace_event('B', "wait", "wait for the device", ""));
    flush_trace();
    poll_until([&](double waited) {
      const bool done = is_done(query());
      // Even then: a collective that has failed may end with anything in its result.
      if (watch_) watch_(done ? 0 : waited);
      return done;
    });
  }

  // Room in the last chunk. The host waits only once every chunk is on its way.
  std::byte* stage(Index bytes) {
    if (chunks_.empty() || chunks_.back().used + bytes > chunk_bytes) {
      const auto oldest = [this] { return cudaEventQuery(chunks_.front().sent.get()); };
      if (chunks_.empty() || (chunks_.size() < max_chunks && !is_done(oldest()))) {
        chunks_.push_back({pin(chunk_bytes), make_event()});
      } else {
        await(oldest);
        chunks_.push_back({std::move(chunks_.front().memory), std::move(chunks_.front().sent)});
        chunks_.pop_front();
      }
    }
    Chunk& chunk = chunks_.back();
    return static_cast<std::byte*>(chunk.memory.get()) + std::exchange(chunk.used, chunk.used + bytes);
  }

  // A failed collective of an adopted communicator ends only when its owner aborts it. Releasing pinned memory or
  // cuBLASLt would wait for that, so they are leaked; device memory goes once the stream moves.
  TYPESHARD_COLD void abandon_to_stuck_stream() noexcept {
    struct Leaked {
      std::shared_ptr<Blas> blas;
      std::deque<Chunk> chunks;
      Pinned fault;
    };
    [[maybe_unused]] const auto* leaked =
        new (std::nothrow) Leaked{std::move(blas_), std::move(chunks_), std::move(host_fault_)};
    cudaEvent_t moved = nullptr;
    if (cudaEventCreateWithFlags(&moved, cudaEventDisableTiming) != cudaSuccess) return;
    cudaEventRecord(moved, stream_);
    cudaStreamWaitEvent(own_stream_.get(), moved, 0);
    cudaEventDestroy(moved);
  }

  int device_;
  bool tf32_;
  OwnedStream own_stream_;
  cudaStream_t stream_;
  OwnedStream aside_;
  // The last handle to a tensor may die on any thread.
  std::mutex freeing_;
  Recording* recording_ = nullptr;
  MemoryPool pool_;
  Pinned host_fault_;
  Fault* fault_;
  std::byte* workspace_ = nullptr;
  std::shared_ptr<Blas> blas_;
  std::deque<Chunk> chunks_;
  std::vector<Guard> guards_;
  std::map<Digest, unsigned> guard_numbers_;
  std::function<void(double)> watch_;
};

inline DeviceQueue& device_of(Queue& queue) { return static_cast<DeviceQueue&>(queue); }
inline cudaStream_t stream_of(Queue& queue) { return device_of(queue).stream(); }

}  // namespace typeshard::detail::gpu
