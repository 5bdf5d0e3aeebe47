// Wrappers for the CUDA runtime: errors become exceptions, and handles have RAII owners.
#pragma once

#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#endif

// TYPESHARD_HOST_KERNELS is for a <cuda_runtime.h> that runs kernels on the host.
#if !defined(__CUDACC__) && !defined(TYPESHARD_HOST_KERNELS)
#error "typeshard: <typeshard/cuda.hpp> holds kernels; compile this file with nvcc"
#include <nvcc>  // Unlike #error, a missing file stops the compiler.
#endif

#include <chrono>
#include <concepts>
#include <functional>
#include <memory>
#include <thread>
#include <type_traits>
#include <unordered_set>

#include "typeshard/core/error.hpp"
#include "typeshard/core/task.hpp"

namespace typeshard::detail::gpu {

[[noreturn]] TYPESHARD_COLD inline void fail_in_runtime(cudaError_t status, const char* doing) {
  // Clear the error, since the exception reports it and the program's own next check should not.
  cudaGetLastError();
  fail({"CUDA failed while ", doing, ": ", cudaGetErrorString(status), " (", cudaGetErrorName(status), ")"});
}

inline void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) fail_in_runtime(status, doing);
}

// For the answer of cudaStreamQuery or cudaEventQuery.
inline bool is_done(cudaError_t status) {
  if (status == cudaErrorNotReady) return false;
  check(status, "running earlier work");
  return true;
}

// Allocating, freeing and loading a kernel may wait for the device under a process-wide lock. Where ranks are threads,
// that would keep a peer from launching the collective that the device is waiting for. So such a rank sets this to a
// function that waits until its peers have launched every collective that it has launched.
inline thread_local std::function<void()> peer_launch_barrier;

// Call before allocating, freeing or loading a kernel.
inline void await_peer_launches() {
  if (peer_launch_barrier) peer_launch_barrier();
}

// CUDA loads a kernel at its first launch.
inline void await_peer_launches_to_load(const void* kernel) {
  if (!peer_launch_barrier) return;
  thread_local std::unordered_set<const void*> loaded;
  if (loaded.contains(kernel)) return;
  peer_launch_barrier();
  loaded.insert(kernel);
}

template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const noexcept { Destroy(handle); }
};

template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using OwnedEvent = Owned<cudaEvent_t, cudaEventDestroy>;
using Pinned = Owned<void*, cudaFreeHost>;

// The stream does not synchronise with the legacy default stream. A lower `priority` runs first.
inline OwnedStream make_stream(int priority = 0) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority), "creating a stream");
  return OwnedStream(stream);
}

inline OwnedEvent make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return OwnedEvent(event);
}

inline Pinned pin(Index bytes) {
  await_peer_launches();
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, to_size(bytes), cudaHostAllocDefault), "pinning host memory");
  return Pinned(memory);
}

inline bool has_peer_access(int device, int peer) {
  int can_access = 0;
  check(cudaDeviceCanAccessPeer(&can_access, device, peer), "asking about peer access");
  return can_access != 0;
}

inline void record(cudaEvent_t event, cudaStream_t stream) {
  check(cudaEventRecord(event, stream), "recording an event");
}

inline void stream_wait_event(cudaStream_t stream, cudaEvent_t event) {
  check(cudaStreamWaitEvent(stream, event, 0), "ordering two streams");
}

// Polls `is_ready(seconds waited)` until it is true. A blocking call could not give up on hung work.
template <std::predicate<double> Ready>
void poll_until(Ready is_ready) {
  Stopwatch stopwatch;
  for (double waited = 0; !is_ready(waited); waited = stopwatch.seconds()) {
    if (waited < 0.01) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

TYPESHARD_COLD inline int count_devices(const CallSite& site) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count;
  cudaGetLastError();
  if (status == cudaSuccess || status == cudaErrorNoDevice) {
    fail(site, {"there is no GPU: the NVIDIA driver finds none; check CUDA_VISIBLE_DEVICES, or use a Cpu mesh"});
  }
  if (status != cudaErrorInsufficientDriver && status != cudaErrorStubLibrary) check(status, "looking for GPUs");
  int driver = 0;
  if (status == cudaErrorInsufficientDriver && cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0) {
    fail(site, {"the NVIDIA driver is too old: it supports CUDA ", driver / 1000, ".", driver % 1000 / 10,
                ", and this program was built with ", CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10});
  }
  fail(site, {"there is no NVIDIA driver", status == cudaErrorStubLibrary ? ", only the toolkit's stub" : "",
              "; install one, or use a Cpu mesh"});
}

}  // namespace typeshard::detail::gpu
