// The base of host-memory transports, whose collectives block: asynchronous ones run on a worker thread.
#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "typeshard/backend/cpu/copy.hpp"
#include "typeshard/comm/trace.hpp"
#include "typeshard/comm/transport.hpp"
#include "typeshard/core/fixed_array.hpp"
#include "typeshard/core/task.hpp"

namespace typeshard::detail {

// A derived class calls stop() before its members are destroyed.
class HostTransport : public Transport {
 public:
  [[gnu::noinline]] Ticket start(const Call& call, Overlap overlap) final {
    if (overlap == Overlap::with_compute && may_use_thread()) return enqueue(call);
    wait(started_);
    perform(call);
    return 0;
  }

  void wait(Ticket ticket) final {
    if (ticket > awaited_) await_worker(ticket);
  }

  // The worker shares a core with its rank, so a transport that polls calls this between polls. On a worker whose rank
  // is computing, it sleeps for so long, or until the rank comes to wait.
  static void leave_core_to_rank(int microseconds) {
    if (working_for_ == nullptr) return;
    std::unique_lock lock(working_for_->mutex_);
    if (!working_for_->is_awaited_) working_for_->changed_.wait_for(lock, std::chrono::microseconds(microseconds));
  }

  // Finishes the queued collectives, and joins the worker.
  TYPESHARD_COLD void stop() {
    if (!worker_.joinable()) return;
    {
      std::unique_lock lock(mutex_);
      await_ticket(lock, started_);
      stopping_ = true;
    }
    changed_.notify_all();
    worker_.join();
  }

 protected:
  // Runs a collective of two or more members, or a neighbour exchange. Only one thread calls this at a time.
  virtual void run(const Call& call) = 0;
  // If false, every collective finishes before `start` returns.
  virtual bool may_use_thread() const { return true; }
  // Runs on the waiting thread, for calls that the worker may not make. Returns whether to be called again soon.
  virtual bool progress() noexcept { return false; }

 private:
  void perform(const Call& call) {
    const Transfer& transfer = *call.transfer;
    if (transfer.members.size() > 1 || transfer.message_list) {
      const Traced traced = collective_span(call);
      run(call);
    } else {
      cpu::copy_on_team(call.local_copy(), transfer.element_size, call.source, call.result);
    }
  }

  TYPESHARD_COLD Ticket enqueue(const Call& call) {
    // The worker never defers a release, and must find none outstanding.
    await_peer_reads();
    if (!worker_.joinable())
      worker_ = std::thread(Task{[](void* self, int) { static_cast<HostTransport*>(self)->work(); }, this, 0});
    {
      const std::lock_guard lock(mutex_);
      track_ = {current_track.launch, current_track.rank, true};
      if (started_ - finished_ == backlog_.size()) grow_backlog();
      backlog_[started_++ % backlog_.size()] = call;
    }
    changed_.notify_all();
    return started_;
  }

  // In a ring twice as long, a call's index is the same or one old length further, so it is copied to both.
  void grow_backlog() {
    const std::size_t length = backlog_.size();
    backlog_.grow_to(2 * length);
    for (std::size_t i = 0; i < length; ++i) backlog_[length + i] = backlog_[i];
  }

  TYPESHARD_COLD void await_worker(Ticket ticket) {
    std::unique_lock lock(mutex_);
    await_ticket(lock, ticket);
    if (finished_ < ticket) std::rethrow_exception(failure_);
    awaited_ = ticket;
  }

  TYPESHARD_COLD void await_ticket(std::unique_lock<std::mutex>& lock, Ticket ticket) {
    if (finished_ >= ticket) return;
    const Traced traced = started_wait_span(backlog_[(ticket - 1) % backlog_.size()]);
    flush_trace();
    is_awaited_ = true;
    changed_.notify_all();
    while (finished_ < ticket && !failure_) {
      if (progress()) {
        changed_.wait_for(lock, std::chrono::milliseconds(1));
      } else {
        changed_.wait(lock);
      }
    }
    is_awaited_ = false;
  }

  TYPESHARD_COLD void work() {
    working_for_ = this;
    std::unique_lock lock(mutex_);
    while (!failure_) {
      while (finished_ == started_ && !stopping_) changed_.wait(lock);
      if (finished_ == started_) return;
      const Call call = backlog_[finished_ % backlog_.size()];
      if (track_.launch != current_track.launch) enter_track(track_, ", started collectives");
      lock.unlock();
      try {
        perform(call);
        lock.lock();
        ++finished_;
      } catch (...) {
        lock.lock();
        failure_ = std::current_exception();
      }
      changed_.notify_all();
    }
  }

  static inline thread_local HostTransport* working_for_ = nullptr;

  // Only the rank's thread writes these three.
  Ticket started_ = 0;
  Ticket awaited_ = 0;
  std::thread worker_;

  std::mutex mutex_;
  std::condition_variable changed_;
  // A ring buffer of the calls from `finished_` to `started_`.
  FixedArray<Call> backlog_{2};
  Ticket finished_ = 0;
  Track track_;
  std::exception_ptr failure_;
  bool is_awaited_ = false;
  bool stopping_ = false;
};

}  // namespace typeshard::detail
