// One rank's GPU: its compute stream, its memory, and the waits at which errors found on the device surface.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "typeshard/backend/cuda/captured_graph.hpp"
#include "typeshard/backend/cuda/copy.hpp"
#include "typeshard/backend/cuda/device_assert.hpp"
#include "typeshard/backend/cuda/shared_gpu.hpp"
#include "typeshard/backend/cuda/staging.hpp"
#include "typeshard/core/device.hpp"
#include "typeshard/core/trace.hpp"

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
        shared_(SharedGpu::of(device)),
        tf32_(tf32),
        own_stream_(make_stream()),
        stream_(adopted != nullptr ? adopted : own_stream_.get()),
        pool_(make_pool(device)),
        host_fault_(pin(sizeof(Fault))),
        fault_(reinterpret_cast<Fault*>(allocate_persistent(sizeof(Fault)))) {
    clear_fault();
    shared_.add(*this);
  }

  TYPESHARD_COLD ~DeviceQueue() override {
    shared_.remove(*this);
    if (workspace_ != nullptr) cudaFreeAsync(workspace_, stream_);
    cudaFreeAsync(fault_, stream_);
  }

  int device() const { return device_; }
  bool allows_tf32() const { return tf32_; }
  cudaStream_t stream() const { return stream_; }
  std::shared_ptr<Blas>& blas() { return blas_; }

  // Within a process, NCCL may hand our pointers straight to a peer, and cudaDeviceEnablePeerAccess omits pools.
  TYPESHARD_COLD void enable_peer_access(int peer) {
    if (peer == device_ || !has_peer_access(peer, device_)) return;
    cudaMemAccessDesc access{};
    access.location.type = cudaMemLocationTypeDevice;
    access.location.id = peer;
    access.flags = cudaMemAccessFlagsProtReadWrite;
    check(cudaMemPoolSetAccess(pool_.get(), &access, 1), "opening a memory pool to another GPU");
  }

  // For one operation at a time, on the compute stream.
  std::byte* workspace() {
    if (workspace_ == nullptr) workspace_ = allocate_persistent(workspace_bytes);
    return workspace_;
  }

  void* allocate(std::size_t bytes) override {
    await_peer_launches();
    if (void* data = try_to_allocate(bytes)) return data;
    empty_caches();
    return try_to_allocate(bytes);
  }

  // Returns to the driver what any rank of this process has cached on this GPU. A freed block can serve another CUDA
  // pool only after a synchronisation with its free.
  TYPESHARD_COLD void empty_caches() {
    shared_.for_each_pool([](Pool& pool) { pool.trim(); });
    std::vector<OwnedEvent> freed;
    shared_.for_each_queue([&](DeviceQueue& queue) {
      const std::lock_guard lock(queue.free_mutex_);
      record(freed.emplace_back(make_event()).get(), queue.allocation_stream());
    });
    for (const OwnedEvent& event : freed) {
      await([&] { return cudaEventQuery(event.get()); });
      check(cudaEventSynchronize(event.get()), "freeing device memory");
    }
    shared_.for_each_queue(
        [](DeviceQueue& queue) { check(cudaMemPoolTrimTo(queue.pool_.get(), 0), "freeing device memory"); });
  }

  void deallocate(void* data, std::size_t /*bytes*/) noexcept override {
    const std::lock_guard lock(free_mutex_);
    cudaFreeAsync(data, allocation_stream());
  }

  bool is_host() const override { return false; }
  bool can_download() const override { return capture_ == nullptr; }

  void copy(const Copy& copy, Index size, const std::byte* from, std::byte* to) override {
    if (copy.size() > 0) copy_boxes(stream_, {&copy, 1}, size, from, to);
  }

  void fill(std::byte* to, Index count, Index size, std::uint64_t pattern) override {
    fill_elements(stream_, to, count, size, pattern);
  }

  void upload(const Copy& copy, Index size, const std::byte* host, std::byte* to) override {
    fail_if_capturing("copy from the host");
    staging_.upload(copy, size, host, to, stream_, [this](auto query) { await(query); });
  }

  void download(const std::byte* from, std::byte* host, Index bytes) override {
    // Wait first, because a copy to pageable memory blocks, and could not time out.
    wait();
    if (bytes == 0) return;
    check(cudaMemcpyAsync(host, from, to_size(bytes), cudaMemcpyDeviceToHost, stream_), "copying from the device");
    synchronize(stream_);
  }

  // Waits for the compute stream, and throws any device-side assert that failed.
  void wait() {
    fail_if_capturing("wait for the device or read from it");
    if (!asserts_.empty()) {
      check(cudaMemcpyAsync(host_fault_.get(), fault_, sizeof(Fault), cudaMemcpyDeviceToHost, stream_),
            "copying from the device");
    }
    synchronize(stream_);
    if (asserts_.empty()) return;
    const Fault fault = *static_cast<const Fault*>(host_fault_.get());
    if (fault.number == 0) return;
    clear_fault();
    asserts_.raise(fault);
  }

  // Waits for `stream`, without checking device-side asserts.
  void synchronize(cudaStream_t stream) {
    await([stream] { return cudaStreamQuery(stream); });
  }

  ArmedAssert arm(const DeviceAssert& check) { return {fault_, asserts_.number_of(check), check.limit}; }

  // Every wait first calls `compare()`, and then keeps calling `check_health(seconds waited)`. Either may throw.
  void set_wait_hooks(std::function<void()> compare, std::function<void(double)> check_health) {
    compare_ = std::move(compare);
    check_health_ = std::move(check_health);
  }

  // Call before exposing a result: throws unless the peers agree on every collective so far. Waits only for hosts.
  void compare_collectives() const {
    if (compare_) compare_();
  }

  GraphRegistry& graphs() { return graphs_; }
  // The graph that is being captured, or null.
  CapturedGraph* capture() const { return capture_; }

  void set_capture(CapturedGraph* capture) {
    if (!side_stream_) side_stream_ = make_stream();
    capture != nullptr ? shared_.begin_capture() : shared_.end_capture();
    const std::lock_guard lock(free_mutex_);
    capture_ = capture;
  }

  // Calls `action(compute stream)`, on any thread. During a capture, which began with the device idle, it gets null.
  template <std::invocable<cudaStream_t> Action>
  void with_stream(Action action) {
    const std::lock_guard lock(free_mutex_);
    action(capture_ != nullptr ? nullptr : stream_);
  }

  void fail_if_capturing(const char* action) const {
    if (capture_ != nullptr) fail({"a step that is being captured cannot ", action, "; do that outside the step"});
  }

  // Ends the launch. Tensors may outlive the launch and an adopted stream, so later frees use our own stream.
  TYPESHARD_COLD void shut_down() noexcept {
    set_wait_hooks(nullptr, nullptr);
    bool is_busy = true;
    poll_until([&](double waited) {
      is_busy = cudaStreamQuery(stream_) == cudaErrorNotReady;
      return !is_busy || waited > 5;
    });
    if (is_busy) leak_for_stuck_stream();
    shared_.between_captures([this] {
      blas_.reset();
      staging_.clear();
      host_fault_.reset();
    });
    const std::lock_guard lock(free_mutex_);
    stream_ = own_stream_.get();
  }

 private:
  using MemoryPool = Owned<cudaMemPool_t, cudaMemPoolDestroy>;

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

  // On a capturing stream, memory would belong to the graph. The capture began with the device idle, so nothing can be
  // using what is freed during it.
  cudaStream_t allocation_stream() const { return capture_ != nullptr ? side_stream_.get() : stream_; }

  void* try_to_allocate(std::size_t bytes) {
    void* data = nullptr;
    const cudaError_t status = cudaMallocFromPoolAsync(&data, bytes, pool_.get(), allocation_stream());
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      return nullptr;
    }
    check(status, "allocating device memory");
    if (capture_ != nullptr) check(cudaStreamSynchronize(side_stream_.get()), "allocating device memory");
    return data;
  }

  std::byte* allocate_persistent(Index bytes) {
    void* data = DeviceQueue::allocate(to_size(bytes));
    if (data == nullptr) fail({"out of memory on GPU ", device_, ": no room for a workspace of ", bytes, " bytes"});
    return static_cast<std::byte*>(data);
  }

  void clear_fault() { check(cudaMemsetAsync(fault_, 0, sizeof(Fault), stream_), "clearing device memory"); }

  template <std::invocable Query>
  void await(Query query) {
    const Traced traced(is_tracing() && trace_event('B', "wait", "wait for the device", ""));
    flush_trace();
    compare_collectives();
    poll_until([&](double waited) {
      const bool done = is_done(query());
      // Check even when done: a failed collective may end with garbage in its result.
      if (check_health_) check_health_(done ? 0 : waited);
      return done;
    });
  }

  // A failed collective of an adopted communicator ends only when its owner aborts it. Releasing pinned memory or
  // cuBLASLt would wait for that, so they are leaked; device memory is freed once the stream moves.
  TYPESHARD_COLD void leak_for_stuck_stream() noexcept {
    struct Leaked {
      std::shared_ptr<Blas> blas;
      Staging staging;
      Pinned fault;
    };
    [[maybe_unused]] const auto* leaked =
        new (std::nothrow) Leaked{std::move(blas_), std::move(staging_), std::move(host_fault_)};
    cudaEvent_t moved = nullptr;
    if (cudaEventCreateWithFlags(&moved, cudaEventDisableTiming) != cudaSuccess) return;
    cudaEventRecord(moved, stream_);
    cudaStreamWaitEvent(own_stream_.get(), moved, 0);
    cudaEventDestroy(moved);
  }

  int device_;
  SharedGpu& shared_;
  bool tf32_;
  OwnedStream own_stream_;
  cudaStream_t stream_;
  OwnedStream side_stream_;
  // The last handle to a tensor may be destroyed on any thread.
  std::mutex free_mutex_;
  CapturedGraph* capture_ = nullptr;
  GraphRegistry graphs_;
  MemoryPool pool_;
  // Before `fault_`, whose allocation may wait.
  std::function<void()> compare_;
  std::function<void(double)> check_health_;
  Pinned host_fault_;
  Fault* fault_;
  std::byte* workspace_ = nullptr;
  std::shared_ptr<Blas> blas_;
  Staging staging_;
  DeviceAsserts asserts_;
};

inline DeviceQueue& device_of(Queue& queue) { return static_cast<DeviceQueue&>(queue); }
inline cudaStream_t stream_of(Queue& queue) { return device_of(queue).stream(); }

}  // namespace typeshard::detail::gpu
