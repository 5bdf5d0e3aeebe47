// A thread for each rank that aborts its communicators when a peer fails, NCCL reports an error or the time runs out.
#pragma once

#include <nccl.h>

#include <atomic>
#include <chrono>
#include <concepts>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "typeshard/backend/cuda/api.hpp"
#include "typeshard/comm/transport.hpp"
#include "typeshard/core/scope_exit.hpp"

namespace typeshard::detail::gpu {

inline bool is_ok(ncclResult_t result) { return result == ncclSuccess || result == ncclInProgress; }

// The rank's own thread cannot always abort. Behind a hung collective, it blocks in any launch once CUDA's queue or
// NCCL's work FIFO is full, and in any synchronisation that the program makes.
class Watchdog {
 public:
  Watchdog(Transport& host, int rank, int device, double timeout)
      : host_(host), rank_(rank), timeout_(timeout), thread_([this, device] { run(device); }) {}
  ~Watchdog() { abort(); }

  // Marks the time for which the rank's thread is inside NCCL, where it may wait for a peer.
  template <std::invocable Action>
  void watch(Action action) {
    ++transitions_;
    const ScopeExit leave([this] { ++transitions_; });
    action();
  }

  void add(ncclComm_t comm) {
    const std::lock_guard lock(mutex_);
    if (comm != nullptr) comms_.push_back(comm);
  }

  // Hands the communicators back to the caller, or returns false if the watchdog has begun to abort them.
  bool release() {
    const std::lock_guard lock(mutex_);
    if (!has_failed()) comms_.clear();
    return !has_failed();
  }

  // Call after each collective. They run in one order, so one event for the latest covers them all.
  void record_end(cudaStream_t stream) {
    record(end_.get(), stream);
    is_pending_ = true;
  }

  // Lets the watchdog idle if the last collective has ended.
  void check_end() {
    if (is_pending_ && cudaEventQuery(end_.get()) == cudaSuccess) is_pending_ = false;
  }

  void disable_timeout() { has_timeout_ = false; }
  bool is_overdue(double waited) const { return has_timeout_ && waited > timeout_; }

  // Under the lock, because querying a non-blocking communicator also joins its thread.
  ncclResult_t state_of(ncclComm_t comm) {
    const std::lock_guard lock(mutex_);
    return async_error(comm);
  }

  bool has_failed() const { return has_failed_.load(); }
  // Valid once `has_failed`.
  const std::string& failure() const { return failure_; }

  // Keeps only the first failure.
  TYPESHARD_COLD void fail(const std::string& message) {
    const std::lock_guard lock(mutex_);
    fail_locked(message);
  }

  TYPESHARD_COLD std::string timeout_message() const {
    return join({timeout_text, "\n  rank ", rank_, " was waiting for NCCL"});
  }

  TYPESHARD_COLD std::string error_message(ncclResult_t result, ncclComm_t comm, const char* doing) const {
    const std::string detail = ncclGetLastError(comm);
    return join({"typeshard: NCCL failed on rank ", rank_, " while ", doing, ": ", ncclGetErrorString(result),
                 detail.empty() ? "" : "\n  ", detail});
  }

  // Aborts and frees the communicators. The rank's thread has destroyed its graphs, and makes no more NCCL calls.
  TYPESHARD_COLD void abort() noexcept {
    if (!thread_.joinable()) return;
    {
      const std::lock_guard lock(mutex_);
      may_free_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

 private:
  static constexpr std::chrono::duration<double> tick{0.05};

  static ncclResult_t async_error(ncclComm_t comm) {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = ncclCommGetAsyncError(comm, &state);
    return asked != ncclSuccess ? asked : state;
  }

  void fail_locked(const std::string& message) {
    if (has_failed()) return;
    failure_ = message;
    has_failed_ = true;
  }

  // Within a group call, ncclCommAbort only sets the flags that stop kernels, proxies and connections, and ncclGroupEnd
  // frees. So a thread that is blocked inside NCCL returns while its communicator still exists.
  TYPESHARD_COLD void run(int device) noexcept {
    cudaSetDevice(device);
    // Otherwise a query here would break a capture that the program has begun in the global mode.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    std::unique_lock lock(mutex_);
    monitor(lock);
    ncclGroupStart();
    for (ncclComm_t comm : std::exchange(comms_, {})) ncclCommAbort(comm);
    wake_.wait(lock, [this] { return may_free_; });
    // A split that was in progress adds one more communicator.
    for (ncclComm_t comm : comms_) ncclCommAbort(comm);
    ncclGroupEnd();
  }

  // Counts ticks instead of reading a clock, so time for which the process is suspended does not count.
  TYPESHARD_COLD void monitor(std::unique_lock<std::mutex>& lock) {
    std::uint64_t seen = 0;
    double waited = 0;
    while (!has_failed() && !wake_.wait_for(lock, tick, [this] { return may_free_; })) {
      const std::uint64_t transitions = transitions_.load();
      waited = std::exchange(seen, transitions) == transitions ? waited + tick.count() : 0;
      const bool is_inside = transitions % 2 == 1;
      if (!is_inside && !is_pending_) continue;
      look_for_errors();
      if (has_failed() || !is_overdue(waited)) continue;
      // CUDA is asked last, since a thread that is stuck in the driver may hold its lock.
      if (is_inside || cudaEventQuery(end_.get()) == cudaErrorNotReady) fail_locked(timeout_message());
      waited = 0;
    }
  }

  void look_for_errors() {
    try {
      host_.poll();
    } catch (const std::exception& error) {
      fail_locked(error.what());
    }
    for (ncclComm_t comm : comms_) {
      const ncclResult_t state = async_error(comm);
      if (!is_ok(state)) fail_locked(error_message(state, comm, "running a collective"));
    }
  }

  Transport& host_;
  int rank_;
  double timeout_;
  OwnedEvent end_ = make_event();
  // How often the rank's thread has entered or left NCCL.
  std::atomic<std::uint64_t> transitions_{0};
  std::atomic<bool> is_pending_{false};
  std::atomic<bool> has_timeout_{true};
  std::atomic<bool> has_failed_{false};

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<ncclComm_t> comms_;
  std::string failure_;
  bool may_free_ = false;
  std::thread thread_;
};

}  // namespace typeshard::detail::gpu
