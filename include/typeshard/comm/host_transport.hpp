// Start and wait for transports of host memory, whose collectives block: overlapped ones run on a thread of their own.
#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "typeshard/backend/cpu/copy.hpp"
#include "typeshard/comm/trace.hpp"
#include "typeshard/comm/transport.hpp"
#include "typeshard/core/fixed_array.hpp"
#include "typeshard/core/loops.hpp"
#include "typeshard/core/task.hpp"

namespace typeshard::detail {

// A derived class calls stop() before its members go.
class HostTransport : public Transport {
 public:
  [[gnu::noinline]] Ticket start(const Call& call, Overlap overlap) final {
    if (overlap == Overlap::with_compute && may_use_thread()) return hand_over(call);
    wait(started_);
    perform(call);
    return 0;
  }

  void wait(Ticket ticket) final {
    if (ticket > awaited_) await_worker(ticket);
  }

  // Finishes what was started.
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
  // Carries out a collective of two or more members. Only one thread is in here at a time.
  virtual void run(const Call& call) = 0;
  // If not, a collective is finished as soon as it is started.
  virtual bool may_use_thread() const { return true; }
  // Does what the worker may not, on the thread that waits for it. Returns whether to be called again soon.
  virtual bool attend() noexcept { return false; }

 private:
  void perform(const Call& call) {
    const Transfer& transfer = *call.transfer;
    if (transfer.members.size() > 1) {
      const Traced traced = collective_span(call);
      run(call);
    } else {
      cpu::copy_on_team(transfer.own().incoming, transfer.element_size, call.source, call.result);
    }
  }

  TYPESHARD_COLD Ticket hand_over(const Call& call) {
    // The worker lends nothing, and must find nothing lent.
    settle();
    if (!worker_.joinable())
      worker_ = std::thread(Task{[](void* self, int) { static_cast<HostTransport*>(self)->work(); }, this, 0});
    {
      const std::lock_guard lock(mutex_);
      track_ = {current_track.launch, current_track.rank, true};
      if (started_ - finished_ == backlog_.size()) widen_backlog();
      backlog_[started_++ % backlog_.size()] = call;
    }
    changed_.notify_all();
    return started_;
  }

  // In a ring twice as long, a call's place is the same or one old length further, so both get it.
  void widen_backlog() {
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
    while (finished_ < ticket && !failure_) {
      if (attend()) {
        changed_.wait_for(lock, std::chrono::milliseconds(1));
      } else {
        changed_.wait(lock);
      }
    }
  }

  TYPESHARD_COLD void work() {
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

  // The rank's own thread alone writes these.
  Ticket started_ = 0;
  Ticket awaited_ = 0;
  std::thread worker_;

  std::mutex mutex_;
  std::condition_variable changed_;
  // A ring of the calls from `finished_` to `started_`.
  FixedArray<Call> backlog_{2};
  Ticket finished_ = 0;
  Track track_;
  std::exception_ptr failure_;
  bool stopping_ = false;
};

}  // namespace typeshard::detail
